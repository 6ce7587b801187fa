"""The two shapes that most primitives have: a function of broadcast inputs, and a reduction of such a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilegrad.errors import TilegradError
from tilegrad.graph import Array, Attrs, DType, Shape, Tensor
from tilegrad.ops.core.nest import Box, Nest, axis_loops, broadcast_map
from tilegrad.ops.core.operator import Backward, Family, Gradients, KernelCall, Operator, Signature


def broadcast_shape(*shapes: Shape) -> Shape:
    """NumPy's rule, without its limit on the number of elements."""
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise TilegradError(f"the shapes {', '.join(str(list(s)) for s in shapes)} do not broadcast.")
                result[axis] = size
    return tuple(result)


def first_dtype(attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[DType]:
    return [inputs[0].dtype]


class _Broadcasting(Operator):
    """An operator whose inputs broadcast over its loops. Its kernel sees them cut to exactly the tile."""

    def compute(self, tile: KernelCall, arrays: Sequence[Array]) -> list[Array]:
        sizes = tuple(map(len, tile.box))
        return super().compute(
            tile,
            [
                array if array.shape == sizes or array.size == 1 else _cut(array, tensor.shape, origin, tile.box)
                for array, tensor, origin in zip(arrays, tile.inputs, tile.origins, strict=True)
            ],
        )


def _cut(array: Array, shape: Shape, origin: Shape, box: Box) -> Array:
    axes = zip(shape, origin, box[len(box) - len(shape) :], strict=True)
    return array[tuple(slice(1) if size == 1 else slice(span.start - at, span.stop - at) for size, at, span in axes)]


@dataclass
class Elementwise(_Broadcasting):
    """`function(*arrays, **attrs)` at each position of the broadcast inputs.

    `derivative` returns gradients of the output's shape; they are summed back to each input's shape here.
    """

    name: str
    function: Callable[..., Any]
    derivative: Callable[[Backward], Gradients] | None = None
    operations: int = 1
    dtypes: Callable[[Attrs, Sequence[Tensor]], Sequence[DType]] = first_dtype  # one for each output
    weight_slots: tuple[int, ...] = ()
    family = Family.ELEMENTWISE
    in_place = True

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        shape = broadcast_shape(*(tensor.shape for tensor in inputs))
        return [(shape, dtype) for dtype in self.dtypes(attrs, inputs)]

    def nest(self, attrs: Attrs, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Nest:
        return _nest(outputs[0].shape, (), inputs, outputs, max(self.operations, len(inputs) - 1))

    def kernel(self, tile: KernelCall, *arrays: Array) -> Any:
        results, shape = self.function(*arrays, **tile.attrs), tile.result_shape()
        return tuple(
            result if np.shape(result) == shape else np.broadcast_to(result, shape)
            for result in (results if isinstance(results, tuple) else (results,))
        )

    def gradient(self, back: Backward) -> Gradients | None:
        if self.derivative is None:
            return None
        return [
            back.builder.unbroadcast(gradient, tensor.shape) if gradient is not None and needed else None
            for gradient, tensor, needed in zip(self.derivative(back), back.inputs, back.needed, strict=True)
        ]


@dataclass
class Reduction(_Broadcasting):
    """`combine` over the attribute `axes` of `function(*arrays, **other attrs)`. Reduced axes stay, with size 1.

    A function with a keyword `axes` does the reduction itself, which can save it a temporary. Either way the results
    for parts of the axes must merge with `combine`, so a mean is a sum with its scale inside the function.
    """

    name: str
    function: Callable[..., Any]
    derivative: Callable[[Backward], Gradients] | None = None
    combine: np.ufunc = np.add
    operations: int = 1
    dtypes: Callable[[Attrs, Sequence[Tensor]], Sequence[DType]] = first_dtype
    family = Family.REDUCTION

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        shape = broadcast_shape(*(tensor.shape for tensor in inputs))
        if any(not 0 <= axis < len(shape) for axis in attrs["axes"]):
            raise TilegradError(f"{list(shape)} lacks some of the axes {list(attrs['axes'])} that are to be reduced.")
        reduced = tuple(1 if axis in attrs["axes"] else size for axis, size in enumerate(shape))
        return [(reduced, dtype) for dtype in self.dtypes(attrs, inputs)]

    def nest(self, attrs: Attrs, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Nest:
        shape = broadcast_shape(*(tensor.shape for tensor in inputs))
        reduced = [axis for axis in attrs["axes"] if shape[axis] != 1]
        return _nest(shape, reduced, inputs, outputs, self.operations)

    @cached_property
    def _reduces_itself(self) -> bool:
        return "axes" in inspect.signature(self.function).parameters

    def kernel(self, tile: KernelCall, *arrays: Array) -> Any:
        if self._reduces_itself:
            return self.function(*arrays, **tile.attrs)
        results = self.function(*arrays, **{key: value for key, value in tile.attrs.items() if key != "axes"})
        shape = tuple(map(len, tile.box))
        return tuple(
            self.combine.reduce(np.broadcast_to(result, shape), axis=tile.attrs["axes"], keepdims=True)
            for result in (results if isinstance(results, tuple) else (results,))
        )

    def gradient(self, back: Backward) -> Gradients | None:
        return None if self.derivative is None else self.derivative(back)


def _nest(
    shape: Shape, reduced: Sequence[int], inputs: Sequence[Tensor], outputs: Sequence[Tensor], operations: int
) -> Nest:
    return Nest(
        axis_loops(shape, reduced),
        tuple(broadcast_map(tensor.shape, shape) for tensor in inputs),
        tuple(broadcast_map(tensor.shape, shape) for tensor in outputs),
        operations,
    )
