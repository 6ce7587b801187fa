"""Decides, for one group step, which operands stay on chip whole and which stream through staging buffers."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple

from tilegrad.accelerator.records import Slot
from tilegrad.memory.arena import Placement
from tilegrad.ops.core.regions import Region, intersection, remainder, volume
from tilegrad.scheduler.records import Buffer, Piece
from tilegrad.scheduler.residency import Residency
from tilegrad.tiler import GroupStep, Tiling
from tilegrad.tiler.blocking import Blocking, best_blocking
from tilegrad.tiler.footprints import footprint, region_elements

_TRIFLE = 1 / 64  # of a memory; an operand this small is always kept
_NEAR_GROUP_STEPS = 4
_MOST_SHRINK = 8
_MAX_SHARING_TILES = 8


class Fetch(NamedTuple):
    """A piece that some tiles lack."""

    piece: Piece
    tiles: list[int]  # positions in the group step


@dataclass
class Plan:
    kept: tuple[bool, ...]  # for each read, then each write
    blocking: Blocking
    # For each memory: (operand, fetch or tile position) of what goes there, or None for all staging, and its place.
    places: dict[str, list[tuple[tuple[int, int] | None, Placement]]]


class GroupStepPlanner:
    """Construct it for a group step, then ask for `plan()`."""

    def __init__(self, tiling: Tiling, residency: Residency, group_step: GroupStep, start_cycle: int) -> None:
        core_set, self.tuning = group_step.allocation.core_set, tiling.strategy.tuning
        self.residency, self.group_step, self.core_set, self.start_cycle = residency, group_step, core_set, start_cycle
        self.pattern = group_step.group.pattern
        self.operands = (*self.pattern.reads, *self.pattern.writes)
        self.homes = [tiling.accelerator.cores[tile.core].homes for tile in group_step.tiles]
        self.extents = tuple(
            max(map(len, spans)) for spans in zip(*(tile.box for tile in group_step.tiles), strict=True)
        )
        self.sharers = core_set.sharers[len(group_step.tiles) - 1]
        self._survey()

    def memory(self, tile: int, operand: int) -> str:
        return self.homes[tile][self.operands[operand].slot]

    def plan(self) -> Plan:
        plan = self._best_plan()
        if plan and self._refetched_bytes(plan) > 2 * max(map(sub, self.capacity, self.room)) > 0:
            # The inputs at hand crowd the others out, which costs more than loading them again.
            self._evict([buffer for buffer in self.pinned.values() if buffer.memory != self.residency.offchip_name])
            plan = self._best_plan()
        if plan:
            return plan
        # What is on chip leaves no room, so all of it goes, and everything streams.
        homes = dict.fromkeys(name for homes in self.homes for name in homes)
        self._evict(
            [self.residency.buffers[number] for name in homes for number in self.residency.arenas[name].buffers()]
        )
        nothing = (False,) * len(self.operands)
        share = tuple(size // self.sharers for size in self.core_set.capacity_bytes)
        smallest = self._blocking(nothing, share, share)
        plan = self._placed(nothing, smallest) if smallest else None
        assert plan, "the tiler checked that the smallest sub-tile fits"
        return plan

    def _best_plan(self) -> Plan | None:
        return next(filter(None, (self._placed(kept, blocking) for kept, blocking in self._options())), None)

    def _evict(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            self.residency.evict(buffer)
        self._survey()

    def _refetched_bytes(self, plan: Plan) -> float:
        return sum(
            self.keep_bytes[at] * (plan.blocking.passes[at] - 1) for at in self._refetched(plan.kept, plan.blocking)
        )

    def _survey(self) -> None:
        """Find what each tile has at hand, what it lacks, and how much keeping each operand would take."""
        residency, tiles = self.residency, self.group_step.tiles
        self.local: list[list[list[Piece]]] = [[[] for _ in self.pattern.reads] for _ in tiles]
        self.fetches: list[list[Fetch]] = []
        self.pinned: dict[int, Buffer] = {}
        self.keep_bytes: list[int] = []
        for read in range(len(self.pattern.reads)):
            wanted: dict[Piece, list[int]] = {}
            for position, tile in enumerate(tiles):
                memory = self.memory(position, read)
                for name, region in tile.reads[read]:
                    for piece in residency.cover(name, region, memory):
                        self.pinned[piece.buffer.number] = piece.buffer
                        if piece.buffer.memory == memory:
                            self.local[position][read].append(piece)
                        else:
                            wanted.setdefault(piece, []).append(position)
            fetches = [Fetch(*item) for item in wanted.items()]
            if 1 < len(fetches) <= _MAX_SHARING_TILES and any(len(i.terms) > 1 for i in self.operands[read].index_map):
                fetches = _disjoint(fetches, residency.offchip_name)
            self.fetches.append(fetches)
            sizes: dict[str, int] = {}
            for piece, positions in fetches:
                for memory in dict.fromkeys(self.memory(position, read) for position in positions):
                    sizes[memory] = sizes.get(memory, 0) + residency.size_bytes(piece.tensor, piece.region)
            self.keep_bytes.append(max(sizes.values(), default=0))
        self.overwritable = self._overwritable()
        self.in_place = {write: read for write, read in self.overwritable.items() if self._is_in_place(write, read)}
        for write in range(len(self.pattern.writes)):
            size = max(residency.size_bytes(*tile.writes[write]) for tile in tiles)
            self.keep_bytes.append(0 if write in self.in_place else self.sharers * size)
        held: dict[str, int] = {}
        for buffer in self.pinned.values():
            held[buffer.memory] = held.get(buffer.memory, 0) + buffer.size_bytes
        by_slot = list(zip(*self.homes, strict=True))
        self.capacity = self.core_set.capacity_bytes
        self.room = [
            size - max(held.get(name, 0) for name in names) for size, names in zip(self.capacity, by_slot, strict=True)
        ]
        self.free = [min(residency.arenas[name].free_bytes for name in names) for names in by_slot]

    def _overwritable(self) -> dict[int, int]:
        """For some writes, a read of an intermediate that nothing needs afterwards."""
        group, residency, found = self.group_step.group, self.residency, dict[int, int]()
        for write, read in self.pattern.overwrites:
            name = group.reads[read]
            readers = [parts for parts in self.group_step.tiles[0].reads if any(root == name for root, _ in parts)]
            covered = sum(volume(tile.writes[write][1]) for tile in self.group_step.tiles)
            if (
                write not in found
                and read not in found.values()
                and residency.is_spent(name)
                and len(readers) == 1
                and covered == residency.tensors[name].size == residency.tensors[group.writes[write]].size
                and residency.tensors[name].size_bytes == residency.tensors[group.writes[write]].size_bytes
            ):
                found[write] = read
        return found

    def _is_in_place(self, write: int, read: int) -> bool:
        """Whether each tile finds the input in one buffer of its own, where the result would go."""
        return not self.fetches[read] and all(
            len(local[read]) == 1
            and local[read][0].buffer.region == tile.writes[write][1]
            and local[read][0].buffer.memory == homes[Slot.OUTPUT]
            for local, tile, homes in zip(self.local, self.group_step.tiles, self.homes, strict=True)
        )

    def _options(self) -> Iterator[tuple[tuple[bool, ...], Blocking]]:
        """Sets of kept operands with their sub-tiles, the most promising first."""
        reads, count = len(self.pattern.reads), len(self.operands)
        outputs = [at for at in range(reads, count) if self._is_worth_keeping_output(at)]
        inputs = [at for at in range(reads) if self._is_worth_keeping_input(at)]
        first = self._within_room([*outputs, *inputs])
        blocking = self._fitted(first, 1)
        if blocking and (ample := self._ample_but_refetched(first, blocking)):
            first = self._within_room([*outputs, *inputs, *ample])
            blocking = self._fitted(first, 1)
        if blocking and self._refetched(first, blocking) == []:
            yield first, blocking
        refetched = self._refetched(first, blocking) if blocking else []
        sets = [first, *map(self._within_room, ([*outputs, *refetched], [*refetched, *inputs], outputs, []))]
        queue: list[tuple[float, tuple[bool, ...], int, Blocking]] = []

        def offer(kept: tuple[bool, ...], shrink: int) -> None:
            if shrink <= _MOST_SHRINK and (found := self._fitted(kept, shrink)):
                heapq.heappush(queue, (found.cycles + self._extra_cycles(kept), kept, shrink, found))

        for kept in dict.fromkeys(sets):
            offer(kept, 1)
        while queue:
            _, kept, shrink, found = heapq.heappop(queue)
            yield kept, found
            offer(kept, 2 * shrink)  # the free ranges were too short for it

    def _is_worth_keeping_output(self, at: int) -> bool:
        (name, region), size = self.group_step.tiles[0].writes[at - len(self.pattern.reads)], self.keep_bytes[at]
        slot = self.operands[at].slot
        if self.core_set.datapath.thread_blocks:
            return self.residency.next_use(name, region) is not None  # a kernel stores its results as it runs
        if self.residency.next_use(name, region) is not None or size <= self.capacity[slot] * _TRIFLE:
            return True
        # A result that waits on chip for the link frees the core, which only helps if more work follows.
        return size <= min(self.free[slot], self.capacity[slot] * self.tuning.staging_share) and bool(
            self.residency.group_step < self.residency.last_group_step
        )

    def _is_worth_keeping_input(self, at: int) -> bool:
        read, size, residency = self.operands[at], self.keep_bytes[at], self.residency
        capacity = self.capacity[read.slot]
        if not size:
            return True
        if self.core_set.datapath.thread_blocks:
            return False  # a kernel loads its inputs as it runs
        if read.is_lookup and footprint(self.pattern, read, self.extents) < region_elements(
            self.pattern, read, self.extents
        ):
            return False
        distances = [each for fetch in self.fetches[at] if (each := residency.next_use(*fetch.piece[1:]))]
        near = _NEAR_GROUP_STEPS * (_NEAR_GROUP_STEPS if self.group_step.allocation.repeats else 1)
        if distances and (size <= self.free[read.slot] / 2 or (min(distances) <= near and size <= capacity / 2)):
            return True
        if size > capacity * self.tuning.prefetch_share:
            return False
        piece = self.fetches[at][0].piece
        path = residency.fabric.paths(piece.buffer.memory, self.memory(self.fetches[at][0].tiles[0], at))[0]
        cycles = int(size / path.bytes_per_cycle)
        shown_bytes = region_elements(self.pattern, read, self.extents) * read.element_bytes
        if (size <= capacity * _TRIFLE and (self.start_cycle or cycles < 64)) or (
            not any(self.local[0][at]) and shown_bytes > 2 * size
        ):
            return True
        since = max(residency.ready_cycle(piece), self.start_cycle - 8 * cycles * len(self.group_step.tiles))
        return path.held[0].idle_cycles(since, self.start_cycle) > cycles / 2

    def _within_room(self, wanted: list[int]) -> tuple[bool, ...]:
        """As many of the wanted operands as fit, in order, with space left to stream the others."""
        kept = [not size for size in self.keep_bytes]
        room = list(self.room)
        complete = len({*wanted, *(at for at, nothing in enumerate(kept) if nothing)}) == len(kept)
        for at in wanted:
            home = self.core_set.home_of_slot[self.operands[at].slot]
            reserve = (
                0
                if complete and sum(self.keep_bytes) <= min(self.room)
                else self.capacity[home] * self.tuning.staging_share
            )
            if not kept[at] and self.keep_bytes[at] <= room[home] - reserve:
                kept[at] = True
                room[home] -= self.keep_bytes[at]
        return tuple(kept)

    def _fitted(self, kept: tuple[bool, ...], shrink: int) -> Blocking | None:
        most, free = list(self.room), list(self.free)
        for operand, size, stays in zip(self.operands, self.keep_bytes, kept, strict=True):
            if stays:
                most[self.core_set.home_of_slot[operand.slot]] -= size
                free[self.core_set.home_of_slot[operand.slot]] -= size
        return self._blocking(
            kept,
            tuple(_rounded_down(size // (self.sharers * shrink), 2) for size in most),
            # Some staging is always worth its evictions, as later group steps use the same space.
            tuple(
                _rounded_down(max(size, int(whole * self.tuning.staging_share / 2)) // self.sharers, 1)
                for size, whole in zip(free, self.capacity, strict=True)
            ),
        )

    def _blocking(self, kept: tuple[bool, ...], most: tuple[int, ...], free: tuple[int, ...]) -> Blocking | None:
        room = self.core_set.room(len(self.group_step.tiles), most, free)._replace(
            least_sub_tiles=self.group_step.allocation.least_sub_tiles
        )
        return best_blocking(
            self.pattern, self.extents, self.core_set.datapath, tuple(not each for each in kept), room, True
        )

    def _refetched(self, kept: tuple[bool, ...], blocking: Blocking) -> list[int]:
        return [at for at, passes in enumerate(blocking.passes) if not kept[at] and passes > 1.25]

    def _ample_but_refetched(self, kept: tuple[bool, ...], blocking: Blocking) -> list[int]:
        """With room to spare, not even a halo is read twice for the sake of an earlier start."""
        return [
            at
            for at, passes in enumerate(blocking.passes)
            if not kept[at] and passes > 1 and self.keep_bytes[at] <= self.capacity[self.operands[at].slot] * _TRIFLE
        ]

    def _extra_cycles(self, kept: tuple[bool, ...]) -> float:
        """The traffic that a blocking does not count: loading kept inputs, and loading spilled outputs again."""
        reads = len(self.pattern.reads)
        size = sum(size for at, size in enumerate(self.keep_bytes) if kept[at] == (at < reads))
        return (
            size
            / self.sharers
            / (self.core_set.offchip_bytes_per_cycle[len(self.group_step.tiles) - 1] / len(self.group_step.tiles))
        )

    def _placed(self, kept: tuple[bool, ...], blocking: Blocking) -> Plan | None:
        residency, reads = self.residency, len(self.pattern.reads)
        requests: dict[str, dict[tuple[int, int] | None, tuple[int, int]]] = {}
        for at in (at for at, stays in enumerate(kept) if stays):
            if at < reads:
                for number, (piece, positions) in enumerate(self.fetches[at]):
                    size = residency.size_bytes(piece.tensor, piece.region)
                    lead = int(2 * size * len(self.group_step.tiles) / self.core_set.offchip_bytes_per_cycle[0])
                    wanted_cycle = max(piece.buffer.ready_cycle, self.start_cycle - lead)
                    for position in positions:
                        requests.setdefault(self.memory(position, at), {})[at, number] = (size, wanted_cycle)
            elif at - reads not in self.in_place:
                for position, tile in enumerate(self.group_step.tiles):
                    size = residency.size_bytes(*tile.writes[at - reads])
                    requests.setdefault(self.memory(position, at), {})[at, position] = (size, self.start_cycle)
        for homes in self.homes:
            for staging in blocking.staging:
                wanted = requests.setdefault(homes[staging.operand.slot], {})
                wanted[None] = (wanted.get(None, (0, 0))[0] + staging.size_bytes, self.start_cycle)

        def cost(number: int) -> float | None:
            return None if number in self.pinned else residency.eviction_cost(residency.buffers[number])

        places = {}
        for memory, wanted in requests.items():
            placements = residency.arenas[memory].plan(list(wanted.values()), cost)
            if placements is None:
                return None
            places[memory] = list(zip(wanted, placements, strict=True))
        return Plan(kept, blocking, places)


def _rounded_down(size: int, bits: int) -> int:
    """A size with only its top bits, so that group steps in similar states share one search."""
    shift = max(0, size.bit_length() - bits)
    return max(0, size) >> shift << shift


def _disjoint(fetches: list[Fetch], offchip: str) -> list[Fetch]:
    """Cut overlapping off-chip pieces apart, so that a halo that two tiles share is loaded once."""
    apart: list[Fetch] = []
    for piece, tiles in fetches:
        left: list[Region] = [piece.region]
        for other in list(apart) if piece.buffer.memory == offchip else ():
            common = intersection(other.piece.region, piece.region) if other.piece.buffer is piece.buffer else None
            if common is not None and volume(common):
                apart.remove(other)
                apart.append(Fetch(piece._replace(region=common), [*other.tiles, *tiles]))
                apart += [
                    Fetch(piece._replace(region=rest), other.tiles) for rest in remainder(other.piece.region, common)
                ]
                left = [rest for part in left for rest in _without(part, common)]
        apart += [Fetch(piece._replace(region=part), tiles) for part in left]
    return apart


def _without(region: Region, other: Region) -> list[Region]:
    common = intersection(region, other)
    return [region] if common is None else remainder(region, common)
