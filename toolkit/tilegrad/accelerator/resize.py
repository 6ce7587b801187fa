"""The same accelerator with more or fewer copies of its main core."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilegrad.accelerator.assembly import LOCAL, MAX_BUS_MEMBERS, MAX_CHANNELS, MAX_CORES, cut_off_cores, named_ends
from tilegrad.accelerator.networks import (
    GRIDS,
    is_regular,
    network_channels,
    recognised,
    squarest_columns,
    with_present_rates,
)
from tilegrad.accelerator.records import Accelerator, Channel, Core, Interconnect
from tilegrad.accelerator.topology import Topology
from tilegrad.errors import TilegradError, listing
from tilegrad.ops import Family


def main_cores(chip: Accelerator) -> list[Core]:
    """The first core with the most MACs among those that take products, and all that are identical to it."""
    main = max(chip.cores, key=lambda core: (Family.PRODUCT in core.families, core.datapath.macs_per_cycle))
    return [core for core in chip.cores if (core.datapath, core.families) == (main.datapath, main.families)]


def with_core_count(chip: Accelerator, count: int) -> Accelerator:
    """More or fewer main cores. Their network is built anew; other links and buses follow the cores that have them."""
    originals = main_cores(chip)
    if count == len(originals):
        return chip
    if len(chip.cores) - len(originals) + count > MAX_CORES:
        raise TilegradError(f"that is over the limit of {MAX_CORES:,} cores.")
    network, notes = _network_of(chip, originals)
    rest = _without_network(chip, network) if network else chip
    notes += _unfaithful_parts(rest, originals, count)
    resized = _dropped_or_repeated(rest, originals, count)
    if network:
        resized = _with_network(resized, _resized_network(network, chip, resized))
    if len(resized.channels) > MAX_CHANNELS:
        raise TilegradError(f"that is over the limit of {MAX_CHANNELS:,} channels.")
    if cut_off := cut_off_cores(resized, Topology(resized).stranded()):
        raise TilegradError(
            f"{listing(cut_off)} would have no route to off-chip memory. Edit the file's links instead."
        )
    return replace(resized, notes=tuple(dict.fromkeys((*chip.notes, *notes))))


def _network_of(chip: Accelerator, cores: list[Core]) -> tuple[Interconnect | None, list[str]]:
    """The network that these cores are in, stated or wired by hand, and what to note about rebuilding it."""
    if chip.network is None:
        if (found := recognised(chip, cores)) is None:
            return None, []
        return found, [f"The links of {listing(found.cores)} form a {found.topology}, which is rebuilt as one."]
    names, kind = {core.name for core in cores}, chip.network.topology
    if names.isdisjoint(chip.network.cores):
        return None, []
    if not names.issubset(chip.network.cores):
        raise TilegradError(
            f"only some of {listing(sorted(names))} are in the {kind}. Edit the file's `copies` instead."
        )
    network = with_present_rates(chip.network, chip)
    if is_regular(network, chip):
        return network, []
    return network, [f"The links of the {kind} differed. It is rebuilt with equal ones, as slow as the slowest."]


def _without_network(chip: Accelerator, network: Interconnect) -> Accelerator:
    names = {channel.name for channel in network_channels(network, chip.cores)}
    return replace(chip, network=None, channels=tuple(each for each in chip.channels if each.name not in names))


def _resized_network(network: Interconnect, before: Accelerator, after: Accelerator) -> Interconnect:
    dropped = {core.name for core in before.cores} - {core.name for core in after.cores}
    added = (core.name for core in after.cores[len(before.cores) :])
    cores = (*(name for name in network.cores if name not in dropped), *added)
    return replace(network, cores=cores, columns=squarest_columns(len(cores)) if network.topology in GRIDS else 0)


def _with_network(chip: Accelerator, network: Interconnect) -> Accelerator:
    """A link that now doubles one of the network's takes a number, as a second link in a file does."""
    channels = {channel.name: channel for channel in network_channels(network, chip.cores)}
    for channel in chip.channels:
        numbered = (f"{channel.name.partition('#')[0]}#{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([channel.name], numbered) if each not in channels)
        channels[name] = replace(channel, name=name)
    return replace(chip, network=network, channels=tuple(channels.values()))


def _unfaithful_parts(chip: Accelerator, cores: list[Core], count: int) -> list[str]:
    """Notes on the channels that do not serve all the cores alike."""
    names = {core.name for core in cores}
    between_cores: list[Channel] = []
    by_far_end: dict[str, dict[str, Channel]] = {}  # the links from each other part, by the core that they reach
    for channel in chip.channels:
        match named_ends(channel):
            case [sender, receiver] if sender in names and receiver in names:
                between_cores.append(channel)
            case [sender, receiver] if receiver in names:
                by_far_end.setdefault(sender, {})[receiver] = channel
    uneven = {end: links for end, links in by_far_end.items() if len(links) < len(cores)}
    dropped = {core.name for core in cores[count:]}
    lost = [link.name for core, link in uneven.get(chip.offchip.name, {}).items() if core in dropped]
    odd = [*between_cores, *(link for links in uneven.values() for link in links.values()), *_part_buses(chip, cores)]
    if not odd:
        return []
    change = "dropped" if dropped else "repeated"
    losses = (
        [f"The off-chip links {listing(lost)} are lost with their cores, and so is their bandwidth."] if lost else []
    )
    return [
        *losses,
        f"The wiring is not rebuilt for {count:,} cores: {listing(channel.name for channel in odd)} are kept or "
        f"{change} with their cores, so this may be another kind of design. Describe it under `network`, "
        "or edit the file.",
    ]


def _part_buses(chip: Accelerator, cores: list[Core]) -> list[Channel]:
    """The buses that some of the cores are on, but not all."""
    buses = [channel for channel in chip.channels if len(named_ends(channel)) == 1 and not channel.name.endswith(LOCAL)]
    members = (set(bus.senders) for bus in buses)
    counts = (sum(not homes.isdisjoint(core.homes) for core in cores) for homes in members)
    return [bus for bus, count in zip(buses, counts, strict=True) if 0 < count < len(cores)]


def _dropped_or_repeated(chip: Accelerator, originals: list[Core], count: int) -> Accelerator:
    """Drop the last of the cores, or repeat them in order, each with the links and buses of the core it repeats."""
    users = Counter(home for core in chip.cores for home in set(core.homes))
    private = {
        core.name: [home for home in dict.fromkeys(core.homes) if users[home] == 1 and home.startswith(f"{core.name}.")]
        for core in originals
    }
    resized = _without(chip, [core.name for core in originals[count:]], private)
    for start in range(len(originals), count, len(originals)):
        resized = _with_copies(resized, chip, originals[: count - start], private)
        if len(resized.channels) > MAX_CHANNELS:
            raise TilegradError(f"that is over the limit of {MAX_CHANNELS:,} channels.")
        if sum(len(bus.senders) for bus in resized.channels if bus.senders == bus.receivers) > MAX_BUS_MEMBERS:
            raise TilegradError(f"that is over the limit of {MAX_BUS_MEMBERS:,} members of buses.")
    return resized


def _without(chip: Accelerator, names: list[str], private: Mapping[str, list[str]]) -> Accelerator:
    gone = {home for name in names for home in private[name]}
    channels = (
        replace(
            channel,
            senders=tuple(memory for memory in channel.senders if memory not in gone),
            receivers=tuple(memory for memory in channel.receivers if memory not in gone),
        )
        for channel in chip.channels
        if gone.isdisjoint(channel.senders + channel.receivers) or set(names).isdisjoint(named_ends(channel))
    )
    return replace(
        chip,
        cores=tuple(core for core in chip.cores if core.name not in names),
        memories=tuple(memory for memory in chip.memories if memory.name not in gone),
        channels=tuple(channel for channel in channels if channel.senders and channel.receivers),
    )


def _with_copies(
    chip: Accelerator, original: Accelerator, models: list[Core], private: Mapping[str, list[str]]
) -> Accelerator:
    taken = {part.name.partition(".")[0] for part in chip.memories} | {core.name for core in chip.cores}
    stem = models[0].name.rstrip("0123456789")
    fresh = (name for number in itertools.count() if (name := f"{stem}{number}") not in taken)
    cores = {model.name: next(fresh) for model in models}
    homes = {home: new + home.removeprefix(old) for old, new in cores.items() for home in private[old]}

    def renamed(memories: Iterable[str]) -> tuple[str, ...]:
        return tuple(homes.get(memory, memory) for memory in memories)

    channels, original_names = [], {channel.name for channel in original.channels}
    for channel in chip.channels:
        ends = named_ends(channel)
        joining = renamed(memory for memory in channel.senders + channel.receivers if memory in homes)
        if joining and channel.senders == channel.receivers and private.keys().isdisjoint(ends):
            members = tuple(dict.fromkeys(channel.senders + joining))
            channels.append(replace(channel, senders=members, receivers=members))
            continue
        channels.append(channel)
        if joining and channel.name in original_names and not cores.keys().isdisjoint(ends):
            name = "->".join(cores.get(end, end) for end in ends) + channel.name.removeprefix("->".join(ends))
            channels.append(
                replace(channel, name=name, senders=renamed(channel.senders), receivers=renamed(channel.receivers))
            )
    copies = []
    for model in models:
        first, second, output = renamed(model.homes)
        copies.append(replace(model, name=cores[model.name], homes=(first, second, output)))
    memories = [replace(memory, name=homes[memory.name]) for memory in chip.memories if memory.name in homes]
    return replace(chip, cores=(*chip.cores, *copies), memories=(*chip.memories, *memories), channels=tuple(channels))
