"""A list scheduler: group steps are placed in issue order, and their transfers go wherever the links are idle."""

from __future__ import annotations

from collections import Counter

import numpy as np

from tilegrad.cancelling import stop_if_cancelled
from tilegrad.errors import TilegradError
from tilegrad.graph import Phase, Role
from tilegrad.memory.packing import MAX_ARENA_BYTES, pack
from tilegrad.scheduler.fabric import Fabric
from tilegrad.scheduler.group_steps import GroupStepRun
from tilegrad.scheduler.planning import GroupStepPlanner
from tilegrad.scheduler.records import Buffer, Schedule, Task
from tilegrad.scheduler.residency import Residency
from tilegrad.tiler import Tiling
from tilegrad.tiler.records import tile_macs

MAX_COUNT = 1 << 62  # of a step's cycles, MACs or bytes moved: the tables hold 64-bit integers


def schedule_tiles(tiling: Tiling) -> Schedule:
    chip = tiling.accelerator
    _require_within(tiling, "cycles", tiling.lower_bound_cycles)
    groups = dict.fromkeys(group_step.group for group_step in tiling.group_steps)
    _require_within(tiling, "MACs", sum(tile_macs(group.pattern, group.pattern.box) for group in groups))
    fabric = Fabric(chip, scarcity=max(0, 1 / tiling.compute_weight - 1))
    residency = Residency(tiling, fabric)
    users = Counter(name for core in chip.cores for name in set(core.homes))
    shared_memories = {name for name, count in users.items() if count > 1}
    free_cycle = [0] * len(chip.cores)
    tasks: list[Task] = []
    for residency.group_step, group_step in enumerate(tiling.group_steps):
        stop_if_cancelled()
        residency.phase = group_step.group.main.phase
        # Recomputing ahead of need on an idle core would hold the very memory that it is meant to save.
        floor = tasks[-1].start_cycle if tasks and residency.phase is Phase.RECOMPUTE else 0
        earliest = [
            max([floor, free_cycle[tile.core], *(tasks[each].end_cycle for each in tile.producers)])
            for tile in group_step.tiles
        ]
        planner = GroupStepPlanner(tiling, residency, group_step, min(earliest))
        for task in GroupStepRun(tiling, planner, planner.plan(), shared_memories).run(earliest):
            free_cycle[task.tile.core] = task.end_cycle
            tasks.append(task)
        _require_within(tiling, "cycles", tasks[-1].end_cycle)
    latency = max([0, *free_cycle, *(transfer.end_cycle for transfer in fabric.transfers)])
    _require_within(tiling, "cycles", latency)
    _require_within(tiling, "bytes of transfers", sum(transfer.size_bytes for transfer in fabric.transfers))
    _place_offchip(tiling, residency, latency)
    return Schedule(tiling, tasks, fabric.transfers, residency.buffers, latency)


def _require_within(tiling: Tiling, what: str, count: int, limit: int = MAX_COUNT) -> None:
    if count > limit:
        raise TilegradError(
            f"{tiling.graph.name} on {tiling.accelerator.name} takes at least {count:.3g} {what}; the limit is "
            f"{limit:.3g}. Check the dimensions, and the units of the accelerator's rates."
        )


def _place_offchip(tiling: Tiling, residency: Residency, latency: int) -> None:
    """Weights, state and results stay to the end of the step; the rest go after their last use."""
    graph, alignment = tiling.graph, tiling.accelerator.offchip.alignment_bytes
    made = {name for node in graph.nodes for name in node.outputs}
    lasting = [name for name, tensor in graph.tensors.items() if name not in made and tensor.role is not Role.INPUT]
    for name in (*lasting, *graph.updates, *sorted(residency.results)):
        residency.offchip_buffer(name).end_cycle = latency
    for name in graph.inputs:
        residency.offchip_buffer(name)
    # Buffers that take each other's place are packed as one.
    chains: dict[Buffer, list[Buffer]] = {}
    for buffer in residency.offchip.values():
        buffer.end_cycle = max(buffer.end_cycle, buffer.start_cycle + 1)
        chains[buffer] = [*(chains.pop(buffer.inherits) if buffer.inherits else ()), buffer]
    lower = np.array([chain[0].start_cycle for chain in chains.values()], np.int64)
    upper = np.array([last.end_cycle for last in chains], np.int64)
    sizes = [-(-last.size_bytes // alignment) * alignment for last in chains]
    _require_within(tiling, "bytes of tensors", sum(sizes), MAX_ARENA_BYTES)
    for chain, offset in zip(chains.values(), pack(lower, upper, np.array(sizes, np.int64)).tolist(), strict=True):
        for buffer in chain:
            buffer.offset_bytes = offset
