"""The bytes of every memory, side by side in one array, so that one number addresses any element on the machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilegrad.checks.replay.timetable import Residence
from tilegrad.graph import Array, DType
from tilegrad.ops.core.regions import Region, Span, indices, span_of, volume
from tilegrad.scheduler import Piece

POISON = 0xFF  # NaN in every float type, and -1 in the signed integers
NOWHERE = 0  # the address of elements that a task was not given; it always holds poison
_CELL_BYTES = 16


class Cells(NamedTuple):
    """The elements of a piece, where they lie in an arena."""

    buffer: Array  # a view of the arena, in the shape of the buffer's region
    where: tuple[slice, ...] | tuple[Array, ...]

    def read(self) -> Array:
        return np.array(self.buffer[self.where])

    def write(self, values: Array) -> None:
        self.buffer[self.where] = values

    def spoil(self) -> None:
        self.write(poisoned((), self.buffer.dtype))

    def hold(self, values: Array) -> bool:
        return bool(same_bits(np.asarray(self.buffer[self.where]), values).all())


class Arenas:
    def __init__(self, placements: Mapping[int, Residence], immediates: Mapping[str, Array]) -> None:
        self.placements = placements
        self.immediates = {name: _CELL_BYTES * (number + 1) for number, name in enumerate(immediates)}
        heights: dict[str, int] = {}
        for each in placements.values():
            heights[each.memory] = max(heights.get(each.memory, 0), each.offset_bytes + each.size_bytes)
        self._bases, top = {}, _CELL_BYTES * (len(immediates) + 1)
        for memory, height in heights.items():
            self._bases[memory], top = top, top + height + -height % _CELL_BYTES
        self.bytes = np.full(top + _CELL_BYTES, POISON, np.uint8)
        self._typed: dict[DType, Array] = {}
        for name, value in immediates.items():
            self._elements(value.dtype)[np.full(value.shape, self.immediates[name])] = value

    def span(self, buffer: int) -> slice:
        placement = self.placements[buffer]
        start = self._bases[placement.memory] + placement.offset_bytes
        return slice(start, start + placement.size_bytes)

    def cells(self, piece: Piece, dtype: DType) -> Cells:
        """A buffer that is too small, or has no place, gives poison and keeps nothing."""
        shape, inside = _layout(piece)
        if (start := self._start(piece, dtype)) is None:
            return Cells(poisoned(shape, dtype), selection(inside))
        return Cells(np.ndarray(shape, dtype, self.bytes, start), selection(inside))

    def addresses(self, piece: Piece, dtype: DType) -> Array:
        """Where each element of a piece is. Those of a buffer that is too small, or has no place, are nowhere."""
        shape, inside = _layout(piece)
        if (start := self._start(piece, dtype)) is None:
            return np.full(tuple(map(len, inside)), NOWHERE)
        found, stride = np.asarray(start, np.int64), dtype.itemsize
        for size, span in zip(reversed(shape), reversed(inside), strict=True):
            found = np.add.outer(indices(span) * stride, found)
            stride *= size
        return found

    def read(self, addresses: Array, dtype: DType) -> Array:
        return np.asarray(self._elements(dtype)[addresses])

    def _start(self, piece: Piece, dtype: DType) -> int | None:
        assert piece.buffer.region is not None
        place = self.placements.get(piece.buffer.number)
        if place is None or place.size_bytes < volume(piece.buffer.region) * dtype.itemsize:
            return None
        return self._bases[place.memory] + place.offset_bytes

    def _elements(self, dtype: DType) -> Array:
        """The element of this type that starts at each byte."""
        if dtype not in self._typed:
            self._typed[dtype] = np.ndarray((len(self.bytes) - _CELL_BYTES + 1,), dtype, self.bytes, strides=(1,))
        return self._typed[dtype]


def _layout(piece: Piece) -> tuple[tuple[int, ...], Region]:
    """The shape of a piece's buffer, and the piece's positions in it."""
    held = piece.buffer.region
    assert held is not None
    return tuple(map(len, held)), positions_in(held, piece.region)


def positions_in(held: Region, inside: Region) -> Region:
    """Where the elements of `inside` are in an array of those of `held`."""
    return tuple(map(_positions, held, inside))


def _positions(held: Span, inside: Span) -> Span:
    if isinstance(held, range) and isinstance(inside, range) and held.step == 1:
        return range(inside.start - held.start, inside.stop - held.start, inside.step)
    return span_of(np.searchsorted(indices(held), indices(inside)))


def poisoned(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.full((*shape, dtype.itemsize), POISON, np.uint8).view(dtype).reshape(shape)


def same_bits(first: Array, second: Array) -> Array:
    unsigned = f"u{first.dtype.itemsize}"
    return np.asarray(first.view(unsigned) == second.view(unsigned))


def selection(region: Region) -> tuple[slice, ...] | tuple[Array, ...]:
    """What to index a whole tensor with."""
    ranges = [span for span in region if isinstance(span, range)]
    if len(ranges) == len(region):
        return tuple(slice(span.start, span.stop, span.step) for span in ranges)
    return np.ix_(*map(indices, region))
