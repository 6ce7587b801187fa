"""How a kernel finds its part of an operand in the window that it is given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad.graph import Array
from tilegrad.ops.core.nest import Box
from tilegrad.ops.core.operator import KernelCall


def overlap(wanted: Sequence[range], held: Sequence[range]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where two boxes meet, as slices of the first and of the second."""
    first, second = [], []
    for a, b in zip(wanted, held, strict=True):
        low = max(a.start, b.start)
        high = max(low, min(a.stop, b.stop))
        first.append(slice(low - a.start, high - a.start))
        second.append(slice(low - b.start, high - b.start))
    return tuple(first), tuple(second)


def around(a: Box, b: Box) -> Box:
    """The smallest box that holds both."""
    return tuple(range(min(i.start, j.start), max(i.stop, j.stop)) for i, j in zip(a, b, strict=True))


def held_box(tile: KernelCall, slot: int, array: Array) -> Box:
    return tuple(range(start, start + size) for start, size in zip(tile.origins[slot], array.shape, strict=True))


def read(tile: KernelCall, slot: int, array: Array, wanted: Sequence[range], fill: Any = 0) -> Array:
    """A box of input `slot` in the tensor's own coordinates, with `fill` where it leaves the tensor."""
    inside, source = overlap(wanted, held_box(tile, slot, array))
    part, shape = np.asarray(array[source]), tuple(map(len, wanted))
    if part.shape == shape:
        return part
    padded = np.full_like(array, fill, shape=shape)
    padded[inside] = part
    return padded
