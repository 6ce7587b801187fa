"""The same accelerator with more or fewer copies of its main core."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilegrad.accelerator.assembly import MAX_BUS_MEMBERS, MAX_CHANNELS, MAX_CORES, cut_off_cores, named_ends
from tilegrad.accelerator.records import Accelerator, Core
from tilegrad.accelerator.topology import Topology
from tilegrad.errors import TilegradError, listing
from tilegrad.ops import Family


def main_cores(chip: Accelerator) -> list[Core]:
    """The first core with the most MACs among those that take products, and all that are identical to it."""
    main = max(chip.cores, key=lambda core: (Family.PRODUCT in core.families, core.datapath.macs_per_cycle))
    return [core for core in chip.cores if (core.datapath, core.families) == (main.datapath, main.families)]


def with_core_count(chip: Accelerator, count: int) -> Accelerator:
    """Drop the last main cores, or repeat them in order, each with the links and buses of the core it repeats."""
    originals = main_cores(chip)
    if len(chip.cores) - len(originals) + count > MAX_CORES:
        raise TilegradError(f"that is over the limit of {MAX_CORES:,} cores.")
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
    if cut_off := cut_off_cores(resized, Topology(resized).stranded()):
        raise TilegradError(
            f"{listing(cut_off)} would have no route to off-chip memory. Edit the file's links instead."
        )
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
