"""Work other than products: it spreads over the lanes whatever its shape, and streams from and to the homes."""

from __future__ import annotations

import math

from tilegrad.accelerator.records import Datapath, Flow, Slot
from tilegrad.cost.ledger import Ledger
from tilegrad.cost.loops import ceil_div, footprint, loops_of, working_steps
from tilegrad.cost.machine import Machine
from tilegrad.cost.records import Cost, Work
from tilegrad.ops.core.nest import IndexMap


def _operations(work: Work) -> int:
    steps = list(map(working_steps, work.nest.loops, work.extents))
    terms = (range(len(steps)),) if work.nest.work is None else work.nest.work
    return work.nest.operations * sum(math.prod(steps[loop] for loop in term) for term in terms)


def lane_cycles(work: Work, datapath: Datapath) -> float:
    return float(ceil_div(_operations(work), datapath.lanes * datapath.count))


def lane_cost(work: Work, machine: Machine) -> Cost:
    """Each sub-tile reads what it touches once, and writes its results once."""
    datapath, nest = machine.datapath, work.nest
    blocks = [ceil_div(extent, part) if extent else 1 for extent, part in zip(work.extents, work.block, strict=True)]
    mean_block = [extent / count for extent, count in zip(work.extents, blocks, strict=True)]
    ledger = Ledger(machine, 1)
    for operand, index_map in enumerate((*nest.inputs, *nest.outputs)):
        size_bytes = footprint(index_map, work.shapes[operand], mean_block) * work.element_bytes[operand]
        visits = float(math.prod(blocks))
        if operand < len(nest.inputs):
            ledger.add(machine.homes[Slot.FIRST], Slot.FIRST, Flow.TO_BELOW, visits, size_bytes)
        else:
            home = machine.homes[Slot.OUTPUT]
            ledger.add(home, Slot.OUTPUT, Flow.FROM_BELOW, visits, size_bytes)
            ledger.add(home, Slot.OUTPUT, Flow.TO_BELOW, visits - _distinct(index_map, blocks), size_bytes)
    lanes, operations, cycles = datapath.lanes * datapath.count, _operations(work), lane_cycles(work, datapath)
    utilisation = operations / (cycles * lanes) if cycles else 0.0
    text = f"{operations:,} operations on {lanes:,} lanes"
    return ledger.cost(0, cycles, cycles, operations * datapath.lane_energy_j, utilisation, text)._replace(
        on_lanes=True
    )


def _distinct(index_map: IndexMap, blocks: list[int]) -> int:
    """How many sub-tiles start a part of an output; the others read back what an earlier one left."""
    return math.prod(blocks[loop] for loop in loops_of(index_map))
