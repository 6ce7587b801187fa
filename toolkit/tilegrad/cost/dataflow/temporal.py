"""Blocking and order of a product over the memory levels, and the traffic that follows.

A level's *cut* is a position in a loop order: the loops inside it run on the tile that the level holds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilegrad.accelerator.records import Flow, Slot
from tilegrad.cost.dataflow.orders import orders_of
from tilegrad.cost.dataflow.spatial import array_cycles, unroll
from tilegrad.cost.ledger import Ledger
from tilegrad.cost.loops import Floats, Ints, LoopRole, Product, ceil_div, footprint, tile_count, working_steps
from tilegrad.cost.machine import Machine
from tilegrad.cost.records import Cost, Work

_WAVES_TRIED = (0.5, 1, 2, 8)  # each gives the largest output tile that makes at least this many


def product_cost(work: Work, product: Product, machine: Machine) -> Cost:
    return _Search(work, product, machine).cost()


class _Search:
    """Scores all candidates at once. A candidate is a loop order and, with several units, the tile dealt to each."""

    def __init__(self, work: Work, product: Product, machine: Machine) -> None:
        self.work, self.product, self.machine = work, product, machine
        self.operands = (0, 1, len(work.nest.inputs))  # by slot
        self.unrolling = unroll(product, machine, work.extents)
        self.factors = np.array(self.unrolling.factors, float)
        self.extents = np.array(work.extents, float)[:, None]
        self.reduced = list(product.by_role[LoopRole.REDUCED])
        self.parallel = [loop for loop, role in enumerate(product.roles) if role is not LoopRole.REDUCED]
        self.macs = math.prod(map(working_steps, product.loops, work.extents))
        self.density = self.macs / math.prod(work.extents)

        block_trips = list(map(ceil_div, work.block, self.unrolling.factors))
        depths = tuple((count - 1).bit_length() for count in block_trips)
        self.last = sum(depths)
        self.orders = orders_of(product.roles, depths, product.indexing)
        # [loop, doublings]: a tile's extent across the array, and the number of such tiles in the task.
        self.tiles = np.ones((len(depths), max(depths, default=0) + 1))
        self.counts = np.ones_like(self.tiles)
        for loop, depth in enumerate(depths):
            for done in range(depth + 1):
                tile = ceil_div(block_trips[loop], 1 << (depth - done)) * self.unrolling.factors[loop]
                self.tiles[loop, done] = min(tile, work.block[loop])
                self.counts[loop, done] = tile_count(work.extents[loop], work.block[loop], tile)

        self.order = np.arange(len(self.orders.loops))  # of each candidate
        if self.unrolling.refilled is not None:
            # The fills were counted with the stationary operand kept for as long as it can be.
            kept = self.orders.reach[self.unrolling.refilled, :, 0]
            self.order = self.order[kept == kept.max()]
        self.job = np.full(len(self.order), self.last)  # the position of the tile that one unit takes

    def cost(self) -> Cost:
        datapath = self.machine.datapath
        compute_cycles = array_cycles(self.product, self.machine, self.work.extents, self.work.block)
        unit_share, slowdown = self._deal() if datapath.count > 1 else (1.0, np.ones(len(self.order)))
        busy_cycles = compute_cycles * slowdown
        ledger = Ledger(self.machine, len(self.order), unit_share)
        cuts = self._cuts()
        for slot in Slot:
            chain = [level for level in self.machine.inner[slot] if level in cuts]
            for lower, upper in zip([None, *chain], [*chain, self.machine.homes[slot]], strict=True):
                self._move(ledger, slot, lower, upper, 0 if lower is None else cuts[lower])
        self._read_biases(ledger)
        best = ledger.best(busy_cycles)
        utilisation = self.macs / (compute_cycles * datapath.macs_per_cycle * self.machine.rate)
        energy_j = self.macs * datapath.mac_energy_j
        text = self._describe(best, cuts)
        return ledger.cost(best, float(busy_cycles[best]), compute_cycles, energy_j, utilisation, text)

    def _deal(self) -> tuple[Floats, Floats]:
        """Try several output tiles for each order. Returns the busiest unit's share, and its ratio to the least."""
        units = self.machine.datapath.count
        jobs = np.ones(self.orders.doublings.shape[1:])
        for loop in self.parallel:
            jobs *= self.counts[loop][self.orders.doublings[loop]]
        enough = [(jobs[self.order] >= waves * units).sum(axis=1) for waves in _WAVES_TRIED]
        self.job = np.maximum(np.concatenate(enough) - 1, 0)
        self.order = np.tile(self.order, len(_WAVES_TRIED))
        dealt, finest = jobs[self.order, self.job], jobs[0, 0]
        share = np.ceil(dealt / units) / dealt
        return share, np.maximum(share / (math.ceil(finest / units) / finest), 1)

    def _copies(self, level: int, slot: Slot) -> Floats:
        """For each loop, over how many instances of a level it is spread."""
        served = self.machine.served_axes(level, slot)
        outside = [row for axis, row in enumerate(self.unrolling.by_axis) if axis not in served]
        return np.array([math.prod(row[loop] for row in outside) for loop in range(len(self.factors))], float)

    def _elements(self, slot: Slot, tile: Any) -> Any:
        return footprint(self.product.maps[slot], self.work.shapes[self.operands[slot]], tile)

    def _cuts(self) -> dict[int, Ints]:
        """Each inner level takes the loops that fit it and the levels above it. One that fits no tile is left out."""
        machine = self.machine
        cuts: dict[int, Ints] = {}
        ceilings = [self.job] * len(Slot)
        for level in sorted({level for chain in machine.inner for level in chain}, reverse=True):
            slots = [slot for slot in Slot if level in machine.inner[slot]]
            tiles = np.maximum(np.ceil(self.tiles / self._copies(level, slots[0])[:, None] - 1e-9), 1)
            tile = [
                tiles[loop][doublings] if doublings[0, -1] and any(self.product.indexing[s][loop] for s in slots)
                else tiles[loop, 0]
                for loop, doublings in enumerate(self.orders.doublings)
            ]  # fmt: skip
            size_bytes = np.zeros(self.orders.doublings.shape[1:])
            for slot in slots:
                size_bytes += self._elements(slot, tile) * self._width_bytes(slot)
            fitting = (size_bytes <= machine.datapath.levels[level].size_bytes).sum(axis=1)
            if fitting[0]:
                cuts[level] = np.minimum.reduce([fitting[self.order] - 1, *(ceilings[slot] for slot in slots)])
                for slot in slots:
                    ceilings[slot] = cuts[level]
        return cuts

    def _width_bytes(self, slot: Slot) -> int:
        """An input stored wider than the arithmetic is narrowed as it leaves its home."""
        width_bytes = self.machine.widths_bytes[slot]
        return width_bytes if slot is Slot.OUTPUT else min(width_bytes, self.work.element_bytes[slot] or width_bytes)

    def _move(self, ledger: Ledger, slot: Slot, lower: int | None, upper: int, cut: Ints | int) -> None:
        """Book a slot's traffic between two levels; with no lower one, between a level and the MACs."""
        # A tile stays put under loops that do not index it, but an input is not kept from one unit's job to the next.
        position = self.orders.reach[slot][self.order, cut]
        if slot is not Slot.OUTPUT:
            position = np.minimum(position, self.job)
        elif lower is None and not self.machine.keeps_sums:
            position = np.zeros_like(position)
        loops = np.arange(len(self.counts))[:, None]
        counts = self.counts[loops, self.orders.doublings[:, self.order, position]]
        mean_tile = self.extents / counts
        moves = counts.prod(axis=0)
        kept: Any = 1.0
        if self.density != 1:
            # Steps that do no work move nothing, but every element still moves once.
            least = self._elements(slot, self.extents) / (moves * self._elements(slot, mean_tile))
            kept = np.maximum(self.density, np.minimum(least, 1))
        last_moves = moves / counts[self.reduced].prod(axis=0)  # of outputs, those that complete their sums
        moves = moves * kept
        earlier_moves = np.maximum(moves - last_moves, 0)

        sides = [(upper, Flow.TO_BELOW, Flow.FROM_BELOW)]
        if lower is not None:
            sides.append((lower, Flow.FROM_ABOVE, Flow.TO_ABOVE))
        stored_bytes = self.work.element_bytes[self.operands[slot]]
        width_bytes, home = self._width_bytes(slot), self.machine.homes[slot]
        for level, down, up in sides:
            # One access serves all that the instance spans: inputs are multicast, and sums are reduced on the way.
            copies = self._copies(level, slot)
            active = np.minimum(copies[:, None], mean_tile)
            elements, instances = self._elements(slot, mean_tile / active), active.prod(axis=0)
            if slot is not Slot.OUTPUT:
                each_bytes = stored_bytes if level == home else width_bytes
                ledger.add(level, slot, down, moves, elements * each_bytes, instances)
                continue
            complete = copies[self.reduced].prod() == 1
            # Of the instances that share a sum, one is given its earlier value.
            resuming = instances if level == upper else active[self.parallel].prod(axis=0)
            last_bytes = stored_bytes if complete and (stored_bytes or level == home) else width_bytes
            ledger.add(level, slot, up, last_moves, elements * last_bytes, instances)
            ledger.add(level, slot, up, earlier_moves, elements * width_bytes, instances)
            ledger.add(level, slot, down, earlier_moves, elements * width_bytes, resuming)
            if level == upper and lower is not None and lower == self.machine.lone_sum_level:
                ledger.wait_for_sums(level, last_moves, elements * last_bytes)
                ledger.wait_for_sums(level, earlier_moves, elements * width_bytes)

    def _read_biases(self, ledger: Ledger) -> None:
        """Further inputs start the sums, so each output sub-tile reads its part of them once."""
        work = self.work
        blocks = list(map(ceil_div, work.extents, work.block))
        mean_block = [extent / count for extent, count in zip(work.extents, blocks, strict=True)]
        visits = float(math.prod(blocks[loop] for loop in self.parallel))
        for operand in range(2, len(work.nest.inputs)):
            elements = footprint(work.nest.inputs[operand], work.shapes[operand], mean_block)
            home = self.machine.homes[Slot.FIRST]
            ledger.add(home, Slot.FIRST, Flow.TO_BELOW, visits, elements * work.element_bytes[operand])

    def _describe(self, candidate: int, cuts: dict[int, Ints]) -> str:
        """Innermost first: `array K32 C32 | C4 [rf] OX16 | 2 sub-tiles`. A level holds the loops to its left."""
        labels = [loop.label for loop in self.product.loops]
        order = self.order[candidate]
        marks: dict[int, list[str]] = {}
        for level in sorted(cuts):
            marks.setdefault(int(cuts[level][candidate]), []).append(f"[{self.machine.datapath.levels[level].name}]")
        words, start = list(marks.get(0, ())), 0
        sequence, doublings = self.orders.loops[order].tolist(), self.orders.doublings[:, order]
        for end, loop in enumerate(sequence, 1):
            if end in marks or end == len(sequence) or sequence[end] != loop:
                inner, outer = self.tiles[loop, doublings[loop, start]], self.tiles[loop, doublings[loop, end]]
                words += [f"{labels[loop]}{math.ceil(outer / inner)}", *marks.get(end, ())]
                start = end
        spatial = [
            f"{label}{factor}" for label, factor in zip(labels, self.unrolling.factors, strict=True) if factor > 1
        ]
        blocks = math.prod(map(ceil_div, self.work.extents, self.work.block))
        engine = "lanes" if self.machine.is_lanes else "array"
        parts = [f"{engine} {' '.join(spatial) or '1'}", " ".join(words), f"{blocks:,} sub-tiles" if blocks > 1 else ""]
        return " | ".join(filter(None, parts))
