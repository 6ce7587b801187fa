"""Spatial unrolling of a product, and its cycles before stalls."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tilegrad.accelerator.records import Slot
from tilegrad.cost.dataflow.layouts import layouts_of
from tilegrad.cost.dataflow.systolic import Pipelines, pipelines
from tilegrad.cost.loops import WINDOW_LABELS, LoopRole, Product, ceil_div, fastest_then_leanest, trips, working_steps
from tilegrad.cost.machine import Machine

_RoleSizes: TypeAlias = tuple[tuple[int, ...], ...]  # for each role, the sizes of its loops that are above one
_LABEL_ROLES = {
    "G": LoopRole.GROUP,
    "K": LoopRole.COLUMN,
    "C": LoopRole.REDUCED,
    "FY": LoopRole.REDUCED,
    "FX": LoopRole.REDUCED,
}


@dataclass(frozen=True, slots=True)
class Unrolling:
    factors: tuple[int, ...]  # by loop
    by_axis: tuple[tuple[float, ...], ...]  # [axis][loop]; a fraction where a loop wraps from one axis to the next
    fill_cycles: float
    refilled: Slot | None  # the stationary slot, if each new placement of it costs a fill


@lru_cache(maxsize=1 << 16)
def fold(sizes: tuple[int, ...], room: int) -> tuple[int, tuple[int, ...]]:
    """The fewest trips of some loops that share `room` lanes, and their factors. Ties favour the last loop."""
    if math.prod(sizes) <= room:
        return 1, sizes
    *outer, last = sizes
    factor = min(last, room)
    if math.prod(outer) == 1:
        return ceil_div(last, factor), (*outer, factor)
    fewest = ceil_div(math.prod(sizes), room)
    best: tuple[int, tuple[int, ...]] | None = None
    while True:
        own_trips = ceil_div(last, factor)
        factor = ceil_div(last, own_trips)  # the narrowest with these trips leaves most room
        outer_trips, outer_factors = fold(tuple(outer), room // factor)
        if best is None or outer_trips * own_trips < best[0]:
            best = outer_trips * own_trips, (*outer_factors, factor)
        # Only a factor that leaves the other loops more room can do better.
        factor = min(factor - 1, room // (room // factor + 1))
        if not factor or best[0] == fewest:
            return best


@lru_cache(maxsize=1 << 16)
def unroll(product: Product, machine: Machine, extents: tuple[int, ...]) -> Unrolling:
    sizes = [working_steps(loop, extent) for loop, extent in zip(product.loops, extents, strict=True)]
    if machine.datapath.dataflow is None:
        return _free(product, machine, sizes)
    entries, pipeline = _dataflow_of(machine)
    left = list(sizes)
    factors = [1] * len(sizes)
    by_axis = [[1.0] * len(sizes) for _ in machine.datapath.array]
    for axis, label, room in entries:
        loops = [position for position, loop in enumerate(product.loops) if loop.label == label]
        placed = dict(zip(loops, fold(tuple(left[loop] for loop in loops), room)[1], strict=True))
        if label == "C" and machine.datapath.fold_window:
            placed = _with_window(product, left, room, placed)
        for loop, factor in placed.items():
            left[loop] = ceil_div(left[loop], factor)
            whole = min(factors[loop] * factor, sizes[loop])
            by_axis[axis][loop] *= whole / factors[loop]
            factors[loop] = whole
    return _unrolling(factors, by_axis, pipeline, 0)


def _with_window(product: Product, sizes: list[int], room: int, channels: dict[int, int]) -> dict[int, int]:
    """Factors by loop, with the window sharing the channels' `room` as in im2col, if that saves trips."""
    window = [loop for loop in product.by_role[LoopRole.REDUCED] if product.loops[loop].label in WINDOW_LABELS]
    if not window:
        return channels
    loops = [*window, *channels]
    foldable = tuple(ceil_div(sizes[loop], _tap_period(product, loop)) for loop in loops)
    folded = dict(zip(loops, fold(foldable, room)[1], strict=True))
    return min(channels, folded, key=lambda placed: math.prod(ceil_div(sizes[n], placed.get(n, 1)) for n in loops))


def _tap_period(product: Product, loop: int) -> int:
    """In a strided transposed convolution, only one tap in this many adds to any one output."""
    for index in product.maps[Slot.FIRST]:
        if step := dict(index.terms).get(loop):
            return index.divisor // math.gcd(index.divisor, step)
    return 1


def _unrolling(factors: list[int], by_axis: list[list[float]], pipeline: Pipelines, layout: int) -> Unrolling:
    refilled = Slot(pipeline.stationary[layout]) if pipeline.every_fold[layout] else None
    return Unrolling(tuple(factors), tuple(map(tuple, by_axis)), float(pipeline.fill_cycles[layout]), refilled)


@lru_cache(maxsize=1024)
def _dataflow_of(machine: Machine) -> tuple[list[tuple[int, str, int]], Pipelines]:
    """A fixed dataflow as (axis, label, factor), with the factors cut down to the axes."""
    array = machine.datapath.array
    layout = np.ones((1, len(array), len(LoopRole)))
    entries = []
    for axis, (room, wishes) in enumerate(zip(array, machine.datapath.dataflow or (), strict=False)):
        for label, wish in wishes:
            factor = min(wish, room)
            room //= factor
            entries.append((axis, label, factor))
            layout[0, axis, _LABEL_ROLES.get(label, LoopRole.ROW)] *= factor
    return entries, pipelines(machine, layout)


@lru_cache(maxsize=1 << 14)
def _trips_by_room(sizes: tuple[int, ...], rooms: tuple[int, ...]) -> tuple[float, ...]:
    return tuple(float(fold(sizes, room)[0]) for room in rooms)


def _roles(sizes: _RoleSizes) -> tuple[LoopRole, ...]:
    """A role with nothing to unroll still offers a place for lanes that are better left idle."""
    return tuple(role for role in LoopRole if role is not LoopRole.GROUP or sizes[role])


def _role_sizes(product: Product, sizes: list[int]) -> _RoleSizes:
    return tuple(tuple(sizes[loop] for loop in loops if sizes[loop] > 1) for loops in product.by_role)


def estimated_cycles(product: Product, machine: Machine, extents: tuple[int, ...]) -> float:
    """On a free array, with an estimate of stalls that needs no search of loop orders."""
    return _best_layout(machine, _role_sizes(product, list(map(working_steps, product.loops, extents))))[1]


@lru_cache(maxsize=1 << 14)
def _best_layout(machine: Machine, sizes: _RoleSizes) -> tuple[int, float]:
    """The layout and its cycles: fewest, with an estimate of stalls, then least energy, then the first listed."""
    layouts = layouts_of(machine, _roles(sizes))
    by_room = [each for pair in zip(sizes, layouts.totals, strict=True) for each in _trips_by_room(*pair)]
    role_trips = np.array(by_room)[layouts.total_of]
    reduced = role_trips[LoopRole.REDUCED]
    tiles = role_trips[LoopRole.COLUMN] * role_trips[LoopRole.ROW] * role_trips[LoopRole.GROUP]
    steps = np.ceil(tiles / machine.datapath.count) * reduced
    cycles = steps / machine.rate
    if machine.datapath.systolic_axes:
        pipeline = layouts.pipelines
        folds = np.ceil(steps / pipeline.stationary.choose(role_trips))
        cycles += pipeline.fill_cycles * np.where(pipeline.every_fold, folds, 1)

    # An element is used once for each trip of the role that reuses its slot, and is supplied at least once.
    supplies = layouts.supplies
    volumes = [float(math.prod(each)) for each in sizes]
    elements = np.array([[math.prod(volumes) / volumes[slot]] for slot in supplies.slots.tolist()])
    supplied = np.maximum(role_trips[supplies.slots] * supplies.missed, 1)
    supplied *= elements
    cycles = np.maximum(cycles, np.einsum("psl,vsl->vpl", supplies.port_cycles, supplied).max(axis=1, initial=0))
    energy_j = np.einsum("sl,vsl->vl", supplies.energy_j, supplied)
    return int(fastest_then_leanest(cycles, energy_j).min(axis=0).argmin()), float(cycles.min())


def _free(product: Product, machine: Machine, sizes: list[int]) -> Unrolling:
    by_role = [[loop for loop in loops if sizes[loop] > 1] for loops in product.by_role]
    role_sizes = _role_sizes(product, sizes)
    layouts = layouts_of(machine, _roles(role_sizes))
    best, _ = _best_layout(machine, role_sizes)
    factors = [1] * len(sizes)
    by_axis = [[1.0] * len(sizes) for _ in machine.datapath.array]
    for loops, own_sizes, rooms in zip(by_role, role_sizes, layouts.factors[best].T.tolist(), strict=True):
        for loop, factor in zip(loops, fold(own_sizes, round(math.prod(rooms)))[1], strict=True):
            factors[loop] = factor
            left = float(factor)
            for axis, room in enumerate(rooms):
                by_axis[axis][loop] = share = max(1.0, min(left, room))
                left /= share
                rooms[axis] /= share
    return _unrolling(factors, by_axis, layouts.pipelines, best)


@lru_cache(maxsize=1 << 16)
def array_cycles(product: Product, machine: Machine, extents: tuple[int, ...], block: tuple[int, ...]) -> float:
    """Cycles with idle lanes, idle units, fill and drain."""
    unrolling = unroll(product, machine, extents)
    counts = list(map(trips, product.loops, extents, block, unrolling.factors))
    reduced = math.prod(counts[loop] for loop in product.by_role[LoopRole.REDUCED])
    steps = math.prod(counts)
    unit_steps = ceil_div(steps // reduced, machine.datapath.count) * reduced
    fills = 1
    if unrolling.refilled is not None:
        indexing = product.indexing[unrolling.refilled]
        folds = math.prod(
            count if indexes else ceil_div(extent, part)
            for count, indexes, extent, part in zip(counts, indexing, extents, block, strict=True)
        )
        fills = ceil_div(folds * unit_steps, steps)
    return unit_steps / machine.rate + fills * unrolling.fill_cycles
