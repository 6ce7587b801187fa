"""Ways to split a group across cores, ranked by estimated time."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from tilegrad.ops import Family
from tilegrad.tiler.blocking import Blocking, best_blocking, member_cycles
from tilegrad.tiler.core_sets import CoreSet
from tilegrad.tiler.footprints import footprint
from tilegrad.tiler.group_shapes import GroupShape, Operand, with_partial_writes

_TASK_CYCLES = 8  # keeps a tiny node from spreading over cores for no gain
_RANKED = 8


class Resident(NamedTuple):
    """Where an input is expected to be on chip."""

    homes: tuple[str, ...]  # of the first core of its producer's core set
    cores: int
    parts: tuple[tuple[int, int], ...] | None  # (axis of the input, parts), outermost first; None if unknown


class Split(NamedTuple):
    cycles: float
    core_set: CoreSet
    parts: tuple[int, ...]  # for each axis

    @property
    def cores(self) -> int:
        return math.prod(self.parts)


class Bands(NamedTuple):
    """A group in a depth-first stack is split a band at a time."""

    axis: int
    bands: int


@lru_cache(maxsize=16384)
def ranked_splits(
    pattern: GroupShape,
    core_sets: tuple[CoreSet, ...],
    sources: tuple[Resident | None, ...],
    compute_weight: float,
    bands: Bands | None = None,
    one_core: bool = False,
) -> list[Split]:
    """The best few splits, best first; none if no core set can run the pattern. A source of None is off chip."""
    rough = [
        Split(estimate(pattern, core_set, parts, sources, compute_weight, bands, refined=False), core_set, parts)
        for core_set in core_sets
        if core_set.takes(pattern)
        for parts in _candidates(pattern, 1 if one_core else len(core_set.cores), bands)
        if fits(pattern, core_set, parts)
    ]
    ranked: list[Split] = []
    for split in sorted(rough, key=lambda split: split.cycles)[:_RANKED]:
        # Refining only adds time, so it cannot help one whose rough estimate is above the best so far.
        if not ranked or split.cycles < min(each.cycles for each in ranked):
            split = split._replace(
                cycles=estimate(pattern, split.core_set, split.parts, sources, compute_weight, bands)
            )
        ranked.append(split)
    return sorted(ranked, key=lambda split: split.cycles)


def _band_extents(pattern: GroupShape, bands: Bands | None) -> list[int]:
    return [
        -(-size // bands.bands) if bands and axis == bands.axis else size for axis, size in enumerate(pattern.extents)
    ]


def fits(pattern: GroupShape, core_set: CoreSet, parts: tuple[int, ...]) -> bool:
    summed = any(axis.reduction and count > 1 for axis, count in zip(pattern.axes, parts, strict=True))
    cores = min(math.prod(parts), len(core_set.cores))
    return core_set.shortfall(with_partial_writes(pattern) if summed else pattern, cores) is None


def splits_reductions(pattern: GroupShape) -> bool:
    """Partial results can leave a task only if nothing in the group waits for their sum."""
    return pattern.reducer == len(pattern.members) - 1


def stored_parts(pattern: GroupShape, operand: Operand, parts: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """A split in terms of an operand's axes. An axis of -1 stands for parts that all touch the same elements."""
    found = []
    for axis, count in enumerate(parts):
        if count > 1:
            loop = pattern.loop_axes[operand.member].index(axis) if axis in operand.axes else None
            along = (at for at, index in enumerate(operand.index_map) if any(term[0] == loop for term in index.terms))
            found.append((next(along, -1), count))
    return tuple(found)


def estimate(
    pattern: GroupShape,
    core_set: CoreSet,
    parts: tuple[int, ...],
    sources: tuple[Resident | None, ...],
    compute_weight: float,
    bands: Bands | None,
    refined: bool = True,
) -> float:
    """Link time plus weighted compute time. Unless `refined`, every operand is taken to move once."""
    cores = math.prod(parts)
    extents = tuple(-(-size // count) for size, count in zip(_band_extents(pattern, bands), parts, strict=True))
    sharers = core_set.sharers[cores - 1]
    capacity = tuple(size // sharers for size in core_set.capacity_bytes)
    read_bytes, write_bytes = _operand_bytes(pattern, extents)
    spills = [size > capacity[write.slot] / 2 for write, size in zip(pattern.writes, write_bytes, strict=True)]
    compute = max(
        member_cycles(pattern, extents, core_set.datapath), sum(read_bytes) * sharers / core_set.home_bytes_per_cycle
    )
    passes = [1.0] * len(read_bytes)
    fused_locals = sum(float(footprint(pattern, each, extents)) * each.element_bytes for each in pattern.locals)
    if refined and sum(read_bytes) + sum(write_bytes) + fused_locals > min(capacity) / 2:
        held, blocking = _sub_tiles(pattern, core_set, cores, extents, read_bytes, spills)
        if blocking is None:
            return math.inf
        compute = max(compute, blocking.busy_cycles)
        passes = [
            1.0 if stays or read.is_lookup else max(1.0, count)
            for read, stays, count in zip(pattern.reads, held, blocking.passes, strict=True)
        ]
    offchip = 2 * cores * sum(size for size, spilled in zip(write_bytes, spills, strict=True) if spilled)
    onchip = 0.0
    for read, size, source, count in zip(pattern.reads, read_bytes, sources, passes, strict=True):
        distinct = math.prod(parts[axis] for axis in read.axes)
        loads = distinct if core_set.multicasts else max(distinct, cores // sharers)
        if bands and bands.axis not in read.axes and size <= capacity[read.slot] / 3:
            count /= bands.bands  # it stays from one band to the next
        if source is None:
            offchip += size * loads * count
        else:
            onchip += size * loads * count * _share_to_move(pattern, read, core_set, parts, source, loads < cores)
    partials = math.prod(count for axis, count in zip(pattern.axes, parts, strict=True) if axis.reduction)
    if partials > 1:
        onchip += (
            sum(write_bytes) * cores * (1 if sharers < cores else 0.25) + _TASK_CYCLES * core_set.onchip_bytes_per_cycle
        )
    link = offchip / core_set.offchip_bytes_per_cycle[cores - 1] + onchip / core_set.onchip_bytes_per_cycle
    return link + compute_weight * compute + _TASK_CYCLES * cores


def _sub_tiles(
    pattern: GroupShape,
    core_set: CoreSet,
    cores: int,
    extents: tuple[int, ...],
    read_bytes: list[float],
    spills: list[bool],
) -> tuple[list[bool], Blocking | None]:
    """The reads that would be held whole, smallest first in half of the memory, and the sub-tiles in the other half."""
    capacity = tuple(size // core_set.sharers[cores - 1] for size in core_set.capacity_bytes)
    half = tuple(size // 2 for size in capacity)
    held, left = [False] * len(read_bytes), [float(size) for size in half]
    for at in sorted(range(len(held)), key=read_bytes.__getitem__):
        home = core_set.home_of_slot[pattern.reads[at].slot]
        left[home] -= read_bytes[at]
        held[at] = left[home] >= 0
    # Only the loop-nest model sees what a group loses inside the core when its products must share small sub-tiles.
    checked = bool(pattern.locals) and any(member.family is Family.PRODUCT for member in pattern.members)
    streamed = (*(not each for each in held), *spills)
    if blocking := best_blocking(
        pattern, extents, core_set.datapath, streamed, core_set.room(cores, half, half), checked
    ):
        return held, blocking
    room = core_set.room(cores, capacity, capacity)
    return [False] * len(held), best_blocking(
        pattern, extents, core_set.datapath, (True,) * len(streamed), room, checked
    )


@lru_cache(maxsize=65536)
def _operand_bytes(pattern: GroupShape, extents: tuple[int, ...]) -> tuple[list[float], list[float]]:
    def sizes(operands: tuple[Operand, ...]) -> list[float]:
        return [float(footprint(pattern, each, extents)) * each.element_bytes for each in operands]

    return sizes(pattern.reads), sizes(pattern.writes)


def _share_to_move(
    pattern: GroupShape, read: Operand, core_set: CoreSet, parts: tuple[int, ...], source: Resident, multicast: bool
) -> float:
    cores = math.prod(parts)
    if source.homes[2] != core_set.home_names[read.slot]:
        return 1.0
    if core_set.sharers[-1] == len(core_set.cores) or max(cores, source.cores) <= core_set.sharers[-1]:
        return 0.0
    if source.cores == cores and source.parts == stored_parts(pattern, read, parts):
        halos = [index for index in read.index_map if len(index.terms) > 1]
        return 0.1 if halos and cores > 1 else 0.0
    return 1.0 if multicast and cores > 1 else 1 - 1 / max(source.cores, cores)


@lru_cache(maxsize=4096)
def _candidates(pattern: GroupShape, available: int, bands: Bands | None) -> list[tuple[int, ...]]:
    """Splits of one axis or two, over all the cores or a power of two of them."""
    axes, sizes = pattern.axes, _band_extents(pattern, bands)
    by_size = sorted(range(len(axes)), key=lambda axis: -sizes[axis])
    parallel = sorted([axis for axis in by_size if not axes[axis].reduction][:4])
    reduced = [axis for axis in by_size if axes[axis].reduction] if splits_reductions(pattern) and not bands else []
    reduced = sorted({*reduced[:1], *sorted(reduced)[:1]})
    is_product = pattern.members[pattern.main].family is Family.PRODUCT

    def split(counts: dict[int, int]) -> tuple[int, ...]:
        return tuple(counts.get(axis, 1) for axis in range(len(axes)))

    found = {split({}): None}
    for cores in dict.fromkeys([available, *(1 << power for power in reversed(range(1, available.bit_length())))]):
        for axis in (*parallel, *reduced):
            found[split({axis: min(cores, sizes[axis])})] = None
        for first, second in itertools.combinations(parallel, 2):
            for count in _factors(cores, sizes[first], is_product):
                if 1 < cores // count <= sizes[second]:
                    found[split({first: count, second: cores // count})] = None
    return list(found)


def _factors(cores: int, size: int, balanced: bool) -> list[int]:
    """Parts for the outer of two axes: all of a short axis, or about the square root, which moves the least."""
    divisors = [count for count in range(2, min(cores, size + 1)) if cores % count == 0]
    nearest_root = sorted(divisors, key=lambda count: abs(count * count - cores))[:1]
    return list(dict.fromkeys([*(divisors[-1:] if size < cores else []), *(nearest_root if balanced else [])]))
