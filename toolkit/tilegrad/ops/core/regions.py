"""Regions of a tensor. A region is a product of one index set per axis, so strides and gathers stay exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tilegrad.graph import Array, Shape


class Scattered:
    """Sorted distinct indices that are not evenly spaced."""

    __slots__ = ("_hash", "array")

    def __init__(self, array: Array) -> None:
        self.array = array.astype(np.int64)
        self._hash = hash(self.array.tobytes())

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, position: int) -> int:
        return int(self.array[position])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scattered) and np.array_equal(self.array, other.array)


Span: TypeAlias = range | Scattered  # ranges ascend
Region: TypeAlias = tuple[Span, ...]


def indices(span: Span) -> Array:
    return np.arange(span.start, span.stop, span.step) if isinstance(span, range) else span.array


def span_of(values: Array) -> Span:
    """The span that holds `values`, which are sorted and distinct."""
    if len(values) < 2:
        return range(int(values[0]), int(values[0]) + 1) if len(values) else range(0)
    step = int(values[1] - values[0])
    if (values[1:] - values[:-1] == step).all():
        return range(int(values[0]), int(values[-1]) + 1, step)
    return Scattered(values)


def shifted(span: Span, scale: int, offset: int) -> Span:
    """The span of `scale * index + offset`."""
    if not len(span):
        return range(0)
    if isinstance(span, Scattered):
        return span_of(np.sort(span.array * scale + offset))
    low, high = sorted((span[0] * scale + offset, span[-1] * scale + offset))
    return range(low, high + 1, abs(span.step * scale) if high > low else 1)


def span_intersection(a: Span, b: Span) -> Span:
    if isinstance(a, range) and isinstance(b, range):
        if a.step == 1:
            a, b = b, a
        if b.step == 1:
            if a.step == 1:
                return range(a.start if a.start > b.start else b.start, a.stop if a.stop < b.stop else b.stop)
            return a[max(0, -((a.start - b.start) // a.step)) : max(0, -((a.start - b.stop) // a.step))]
    return a if a == b else span_of(np.intersect1d(indices(a), indices(b), assume_unique=True))


def _is_dense(span: Span) -> bool:
    return span[-1] - span[0] + 1 == len(span)


def _span_union(a: Span, b: Span) -> Span:
    if a == b:
        return a
    if _is_dense(a) and _is_dense(b) and a[0] <= b[-1] + 1 and b[0] <= a[-1] + 1:
        return range(min(a[0], b[0]), max(a[-1], b[-1]) + 1)
    return span_of(np.union1d(indices(a), indices(b)))


def _span_remainder(span: Span, part: Span) -> list[Span]:
    if len(part) == len(span):
        return []
    if _is_dense(span) and _is_dense(part):
        return [side for side in (range(span[0], part[0]), range(part[-1] + 1, span[-1] + 1)) if side]
    return [span_of(np.setdiff1d(indices(span), indices(part), assume_unique=True))]


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def volume(region: Region) -> int:
    return math.prod(map(len, region))


def intersection(a: Region, b: Region) -> Region | None:
    """The common elements, or None if there are none."""
    common = []
    for first, second in zip(a, b, strict=True):
        span = first if first == second else span_intersection(first, second)
        if not len(span):
            return None
        common.append(span)
    return tuple(common)


def remainder(region: Region, part: Region) -> list[Region]:
    """Disjoint regions that make up `region` less `part`, which lies inside it."""
    return [
        (*part[:axis], span, *region[axis + 1 :])
        for axis in range(len(region))
        for span in _span_remainder(region[axis], part[axis])
    ]


def hull(regions: Sequence[Region]) -> Region:
    """The smallest region that holds all of these."""
    merged = regions[0]
    for region in regions[1:]:
        merged = tuple(map(_span_union, merged, region))
    return merged


def bounds(region: Region) -> tuple[range, ...]:
    """The dense box around a region."""
    return tuple(range(span[0], span[-1] + 1) if len(span) else range(0) for span in region)


def describe(region: Region) -> str:
    """A region in slice notation, for tables and messages."""

    def text(span: Span) -> str:
        if isinstance(span, Scattered):
            return f"{len(span)} of {span[0]}:{span[-1] + 1}"
        return f"{span.start}:{span.stop}" + (f":{span.step}" if span.step > 1 else "")

    return f"[{', '.join(map(text, region))}]"
