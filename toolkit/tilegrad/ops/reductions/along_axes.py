"""Reductions over axes, and the position of an extremum. Each splits along the axes that it reduces."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegrad.errors import TilegradError
from tilegrad.graph import Array, Shape, Tensor, is_float
from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.dtypes import widened
from tilegrad.ops.core.lowering import Call, checked_axis, lowers
from tilegrad.ops.core.map_reduce import Elementwise, Reduction, broadcast_shape
from tilegrad.ops.core.numerics import extremes, sum_of_products
from tilegrad.ops.core.operator import Backward, Gradients, KernelCall, define
from tilegrad.ops.core.rules import identity, reduced_axes
from tilegrad.ops.elementwise.arithmetic import DIVISION, TRANSCENDENTAL, each_needed, no_gradient


def _count(tensor: Tensor, axes: Sequence[int]) -> int:
    return math.prod(tensor.shape[axis] for axis in axes)


def mean_scale(tensor: Tensor, axes: Sequence[int]) -> float:
    """What turns a sum over `axes` into a mean. The mean of nothing is not a number."""
    return 1 / _count(tensor, axes) if _count(tensor, axes) else math.inf


def _positions(tile: KernelCall, axis: int) -> Array:
    """The indices that a tile covers along one loop, shaped to broadcast over the tile."""
    span = tile.box[axis]
    return np.arange(span.start, span.stop).reshape(-1, *[1] * (len(tile.box) - axis - 1))


def _sum(*factors: Array, axes: Shape, scale: float = 1) -> Array:
    rank = max(factor.ndim for factor in factors)
    total = sum_of_products(axes, *(factor[(None,) * (rank - factor.ndim)] for factor in factors))
    return total if scale == 1 else total * scale


def _scaled_gradient(back: Backward, factor: float = 1) -> Tensor:
    factor *= back.attrs.get("scale", 1)
    return back.gradient if factor == 1 else back.builder.add("scale", back.gradient, factor=factor)


def _sum_product_gradient(back: Backward) -> Gradients:
    builder, gradient, (a, b) = back.builder, _scaled_gradient(back), back.inputs

    def times(other: Tensor, own: Tensor) -> Tensor:
        shape = broadcast_shape(a.shape, b.shape)
        return builder.unbroadcast(builder.expand(builder.add("mul", gradient, other), shape), own.shape)

    return each_needed(back, lambda: times(b, a), lambda: times(a, b))


define(Reduction("sum", _sum, lambda back: [back.builder.expand(_scaled_gradient(back), back.inputs[0].shape)]))
define(Reduction("sum_product", _sum, _sum_product_gradient, operations=2))
define(
    Reduction(
        "sum_squares",
        lambda x, axes, scale=1: _sum(x, x, axes=axes, scale=scale),
        lambda back: [back.builder.add("mul", back.inputs[0], _scaled_gradient(back, 2))],
        operations=2,
        dtypes=widened,
    )
)


def _extremum_gradient(back: Backward) -> Gradients:
    """Ties share the gradient evenly, as in PyTorch's `amax`."""
    add, x = back.builder.add, back.inputs[0]
    hits = back.builder.cast(add("equal", x, back.outputs[0]), x.dtype)
    return [add("mul", hits, add("div", back.gradient, add("sum", hits, axes=back.attrs["axes"])))]


def _max(x: Array, axes: Shape) -> Any:
    return np.maximum.reduce(x, axes, keepdims=True, initial=extremes(x.dtype)[0])


def _min(x: Array, axes: Shape) -> Any:
    return np.minimum.reduce(x, axes, keepdims=True, initial=extremes(x.dtype)[1])


define(Reduction("max", _max, _extremum_gradient, np.maximum))
define(Reduction("min", _min, _extremum_gradient, np.minimum))


def _product_gradient(back: Backward) -> Gradients:
    """The product of the other elements, found without dividing by a zero."""
    builder, x, axes = back.builder, back.inputs[0], back.attrs["axes"]
    is_zero = builder.cast(builder.add("equal", x, builder.constant(0, x.dtype)), x.dtype)
    nonzero_product = builder.add("product", builder.add("add", x, is_zero), axes=axes)
    return [builder.add("product_grad", back.gradient, x, nonzero_product, builder.add("sum", is_zero, axes=axes))]


def _product_grad(gradient: Array, x: Array, nonzero_product: Array, zeros: Array) -> Any:
    return gradient * nonzero_product / (x + (x == 0)) * (zeros == (x == 0))


define(Reduction("product", lambda x: x, _product_gradient, np.multiply))
define(Elementwise("product_grad", _product_grad, operations=5 + DIVISION))


def _finite(peak: Array) -> Array:
    """A maximum to subtract before `exp`. An infinite one would turn the infinities that gave it into NaN."""
    return np.where(np.isfinite(peak), peak, 0)


def _sum_exp(x: Array, peak: Array, axes: Shape) -> Array:
    shifted = np.asarray(x - _finite(peak))
    return sum_of_products(axes, np.exp(shifted, out=shifted))


def _sum_exp_gradient(back: Backward) -> Gradients:
    add = back.builder.add
    return [add("mul", add("exp", add("sub", *back.inputs)), back.gradient), None]


# The peak is a shift that cancels in whatever is made of these two, so neither gives it a gradient.
define(Reduction("sum_exp", _sum_exp, _sum_exp_gradient, operations=TRANSCENDENTAL + 2, dtypes=widened))
define(
    Elementwise(
        "log_total",
        lambda peak, total: _finite(peak) + np.log(total),
        lambda back: [None, back.builder.add("div", back.gradient, back.inputs[1])],
        TRANSCENDENTAL + 1,
    )
)


def exponential_sum(builder: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The maximum over `axes`, and the sum of `exp(x - maximum)`."""
    peak = builder.add("max", x, axes=tuple(axes))
    return peak, builder.add("sum_exp", x, peak, axes=tuple(axes))


def _mean(builder: Builder, x: Tensor, axes: Shape) -> Tensor:
    if is_float(x.dtype):
        return builder.add("sum", x, axes=axes, scale=mean_scale(x, axes))
    total = builder.add("sum", builder.cast(x, np.int64), axes=axes)
    return builder.add("div", total, builder.constant(_count(x, axes), np.int64))


def _real(builder: Builder, x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else builder.cast(x, np.float64)


_REDUCERS: dict[str, Callable[[Builder, Tensor, Shape], Tensor]] = {
    "ReduceSum": lambda b, x, axes: b.add("sum", x, axes=axes),
    "ReduceMean": _mean,
    "ReduceMax": lambda b, x, axes: b.add("max", x, axes=axes),
    "ReduceMin": lambda b, x, axes: b.add("min", x, axes=axes),
    "ReduceProd": lambda b, x, axes: b.add("product", x, axes=axes),
    "ReduceSumSquare": lambda b, x, axes: b.add("sum_squares", x, axes=axes),
    "ReduceL1": lambda b, x, axes: b.add("sum", b.add("abs", x), axes=axes),
    "ReduceL2": lambda b, x, axes: b.add("norm_root", b.add("sum_squares", _real(b, x), axes=axes)),
    "ReduceLogSum": lambda b, x, axes: b.add("log", b.add("sum", _real(b, x), axes=axes)),
    "ReduceLogSumExp": lambda b, x, axes: b.add("log_total", *exponential_sum(b, _real(b, x), axes)),
}
_REDUCERS["ReduceSumTraining"] = _REDUCERS["ReduceSum"]
_CHANGE_NO_ELEMENT = ("ReduceSum", "ReduceSumTraining", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


def _kept_or_dropped(call: Call, reduced: Tensor, axes: Shape) -> Tensor:
    if call.attr("keepdims", 1):
        return reduced
    return call.builder.reshape(reduced, [size for axis, size in enumerate(reduced.shape) if axis not in axes])


@lowers(*_REDUCERS)
def _lower_reduction(call: Call) -> Tensor:
    x, listed = call.input(0), call.integers(1, "axes")
    empty_means_none = call.attr("noop_with_empty_axes", 0)
    axes = reduced_axes(listed or (() if empty_means_none else range(x.rank)), x.rank)
    if call.op_type in _CHANGE_NO_ELEMENT and _count(x, axes) == 1:
        return _kept_or_dropped(call, identity(call, x), axes)
    return _kept_or_dropped(call, call.builder.cast(_REDUCERS[call.op_type](call.builder, x, axes), x.dtype), axes)


def total_of_squares(builder: Builder, tensors: Sequence[Tensor]) -> Tensor:
    """The sum of the squares of every element of every tensor, as a scalar."""
    sums = [builder.reshape(builder.add("sum_squares", t, axes=tuple(range(t.rank))), ()) for t in tensors]
    return builder.add("add", *sums) if len(sums) > 1 else sums[0]


lowers("ReduceAllL2")(lambda call: call.builder.add("norm_root", total_of_squares(call.builder, call.all_inputs())))


class _Match(Reduction):
    """The first or last position along the one axis in `axes` where the first input equals the second."""

    def kernel(self, tile: KernelCall, *arrays: Array) -> Any:
        (axis,), (x, wanted) = tile.attrs["axes"], arrays
        missing = -1 if self.combine is np.maximum else tile.inputs[0].shape[axis]
        found = np.where(self.function(x, wanted), _positions(tile, axis), missing)
        return self.combine.reduce(found, axis, keepdims=True)


for _name, _combine in (("first_match", np.minimum), ("last_match", np.maximum)):
    define(
        _Match(
            _name,
            lambda x, wanted: (x == wanted) | (x != x),  # a NaN is the extremum wherever there is one
            no_gradient,
            _combine,
            3,
            lambda attrs, inputs: [np.dtype(np.int64)],
        )
    )


def extremum_position(builder: Builder, x: Tensor, axis: int, op: str = "max", last: bool = False) -> Tensor:
    if not x.shape[axis]:
        raise TilegradError(f"axis {axis} of {list(x.shape)} is empty, so it has no extremum. Give it a size.")
    return builder.add("last_match" if last else "first_match", x, builder.add(op, x, axes=(axis,)), axes=(axis,))


@lowers("ArgMax", "ArgMin")
def _lower_position(call: Call) -> Tensor:
    x, op = call.input(0), call.op_type.removeprefix("Arg").lower()
    axis = checked_axis(call.attr("axis", 0), x.rank)
    position = extremum_position(call.builder, x, axis, op, bool(call.attr("select_last_index", 0)))
    return _kept_or_dropped(call, position, (axis,))
