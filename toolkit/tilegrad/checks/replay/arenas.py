"""The bytes of every memory, side by side in one array, so that one number addresses any element on the machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilegrad.graph import Array, DType
from tilegrad.ops.core.regions import Region, indices
from tilegrad.scheduler import Piece

POISON = 0xFF  # NaN in every float type, and -1 in the signed integers
NOWHERE = 0  # the address of elements that a task was not given; it always holds poison
_CELL_BYTES = 16


class Residence(NamedTuple):
    memory: str
    offset_bytes: int
    size_bytes: int
    start_cycle: int
    end_cycle: int


class Arenas:
    def __init__(self, placements: Mapping[int, Residence], immediates: Mapping[str, Array]) -> None:
        self.placements = placements
        self.immediates = {name: _CELL_BYTES * (number + 1) for number, name in enumerate(immediates)}
        heights: dict[str, int] = {}
        for each in placements.values():
            heights[each.memory] = max(heights.get(each.memory, 0), each.offset_bytes + each.size_bytes)
        self._bases, top = {}, _CELL_BYTES * (len(immediates) + 1)
        for memory, height in heights.items():
            self._bases[memory], top = top, top + height
        self.bytes = np.full(top + _CELL_BYTES, POISON, np.uint8)
        self._typed: dict[DType, Array] = {}
        for name, value in immediates.items():
            self.write(np.full(value.shape, self.immediates[name]), value)

    def span(self, buffer: int) -> slice:
        placement = self.placements[buffer]
        start = self._bases[placement.memory] + placement.offset_bytes
        return slice(start, start + placement.size_bytes)

    def addresses(self, piece: Piece, dtype: DType) -> Array:
        """Where each element of a piece is. Those outside a buffer that is too small, or has no place, are nowhere."""
        held: Region | None = piece.buffer.region
        assert held is not None
        flat = np.zeros((), np.int64)
        for span, inside in zip(held, piece.region, strict=True):
            flat = flat[..., None] * len(span) + np.searchsorted(indices(span), indices(inside))
        if piece.buffer.number not in self.placements:
            return np.full(flat.shape, NOWHERE)
        place = self.span(piece.buffer.number)
        found = place.start + flat * dtype.itemsize
        return np.where(found + dtype.itemsize <= place.stop, found, NOWHERE)

    def read(self, addresses: Array, dtype: DType) -> Array:
        return np.asarray(self._elements(dtype)[addresses])

    def write(self, addresses: Array, values: Array) -> None:
        self._elements(values.dtype)[addresses] = values
        self.bytes[:_CELL_BYTES] = POISON

    def spoil(self, addresses: Array, dtype: DType) -> None:
        self.write(addresses, poisoned(addresses.shape, dtype))

    def _elements(self, dtype: DType) -> Array:
        """The element of this type that starts at each byte."""
        if dtype not in self._typed:
            self._typed[dtype] = np.ndarray((len(self.bytes) - _CELL_BYTES + 1,), dtype, self.bytes, strides=(1,))
        return self._typed[dtype]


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
