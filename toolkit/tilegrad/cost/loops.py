"""Counting over a loop nest: roles, trips with exact edges, and footprints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilegrad.accelerator.records import Slot
from tilegrad.graph import Shape
from tilegrad.ops.core.nest import IndexMap, Loop, Nest

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.intp]
WINDOW_LABELS = ("FY", "FX")


class LoopRole(IntEnum):
    """A loop's part in a product. The first three are numbered as the slot that they reuse."""

    COLUMN = 0
    ROW = 1
    REDUCED = 2
    GROUP = 3


@dataclass(frozen=True, eq=False)
class Product:
    """A product's nest as the model reads it. It hashes by identity, which is cheap."""

    loops: tuple[Loop, ...]
    maps: tuple[IndexMap, ...]  # by slot
    indexing: tuple[tuple[bool, ...], ...]  # for each slot, whether each loop indexes it
    roles: tuple[LoopRole, ...]
    by_role: tuple[tuple[int, ...], ...]  # the loops of each role


@lru_cache(maxsize=4096)
def product_of(nest: Nest) -> Product:
    maps = (nest.inputs[0], nest.inputs[1], nest.outputs[0])
    positions = range(len(nest.loops))
    used = [loops_of(index_map) for index_map in maps]
    roles = tuple(
        next(
            (LoopRole(slot) for slot in (Slot.OUTPUT, Slot.SECOND, Slot.FIRST) if loop not in used[slot]),
            LoopRole.GROUP,
        )
        for loop in positions
    )
    return Product(
        nest.loops,
        maps,
        tuple(tuple(loop in loops for loop in positions) for loops in used),
        roles,
        tuple(tuple(loop for loop in positions if roles[loop] is role) for role in LoopRole),
    )


def loops_of(index_map: IndexMap) -> set[int]:
    return {loop for index in index_map for loop, coefficient in index.terms if coefficient}


def is_convolution(loops: tuple[Loop, ...]) -> bool:
    return any(loop.label in WINDOW_LABELS for loop in loops)


def fastest_then_leanest(cycles: Floats, energy_j: Floats) -> Floats:
    """The energies, made infinite for all but the candidates with the fewest cycles."""
    return np.where(cycles <= cycles.min() * (1 + 1e-9), energy_j, np.inf)


def ceil_div(amount: int, part: int) -> int:
    return -(-amount // part)


def working_steps(loop: Loop, extent: int) -> int:
    """The iterations that do work in `extent`, rounded up so that it holds wherever the part starts."""
    return extent if loop.steps is None or not loop.size else ceil_div(extent * loop.steps, loop.size)


def tile_count(extent: int, block: int, tile: int) -> int:
    """Tiles along a loop. None crosses the end of a block, and the last block may be short."""
    blocks, rest = divmod(extent, block)
    return blocks * ceil_div(block, tile) + ceil_div(rest, tile)


def trips(loop: Loop, extent: int, block: int, factor: int) -> int:
    """Cycles along a loop that is unrolled `factor` times."""
    if loop.steps is None:
        return tile_count(extent, block, factor)
    blocks = extent // block
    in_blocks = working_steps(loop, blocks * block)
    each, longer = divmod(in_blocks, blocks)
    rest = working_steps(loop, extent) - in_blocks
    return (blocks - longer) * ceil_div(each, factor) + longer * ceil_div(each + 1, factor) + ceil_div(rest, factor)


def footprint(index_map: IndexMap, shape: Shape, tile: Sequence[Any] | Floats) -> Any:
    """Elements that a tile touches. Each loop's extent is a number, or an array with one for each candidate.

    The count is linear in each extent, padding aside, so the mean tile gives the mean footprint, edges included.
    """
    elements: Any = 1.0
    for index, size in zip(index_map, shape, strict=True):
        if not index.terms:
            elements = elements * min(index.extent, size)
        elif (loop := index.loop) is not None:
            elements = elements * tile[loop]
        else:
            touched = math.prod((tile[loop] for loop, _ in index.terms), start=float(index.extent))
            if not index.lookup:
                # Overlapping windows touch their span; a stride that leaves gaps touches less.
                reach = sum((tile[loop] - 1) * (abs(step) / index.divisor) for loop, step in index.terms)
                touched = np.minimum(np.minimum(touched, reach + index.extent), size)
            elements = elements * touched
    return elements
