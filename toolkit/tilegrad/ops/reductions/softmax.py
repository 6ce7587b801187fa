"""Softmax and its logarithm, as a maximum, a sum of exponentials and an element-wise step, so that rows can split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad.errors import TilegradError
from tilegrad.graph import Array, Shape, Tensor
from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.dtypes import floating, same_type, widened, widened_pair
from tilegrad.ops.core.limits import positions
from tilegrad.ops.core.lowering import Call, checked_axis, lowers
from tilegrad.ops.core.map_reduce import Elementwise, Reduction
from tilegrad.ops.core.numerics import sum_of_products
from tilegrad.ops.core.operator import Backward, Gradients, define
from tilegrad.ops.core.scratch import Lifetime, declare_scratch
from tilegrad.ops.elementwise.arithmetic import TRANSCENDENTAL
from tilegrad.ops.reductions.along_axes import exponential_sum, extremum_position


def softmax(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`exp(x)`, scaled to sum to one over `axes`.

    >>> builder = Builder()
    >>> builder.evaluate(softmax(builder, builder.constant([2.0, 2.0]), [0])).tolist()
    [0.5, 0.5]
    """
    axes = tuple(checked_axis(axis, x.rank) for axis in axes)
    return builder.add("softmax", x, *exponential_sum(builder, x, axes), axes=axes)


def onnx_softmax(builder: Builder, x: Tensor, axes: Shape) -> Tensor:
    """ONNX defines Softmax as five operators, so a file in float16 asks for a rounding after each of them."""
    if x.dtype != np.float16:
        return softmax(builder, x, axes)
    peak = builder.add("max", x, axes=axes)
    return builder.add("half_softmax", x, peak, builder.add("half_sum_exp", x, peak, axes=axes), axes=axes)


def log_softmax(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = tuple(checked_axis(axis, x.rank) for axis in axes)
    return builder.add("log_softmax", x, *log_statistics(builder, x, axes), axes=axes)


def log_statistics(builder: Builder, x: Tensor, axes: Shape) -> tuple[Tensor, ...]:
    """The maximum, and the sum of `exp(x - maximum)` in two parts: its terms that are 1, and the rest.

    Kept apart, they give the logarithm of a probability near 1 to full precision.
    """
    peak = builder.add("max", x, axes=axes)
    return peak, *builder.add_many("sum_exp_parts", x, peak, axes=axes)


def log_of_parts(ones: Array, rest: Array) -> Any:
    return np.log1p(ones - 1 + rest)


def softmax_backward(builder: Builder, gradient: Tensor, y: Tensor, axes: Shape) -> Tensor:
    """dx = y * (dy - sum(dy * y))"""
    return builder.add("softmax_grad", gradient, y, builder.add("sum_product", gradient, y, axes=axes))


def log_softmax_backward(builder: Builder, gradient: Tensor, y: Tensor, axes: Shape) -> Tensor:
    """dx = dy - exp(y) * sum(dy)"""
    return builder.add("log_softmax_grad", gradient, y, builder.add("sum", gradient, axes=axes))


def _softmax(x: Array, peak: Array, total: Array, axes: Shape) -> Array:
    result = np.asarray(x - peak)
    np.exp(result, out=result)
    result *= 1 / total
    return result


def _half_exp(x: Array, peak: Array) -> Array:
    return np.asarray(np.exp(np.asarray(x - peak, np.float16)), x.dtype)


def _half_softmax(x: Array, peak: Array, total: Array, axes: Shape) -> Any:
    rounded = total.astype(np.float16)
    return _half_exp(x, peak) / np.where(np.isinf(rounded), total, rounded)  # a long row must not overflow


def _sum_exp_parts(x: Array, peak: Array, axes: Shape) -> tuple[Array, Array]:
    terms = np.asarray(x - peak)
    at_peak = terms == 0
    np.exp(terms, out=terms)
    np.copyto(terms, 0, where=at_peak)
    return np.sum(at_peak, axes, np.uint32, keepdims=True).astype(terms.dtype), sum_of_products(axes, terms)


def _log_softmax(x: Array, peak: Array, ones: Array, rest: Array, axes: Shape) -> Any:
    result = x - peak
    result -= log_of_parts(ones, rest)
    return result


def _softmax_grad(gradient: Array, y: Array, total: Array) -> Any:
    result = gradient - total
    result *= y
    return result


def _log_softmax_grad(gradient: Array, y: Array, total: Array) -> Any:
    result = np.exp(y)
    result *= -total
    result += gradient
    return result


def _softmax_gradient(back: Backward) -> Gradients:
    return [softmax_backward(back.builder, back.gradient, back.outputs[0], back.attrs["axes"]), None, None]


def _log_softmax_gradient(back: Backward) -> Gradients:
    return [log_softmax_backward(back.builder, back.gradient, back.outputs[0], back.attrs["axes"]), None, None, None]


define(Reduction("sum_exp_parts", _sum_exp_parts, operations=TRANSCENDENTAL + 3, dtypes=widened_pair))
define(Elementwise("softmax", _softmax, _softmax_gradient, TRANSCENDENTAL + 2))
define(Reduction("half_sum_exp", _half_exp, operations=TRANSCENDENTAL + 2, dtypes=widened))
define(Elementwise("half_softmax", _half_softmax, _softmax_gradient, TRANSCENDENTAL + 2))
define(Elementwise("log_softmax", _log_softmax, _log_softmax_gradient, 2))
define(Elementwise("softmax_grad", _softmax_grad, operations=2))
define(Elementwise("log_softmax_grad", _log_softmax_grad, operations=TRANSCENDENTAL + 2))
# Softmax's gradient reads its result. A cross-entropy keeps the statistics instead, and never stores probabilities.
_ROW_OPERATORS = ("Softmax", "LogSoftmax", "BiasSoftmax", "SoftmaxCrossEntropyLoss", "SoftmaxCrossEntropyLossInternal")
declare_scratch("max", "statistics", Lifetime.SAVED, within=_ROW_OPERATORS)
declare_scratch("sum_exp_parts", "statistics", Lifetime.SAVED)
declare_scratch("sum_exp", "statistics", Lifetime.FORWARD, within=_ROW_OPERATORS)
declare_scratch("half_sum_exp", "statistics", Lifetime.FORWARD)
declare_scratch("sum_product", "gradient sums", Lifetime.BACKWARD, within=("SoftmaxGrad", "SoftmaxGrad_13"))


def _axes(call: Call, one_axis: bool) -> Shape:
    """Before opset 13, `axis` and all that follow it form one row."""
    rank = floating(call.input(0)).rank
    axis = checked_axis(call.attr("axis", -1 if one_axis else 1), rank)
    return (axis,) if one_axis else tuple(range(axis, rank))


lowers("Softmax")(lambda call: onnx_softmax(call.builder, call.input(0), _axes(call, call.opset >= 13)))
lowers("LogSoftmax")(lambda call: log_softmax(call.builder, call.input(0), _axes(call, call.opset >= 13)))


def _log_sum_exp_axes(builder: Builder, name: str, x: Tensor) -> Shape | None:
    """The axes, if the tensor `name` is `log(sum(exp(x)))`."""
    axes = None
    for op in ("log", "sum", "exp"):
        node = builder.maker(name)
        if node is None or node.op != op:
            return None
        name, axes = node.inputs[0], node.attrs.get("axes", axes)
    return axes if name == x.name else None


@lowers("Sub")
def _lower_sub(call: Call) -> Tensor:
    """`x - log(sum(exp(x)))` is a LogSoftmax written out. Step by step it would round a small result to zero."""
    x, other = same_type([call.input(0), call.input(1)])
    axes = _log_sum_exp_axes(call.builder, other.name, x)
    return log_softmax(call.builder, x, axes) if axes else call.builder.add("sub", x, other)


@lowers("SoftmaxGrad", "SoftmaxGrad_13", "LogSoftmaxGrad", "LogSoftmaxGrad_13")
def _lower_softmax_grad(call: Call) -> Tensor:
    if call.input(0).shape != call.input(1).shape:
        shapes = [list(call.input(position).shape) for position in range(2)]
        raise TilegradError(f"a gradient of {shapes[0]} does not suit an output of {shapes[1]}.")
    backward = log_softmax_backward if call.op_type.startswith("Log") else softmax_backward
    return backward(call.builder, call.input(0), call.input(1), _axes(call, call.op_type.endswith("_13")))


@lowers("BiasSoftmax")
def _lower_bias_softmax(call: Call) -> Tensor:
    """The bias has fewer rows than the data. Each of its rows serves a run of the data's, or they repeat in turn."""
    builder, x, bias = call.builder, call.input(0), call.input(1)
    row_size = max(1, math.prod(x.shape[axis] for axis in _axes(call, one_axis=False)))
    bias_rows = max(1, bias.size // row_size)
    repeats = x.size // row_size // bias_rows
    inner = call.attr("is_inner_broadcast")
    data = builder.reshape(x, (bias_rows, repeats, row_size) if inner else (repeats, bias_rows, row_size))
    rows = builder.reshape(bias, (bias_rows, 1, row_size) if inner else (1, bias_rows, row_size))
    return builder.reshape(softmax(builder, builder.add("add", data, rows), [2]), x.shape)


@lowers("Hardmax")
def _lower_hardmax(call: Call) -> Tensor:
    builder, x, axes = call.builder, call.input(0), _axes(call, call.opset >= 13)
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    row_size = math.prod(x.shape[axis] for axis in axes)
    position = extremum_position(builder, builder.reshape(x, (*before, row_size, *after)), axes[0])
    columns = builder.constant(positions(row_size).reshape(-1, *[1] * len(after)))
    return builder.reshape(builder.cast(builder.add("equal", position, columns), x.dtype), x.shape)
