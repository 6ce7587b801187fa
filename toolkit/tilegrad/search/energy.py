"""Where a schedule's energy goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tilegrad.accelerator.records import Core
from tilegrad.cost import home_levels
from tilegrad.scheduler import Schedule


def _level_names(core: Core) -> list[str]:
    """A home goes by its memory's name, and an inner level by the core's and its own."""
    names = [f"{core.name}.{level.name}" for level in core.datapath.levels]
    for level, memory in zip(home_levels(core.datapath), core.homes, strict=True):
        names[level] = memory
    return names


def energy_by_component(schedule: Schedule) -> dict[tuple[str, str], float]:
    """Joules by component and kind."""
    chip = schedule.tiling.accelerator
    memories = {memory.name: memory for memory in (*chip.memories, chip.offchip)}
    levels = [_level_names(core) for core in chip.cores]
    joules: dict[tuple[str, str], float] = defaultdict(float)
    for task in schedule.tasks:
        for cost in task.costs:
            joules[chip.cores[task.tile.core].name, "compute"] += cost.compute_energy_j
            for name, energy in zip(levels[task.tile.core], cost.level_energy_j, strict=True):
                joules[name, "memory"] += energy
    for transfer in schedule.transfers:
        source = memories[transfer.source.buffer.memory]
        joules[source.name, "memory"] += transfer.size_bytes * source.read_j_per_byte
        for target in transfer.targets:
            joules[target.memory, "memory"] += transfer.size_bytes * memories[target.memory].write_j_per_byte
        for channel in transfer.route:
            joules[channel.name, "link"] += transfer.size_bytes * channel.j_per_byte
    joules["static", "static"] = chip.static_power_w * schedule.latency_cycles / chip.clock_hz
    return joules


def burst_joules(schedule: Schedule) -> Iterator[float]:
    """For each transfer, hop and burst. The first hop bears the memories at both ends."""
    chip = schedule.tiling.accelerator
    memories = {memory.name: memory for memory in (*chip.memories, chip.offchip)}
    for transfer in schedule.transfers:
        ends = memories[transfer.source.buffer.memory].read_j_per_byte
        ends += sum(memories[target.memory].write_j_per_byte for target in transfer.targets)
        for hop, channel in enumerate(transfer.route):
            j_per_byte = channel.j_per_byte + (0 if hop else ends)
            yield from (burst.size_bytes * j_per_byte for burst in transfer.bursts)
