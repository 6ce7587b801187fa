"""NumPy routines that several kernels share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegrad.graph import Array, DType

BLOCK_ELEMENTS = 1 << 15  # a few float32 temporaries of this size stay in a core's cache


def blocked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run an element-wise function of many passes block by block, so that only one pass goes to main memory.

    The function gets arrays of rank 1 or more, which lets it write into its own temporaries.
    """

    @functools.wraps(function)
    def run(*arrays: Array, **attrs: Any) -> Any:
        shape, size = arrays[0].shape, arrays[0].size
        if any(array.shape != shape and array.ndim for array in arrays):
            return run(*np.broadcast_arrays(*arrays), **attrs)
        flat = [array.reshape(-1) for array in arrays]
        results: Sequence[Array] = ()
        for start in range(0, max(size, 1), BLOCK_ELEMENTS):
            block = slice(start, start + BLOCK_ELEMENTS)
            parts = function(*(array[block] if array.size == size else array for array in flat), **attrs)
            parts = parts if isinstance(parts, tuple) else (parts,)
            if size <= BLOCK_ELEMENTS:
                results = parts
            else:
                results = results or [np.empty(size, part.dtype) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result[block] = part
        return tuple(result.reshape(shape) for result in results)

    return run


def sum_of_products(axes: Sequence[int], *factors: Array) -> Array:
    """The sum over `axes` of the product of one or two arrays of equal rank, with no temporary. The axes stay."""
    first, last = factors[0], factors[-1]
    kept = [axis for axis in range(first.ndim) if axis not in axes]
    shape = [1 if axis in axes else max(first.shape[axis], last.shape[axis]) for axis in range(first.ndim)]
    if not (first.size and last.size) or first.dtype.kind != "f":
        return np.asarray(np.add.reduce(functools.reduce(np.multiply, factors), tuple(axes), keepdims=True))
    # einsum is the fastest, but adds in sequence, which loses digits over a whole tensor.
    if math.prod(shape) == 1 and first.shape == last.shape:
        return np.reshape(first.sum() if len(factors) == 1 else np.vdot(first, last), shape)
    operands: list[Any] = [item for factor in factors for item in (factor, list(range(first.ndim)))]
    return np.reshape(np.einsum(*operands, kept), shape)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule in one temporary. The coefficients, two or more, run from the constant up."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= x
    result += coefficients[0]
    return result


def sigmoid(x: Array) -> Array:
    result = np.exp(-x)
    result += 1
    return np.asarray(1 / result)


def softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value of a type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
