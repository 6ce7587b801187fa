"""Sub-tiles: how a task whose operands do not all fit loops over them, and what that costs in traffic."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from tilegrad.accelerator.records import Datapath
from tilegrad.cost import Cost, accumulator_bytes, compute_cycles, tile_cost, unrolling
from tilegrad.cost.loops import WINDOW_LABELS
from tilegrad.graph import Array
from tilegrad.ops import Family
from tilegrad.tiler.footprints import footprint, region_elements
from tilegrad.tiler.group_shapes import GroupShape, Operand

_GRID_POINTS = 1500
_FINE_GRID_POINTS = 12000
_MAX_CHECKS = 4


class Room(NamedTuple):
    """What a task may use. A core's homes are numbered by the first slot that lives in each."""

    home_of_slot: tuple[int, ...]
    most_bytes: tuple[int, ...]  # for each home
    free_bytes: tuple[int, ...]  # beyond this, staging evicts something
    alignment_bytes: int
    stream_bytes_per_cycle: float
    home_bytes_per_cycle: float
    least_sub_tiles: tuple[int, ...] | None = None  # for each axis


class Staging(NamedTuple):
    """A staging buffer of `copies` slots, used in turn so that one can fill while another is in use."""

    operand: Operand
    slot_bytes: int
    copies: int
    accumulates: bool = False

    @property
    def size_bytes(self) -> int:
        return self.slot_bytes * self.copies


@dataclass(frozen=True)
class Blocking:
    block: tuple[int, ...]
    order: tuple[int, ...]  # axes, outermost first
    steps: int
    staging: tuple[Staging, ...]
    passes: tuple[float, ...]  # for each read: elements fetched, over the elements in its region
    fetches: tuple[int, ...]  # for each read, then each write
    busy_cycles: float  # estimates, to compare plans by
    cycles: float


@lru_cache(maxsize=8192)
def member_cycles(pattern: GroupShape, extents: tuple[int, ...], datapath: Datapath) -> float:
    members = range(len(pattern.members))
    return sum(compute_cycles(pattern.work(member, extents, extents), datapath) for member in members)


@lru_cache(maxsize=16384)
def member_costs(
    pattern: GroupShape, extents: tuple[int, ...], block: tuple[int, ...], datapath: Datapath
) -> tuple[Cost, ...]:
    block = tuple(map(min, block, extents))
    return tuple(tile_cost(pattern.work(member, extents, block), datapath) for member in range(len(pattern.members)))


@lru_cache(maxsize=32768)
def best_blocking(
    pattern: GroupShape,
    extents: tuple[int, ...],
    datapath: Datapath,
    streamed: tuple[bool, ...],
    room: Room,
    checked: bool = False,
) -> Blocking | None:
    """The sub-tile with the least estimated time, or None if none fits. `streamed` covers reads, then writes.

    With `checked`, the choice is put to the loop-nest model, which is slower but sees stalls inside the core.
    """
    found = None if any(streamed) else _grid(pattern, extents, datapath, 1).best(streamed, room, False)
    if found is not None and sum(each.size_bytes for each in found.staging) <= max(room.free_bytes):
        return found
    coarse = _grid(pattern, extents, datapath, _GRID_POINTS)
    found = coarse.best(streamed, room, checked)
    if found is not None and (coarse.complete or max(itertools.compress(found.passes, streamed), default=1) < 8):
        return found
    finer = _fine_grid(pattern, extents, datapath, _FINE_GRID_POINTS).best(streamed, room, checked)
    return min((each for each in (found, finer) if each), key=lambda each: each.cycles, default=None)


def _granules(pattern: GroupShape, extents: tuple[int, ...], datapath: Datapath) -> list[int]:
    """For each axis, the multiple of which a sub-tile must be to keep the array full."""
    granules = [1] * len(extents)
    main = pattern.main
    if pattern.members[main].family is Family.PRODUCT:
        factors = unrolling(pattern.work(main, extents, extents), datapath)
        for loop, axis, factor in zip(pattern.members[main].nest.loops, pattern.loop_axes[main], factors, strict=True):
            if axis is not None:
                granules[axis] = factor // math.gcd(factor, loop.size // pattern.axes[axis].size)
    return granules


def _sizes_to_try(
    pattern: GroupShape, extents: tuple[int, ...], granules: list[int], points: int
) -> tuple[list[list[int]], bool]:
    """For each axis, about halving from the whole. Also whether that is every size there is to try."""
    if points == 1:
        return [[extent] for extent in extents], False
    options = []
    for extent, granule in zip(extents, granules, strict=True):
        halves = [-(-extent >> shift) for shift in range(extent.bit_length() + 1)]
        aligned = {min(extent, -(-size // granule) * granule) if size * 2 > granule else size for size in halves}
        options.append(sorted(aligned | {1}, reverse=True))
    complete = math.prod(map(len, options)) <= points
    if not complete and points == _GRID_POINTS:
        # Splitting a window or starving the array seldom pays, so the coarse grid leaves those out.
        options = [
            sizes[:1] if axis.label in WINDOW_LABELS else [size for size in sizes if size >= min(granule, sizes[0])]
            for sizes, axis, granule in zip(options, pattern.axes, granules, strict=True)
        ]
    while math.prod(map(len, options)) > points:
        longest = max(reversed(range(len(options))), key=lambda axis: len(options[axis]))
        sizes = options[longest]
        options[longest] = [*sizes[:-1:2], sizes[-1]] if len(sizes) > 2 else sizes[-1:]
    return options, complete


class _Grid:
    """Candidate sub-tiles as arrays, with everything that does not depend on where the operands are."""

    def __init__(self, pattern: GroupShape, extents: tuple[int, ...], datapath: Datapath, points: int) -> None:
        self.pattern, self.extents, self.datapath = pattern, extents, datapath
        granules = _granules(pattern, extents, datapath)
        options, self.complete = _sizes_to_try(pattern, extents, granules, points)
        self.blocks = [axis.reshape(-1).astype(float) for axis in np.meshgrid(*options, indexing="ij")]
        self.ones = np.ones(math.prod(map(len, options)))
        self.trips = [np.ceil(extent / block) for extent, block in zip(extents, self.blocks, strict=True)]
        self.steps = self._product(self.trips)
        self.accumulating = (
            self._product([t for t, axis in zip(self.trips, pattern.axes, strict=True) if axis.reduction]) > 1
        )
        operands = dict.fromkeys((*pattern.reads, *pattern.writes, *pattern.locals, *pattern.accumulators))
        self.elements = {operand: footprint(pattern, operand, self.blocks) * self.ones for operand in operands}
        self.distinct = {operand: self._product([self.trips[axis] for axis in operand.axes]) for operand in operands}
        self.read_elements = [max(1.0, region_elements(pattern, read, extents)) for read in pattern.reads]
        self.write_bytes = [region_elements(pattern, write, extents) * write.element_bytes for write in pattern.writes]
        reducer = pattern.members[pattern.reducer]
        wide = accumulator_bytes(datapath, reducer.data_type) if reducer.data_type == "int8" else 4
        self.accumulator_bytes = min(wide, 4)
        self.compute_cycles = member_cycles(pattern, extents, datapath) * self._idle_factor(granules)
        mean = [extent / trips for extent, trips in zip(extents, self.trips, strict=True)]
        mean_bytes = [footprint(pattern, read, mean) * read.element_bytes for read in pattern.reads]
        # Only a tie-break: cutting outer axes first keeps a sub-tile's bytes together.
        self.scatter = 1 + 1e-4 * sum(axis * np.log(trips) for axis, trips in enumerate(self.trips))
        self.orders = self._orders()
        self.fetches = [[self._fetches(read, order) for read in pattern.reads] for order in self.orders]
        self.moved_bytes = [list(map(np.multiply, fetches, mean_bytes)) for fetches in self.fetches]
        # The levels below the homes keep nothing from one sub-tile to the next, and a systolic array fills again.
        partial_sums = sum(footprint(pattern, each, mean) for each in pattern.accumulators) * self.accumulator_bytes
        inner = [size for size, read in zip(mean_bytes, pattern.reads, strict=True) if read.member <= pattern.reducer]
        self.home_bytes = self.steps * (sum(inner) + partial_sums * self.accumulating)
        is_product = pattern.members[pattern.main].family is Family.PRODUCT
        self.step_cycles = 0.5 + is_product * sum(datapath.array[axis] for axis in datapath.systolic_axes)

    def _product(self, arrays: list[Array]) -> Array:
        return reduce(np.multiply, arrays, self.ones)

    def _idle_factor(self, granules: list[int]) -> Array:
        factor = self.ones
        for extent, granule, block, trips in zip(self.extents, granules, self.blocks, self.trips, strict=True):
            if granule > 1:
                passes = (trips - 1) * np.ceil(block / granule) + np.ceil((extent - (trips - 1) * block) / granule)
                factor = factor * passes / -(-extent // granule)
        return factor

    def _orders(self) -> list[tuple[int, ...]]:
        """Each read gets an order that keeps it in place the longest."""
        axes = self.pattern.axes
        return list(
            dict.fromkeys(
                tuple(sorted(range(len(axes)), key=lambda axis: (axes[axis].reduction, axis not in varies)))
                for varies in [read.axes for read in self.pattern.reads[:3]] or [frozenset()]
            )
        )

    def _fetches(self, read: Operand, order: tuple[int, ...]) -> Array:
        """A read is fetched again at each step of every loop outside the innermost one that moves it."""
        fetches = outer = self.ones
        for axis in order:
            outer = outer * self.trips[axis]
            if axis in read.axes:
                fetches = np.where(self.trips[axis] > 1, outer, fetches)
        return fetches

    def _staging(self, streamed: tuple[bool, ...], alignment: int) -> list[tuple[Operand, Array, Array, bool]]:
        def slot_bytes(operand: Operand, element_bytes: int) -> Array:
            return np.asarray(np.ceil(self.elements[operand] * element_bytes / alignment) * alignment)

        pattern = self.pattern
        buffers = [
            (operand, slot_bytes(operand, operand.element_bytes), np.minimum(self.distinct[operand], 2), False)
            for operand, streams in zip((*pattern.reads, *pattern.writes), streamed, strict=True)
            if streams
        ]
        buffers += [(each, slot_bytes(each, each.element_bytes), self.ones, False) for each in pattern.locals]
        if self.accumulating.any():
            buffers += [
                (each, slot_bytes(each, max(self.accumulator_bytes, each.element_bytes)), self.accumulating * 1.0, True)
                for each in pattern.accumulators
            ]
        return buffers

    def best(self, streamed: tuple[bool, ...], room: Room, checked: bool) -> Blocking | None:
        buffers = self._staging(streamed, room.alignment_bytes)
        used: dict[int, Array] = {}
        for operand, size, copies, _ in buffers:
            home = room.home_of_slot[operand.slot]
            used[home] = used.get(home, 0) + size * copies
        fits = reduce(np.logical_and, [size <= room.most_bytes[home] for home, size in used.items()], self.ones > 0)
        for block, extent, count in zip(self.blocks, self.extents, room.least_sub_tiles or (), strict=False):
            fits = fits & (block <= -(-extent // count))
        if not fits.any():
            return None
        evicted = sum(np.maximum(size - room.free_bytes[home], 0) for home, size in used.items())
        reads = len(self.pattern.reads)
        stored = sum(size for size, streams in zip(self.write_bytes, streamed[reads:], strict=True) if streams)
        traffic = np.array([sum(itertools.compress(moved, streamed), stored * self.ones) for moved in self.moved_bytes])
        orders, link = traffic.argmin(axis=0), traffic.min(axis=0) / room.stream_bytes_per_cycle
        penalty = np.where(fits, 0.5 * evicted / room.stream_bytes_per_cycle, np.inf)
        home = self.home_bytes / room.home_bytes_per_cycle
        busy = np.maximum(self.compute_cycles, home) + 0.1 * home + self.step_cycles * (self.steps - 1)
        scores = _overlapped(busy, link, self.steps) * self.scatter + penalty
        at = int(scores.argmin())
        busy_cycles, cycles = float(busy[at]), float(scores[at])
        if checked:
            at, busy_cycles, cycles = self._checked(scores, busy, link, penalty)
        counts = [int(each[at]) for each in self.fetches[orders[at]]]
        passes = [
            round(float(moved[at]) / (read.element_bytes * total), 9)
            for moved, read, total in zip(
                self.moved_bytes[orders[at]], self.pattern.reads, self.read_elements, strict=True
            )
        ]
        return Blocking(
            self._block(at),
            self.orders[orders[at]],
            int(self.steps[at]),
            tuple(Staging(o, int(size[at]), int(n[at]), sums) for o, size, n, sums in buffers if n[at] and size[at]),
            tuple(passes),
            (*counts, *(int(self.distinct[write][at]) for write in self.pattern.writes)),
            busy_cycles,
            cycles,
        )

    def _block(self, at: int) -> tuple[int, ...]:
        return tuple(int(block[at]) for block in self.blocks)

    def _checked(self, scores: Array, busy: Array, link: Array, penalty: Array) -> tuple[int, float, float]:
        """Ask the loop-nest model about the best candidate, and about larger ones while it finds hidden stalls."""
        tried = []
        for _ in range(_MAX_CHECKS):
            at = int(scores.argmin())
            if not np.isfinite(scores[at]):
                break
            real = sum(cost.cycles for cost in member_costs(self.pattern, self.extents, self._block(at), self.datapath))
            tried.append((float(_overlapped(real, link[at], self.steps[at]) + penalty[at]), at, real))
            if real <= 1.15 * busy[at] or tried[-1][0] <= 1.05 * scores[at]:
                break
            scores = np.where(self.steps <= self.steps[at] / 3, scores, np.inf)
        cycles, at, real = min(tried)
        return at, real, cycles


def _overlapped(busy: Any, link: Any, steps: Any) -> Any:
    """The shorter of compute and traffic hides behind the longer, but for one step. It still keeps other tasks from
    the link or the core, so a share of it counts."""
    return np.maximum(busy, link) + np.minimum(busy, link) * (0.25 + 0.75 / steps)


_grid = lru_cache(maxsize=1024)(_Grid)
_fine_grid = lru_cache(maxsize=16)(_Grid)  # each is megabytes
