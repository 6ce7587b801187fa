"""Carries a region through a reshape."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache

import numpy as np

from tilegrad.graph import Array, Shape
from tilegrad.ops.core.regions import Region, hull, indices, span_of, volume, whole

MAX_EXACT_REGIONS = 64  # past this, the regions give way to the one that holds them all
_MAX_LISTED_ELEMENTS = 1 << 18


@lru_cache(maxsize=4096)
def segments(source: Shape, target: Shape) -> list[tuple[range, range]]:
    """The shortest runs of source axes and target axes that hold the same elements."""
    found = []
    i = j = 0
    while i < len(source) or j < len(target):
        first_i, first_j = i, j
        if i < len(source) and source[i] == 1:
            i += 1
        elif j < len(target) and target[j] == 1:
            j += 1
        else:
            i, j = i + 1, j + 1
            while (left := math.prod(source[first_i:i])) != (right := math.prod(target[first_j:j])):
                i, j = (i + 1, j) if left < right else (i, j + 1)
        found.append((range(first_i, i), range(first_j, j)))
    return found


@lru_cache(maxsize=16384)
def reshaped_regions(source: Shape, target: Shape, region: Region) -> list[Region]:
    """The regions of a tensor of shape `source` that hold `region` of the same tensor reshaped to `target`."""
    choices = [
        _through_segment(source[old.start : old.stop], target[new.start : new.stop], region[new.start : new.stop])
        for old, new in segments(source, target)
    ]
    if math.prod(map(len, choices)) > MAX_EXACT_REGIONS:
        choices = [[hull(parts)] for parts in choices]
    return [tuple(itertools.chain(*parts)) for parts in itertools.product(*choices)]


def _through_segment(source: Shape, target: Shape, region: Region) -> list[Region]:
    count = volume(region)
    if source == target:
        return [region]
    if count == math.prod(target):
        return [whole(source)]
    strides = [math.prod(target[axis + 1 :]) for axis in range(len(target))]
    first = sum(span[0] * stride for span, stride in zip(region, strides, strict=True))
    last = sum(span[-1] * stride for span, stride in zip(region, strides, strict=True))
    if last - first + 1 == count or count > _MAX_LISTED_ELEMENTS:
        return _interval_regions(source, first, last + 1)
    flat = np.zeros(1, np.int64)
    for span, stride in zip(region, strides, strict=True):
        flat = (flat[:, None] + indices(span) * stride).reshape(-1)
    return _listed_regions(source, flat)


def _interval_regions(shape: Shape, start: int, stop: int) -> list[Region]:
    """A run of row-major positions: the end of one row, whole rows, and the start of another."""
    if len(shape) == 1:
        return [(range(start, stop),)]
    row = math.prod(shape[1:])
    full = range(-(-start // row), stop // row)
    regions: list[Region] = [(full, *whole(shape[1:]))] if full else []
    for index in dict.fromkeys((start // row, (stop - 1) // row)):
        if index not in full:
            parts = _interval_regions(shape[1:], max(start - index * row, 0), min(stop - index * row, row))
            regions += [(range(index, index + 1), *part) for part in parts]
    return regions


def _listed_regions(shape: Shape, flat: Array) -> list[Region]:
    """Sorted row-major positions as regions: rows that hold the same positions share one."""
    product = tuple(span_of(np.unique(axis)) for axis in np.unravel_index(flat, shape))
    if volume(product) == len(flat):
        return [product]
    rows, within = np.divmod(flat, math.prod(shape[1:]))
    distinct, starts = np.unique(rows, return_index=True)
    by_content: dict[bytes, list[int]] = {}
    for row, content in zip(distinct, np.split(within, starts[1:]), strict=True):
        by_content.setdefault(content.tobytes(), []).append(row)
    if len(by_content) > MAX_EXACT_REGIONS:
        return [product]
    return [
        (span_of(np.array(same)), *part)
        for key, same in by_content.items()
        for part in _listed_regions(shape[1:], np.frombuffer(key, np.int64))
    ]
