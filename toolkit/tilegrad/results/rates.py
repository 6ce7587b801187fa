"""The figures of the hardware that a result keeps, so that it can be explained without its schedule."""

from __future__ import annotations

from collections import defaultdict

from tilegrad.accelerator.records import Accelerator
from tilegrad.cost import home_levels, home_slots, peak_macs_per_cycle
from tilegrad.ops import Family
from tilegrad.scheduler import Schedule


def chip_macs_per_cycle(schedule: Schedule) -> float:
    """All cores together, each at the fastest data type among the step's products."""
    patterns = {group_step.group.pattern for group_step in schedule.tiling.group_steps}
    types = {member.data_type for pattern in patterns for member in pattern.members if member.family is Family.PRODUCT}
    return float(
        sum(
            max((peak_macs_per_cycle(core.datapath, name) for name in types), default=core.datapath.macs_per_cycle)
            for core in schedule.tiling.accelerator.cores
            if core.runs_products
        )
    )


def offchip_bytes_per_cycle(chip: Accelerator) -> float:
    """Reads and writes together, through the off-chip memory's ports or its channels, whichever is less."""
    ports = (chip.offchip.read_bytes_per_cycle, chip.offchip.write_bytes_per_cycle)
    channels = sum(c.bytes_per_cycle for c in chip.channels if chip.offchip.name in (*c.senders, *c.receivers))
    return float(min(channels, max(ports) if chip.offchip.single_port else sum(ports)))


def port_columns(schedule: Schedule) -> dict[str, list[float] | list[bool]]:
    """For each memory, off-chip last, the cycles for which it serves cores and transfers."""
    chip = schedule.tiling.accelerator
    read: dict[str, float] = defaultdict(float)
    written: dict[str, float] = defaultdict(float)
    homes = [{name: home_levels(core.datapath)[slot] for name, slot in home_slots(core).items()} for core in chip.cores]
    for task in schedule.tasks:
        for memory, level in homes[task.tile.core].items():
            for cost in task.costs:
                read[memory] += cost.read_bytes[level]
                written[memory] += cost.write_bytes[level]
    for transfer in schedule.transfers:
        read[transfer.source.buffer.memory] += transfer.size_bytes
        for target in transfer.targets:
            written[target.memory] += transfer.size_bytes
    memories = (*chip.memories, chip.offchip)
    return {
        "read_cycles": [read[memory.name] / memory.read_bytes_per_cycle for memory in memories],
        "write_cycles": [written[memory.name] / memory.write_bytes_per_cycle for memory in memories],
        "single_port": [memory.single_port for memory in memories],
    }
