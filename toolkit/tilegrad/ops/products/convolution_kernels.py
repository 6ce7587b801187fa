"""NumPy kernels of a convolution and its two gradients.

They work in the layout [group, channel, *positions, batch]. With the batch innermost, patches are copied in long runs
even from small images, one BLAS call serves the whole batch, and weights are used as they are stored. Results are
transposed views of that layout, which element-wise operators keep, so the next convolution finds it ready.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tilegrad.graph import Array
from tilegrad.ops.core.nest import Box
from tilegrad.ops.core.operands import around, overlap
from tilegrad.ops.core.windows import Sliding

_PATCH_ELEMENTS = 1 << 20  # patches are made for a few rows at a time, so that they stay in the cache
_LEAST_COLUMNS = 512  # below this, reading the weights again costs more than the cache saves
_ALL = slice(None)


def _bands(windows: Box, batch: int, patch_size: int) -> Iterator[tuple[Box, slice]]:
    """Bands of rows of windows, each with its columns in a matrix over [*windows, batch]."""
    rows, row_size = windows[0], math.prod(map(len, windows[1:])) * batch
    height = max(1, max(_LEAST_COLUMNS, _PATCH_ELEMENTS // patch_size) // row_size)
    for start in range(0, len(rows), height):
        yield (rows[start : start + height], *windows[1:]), slice(start * row_size, (start + height) * row_size)


def _patches(sliding: Sliding, image: Array, windows: Box, taps: Box) -> Iterator[tuple[Array, slice]]:
    """Matrices [group, channel * tap, window * batch] of an image that holds exactly the windows' reach."""
    groups, channels, batch = *image.shape[:2], image.shape[-1]
    steps = image.strides[2:-1]
    view = np.lib.stride_tricks.as_strided(
        image,
        (groups, channels, *map(len, taps), *map(len, windows), batch),
        (
            *image.strides[:2],
            *(step * dilation for step, dilation in zip(steps, sliding.dilations, strict=True)),
            *(step * stride for step, stride in zip(steps, sliding.strides, strict=True)),
            image.strides[-1],
        ),
        writeable=False,
    )
    depth = channels * math.prod(map(len, taps))
    for band, columns in _bands(windows, batch, groups * depth):
        rows = slice(band[0].start - windows[0].start, band[0].stop - windows[0].start)
        yield np.ascontiguousarray(view[(*[_ALL] * (2 + sliding.rank), rows)]).reshape(groups, depth, -1), columns


def forward(sliding: Sliding, image: Array, weight: Array, windows: Box, taps: Box) -> Array:
    groups, filters, batch = *weight.shape[:2], image.shape[-1]
    matrix = weight.reshape(groups, filters, -1)
    result = np.empty((groups, filters, math.prod(map(len, windows)) * batch), np.result_type(image, weight))
    for patches, columns in _patches(sliding, image, windows, taps):
        np.matmul(matrix, patches, out=result[..., columns])
    return result.reshape(groups, filters, *map(len, windows), batch)


def weight_gradient(sliding: Sliding, image: Array, gradient: Array, windows: Box, taps: Box) -> Array:
    groups, filters = gradient.shape[:2]
    matrix = gradient.reshape(groups, filters, -1)
    parts = (matrix[..., columns] @ patches.mT for patches, columns in _patches(sliding, image, windows, taps))
    total: Array = next(parts)
    for part in parts:
        total += part
    return total.reshape(groups, filters, image.shape[1], *map(len, taps))


def input_gradient(sliding: Sliding, gradient: Array, weight: Array, windows: Box, taps: Box, image: Box) -> Array:
    """Each window's patch is computed once and added where it lies, so a stride inserts no zeros to multiply."""
    (groups, filters, channels), batch = weight.shape[:3], gradient.shape[-1]
    matrix, flat = weight.reshape(groups, filters, -1).mT, gradient.reshape(groups, filters, -1)
    held = around(image, sliding.reach(windows, taps))
    total = np.zeros((groups, channels, *map(len, held), batch), np.result_type(gradient, weight))
    for band, columns in _bands(windows, batch, groups * matrix.shape[1]):
        patches = matrix * flat[..., columns] if filters == 1 else matrix @ flat[..., columns]
        patches = patches.reshape(groups, channels, -1, *map(len, band), batch)
        for tap, (_, cuts) in enumerate(sliding.tap_slices(band, taps, held)):
            total[(_ALL, _ALL, *cuts)] += patches[:, :, tap]
    return np.ascontiguousarray(total[(_ALL, _ALL, *overlap(image, held)[1])])
