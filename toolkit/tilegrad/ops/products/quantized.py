"""Operators on quantised tensors. Products multiply the integers; the others work on the floats behind them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilegrad.errors import TilegradError
from tilegrad.graph import Tensor
from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.lowering import Call, lowers
from tilegrad.ops.core.rules import call_rule, lowered_result
from tilegrad.ops.elementwise.quantization import quantize_dynamically, saturated
from tilegrad.ops.products.convolution import convolved
from tilegrad.ops.products.matmul import contract, matmul_equation

# Hardware multiplies the 8-bit integers and corrects for the zero points afterwards, so that is the rate to cost.
_IN_INTEGERS = {"dtype": "int32", "arithmetic": "int8"}


def _along(builder: Builder, values: Tensor, axes_after: int) -> Tensor:
    """A scale or a zero point for the whole tensor, or a vector of them for the axis with `axes_after` behind it."""
    if values.size == 1:
        return builder.reshape(values, ())
    return builder.reshape(values, (values.size, *[1] * axes_after)) if values.rank == 1 else values


def _centered(builder: Builder, x: Tensor, zero: Tensor | None, axes_after: int) -> Tensor:
    if x.dtype.name not in ("int8", "uint8"):
        raise TilegradError(f"'{x.name}' has the data type {x.dtype}, but must be int8 or uint8.")
    if zero is None or (zero.name in builder.foldable and not builder.evaluate(zero).any()):
        return x
    return builder.add("sub", builder.cast(x, np.int16), builder.cast(_along(builder, zero, axes_after), np.int16))


def _matmul(
    builder: Builder, first: Tensor, first_zero: Tensor | None, second: Tensor, second_zero: Tensor | None
) -> Tensor:
    """A vector of zero points has one for each row of the first input, or for each column of the second."""
    first, second = _centered(builder, first, first_zero, 1), _centered(builder, second, second_zero, 0)
    return contract(builder, matmul_equation(first, second), first, second, None, 1, **_IN_INTEGERS)


def _real(builder: Builder, sums: Tensor, first_scale: Tensor, second_scale: Tensor, axes_after: int = 0) -> Tensor:
    """What the integer result of a product stands for. `axes_after` places the second input's scales."""
    scales = _along(builder, first_scale, 1), _along(builder, second_scale, axes_after)
    scale = builder.add("mul", *(builder.cast(each, np.float32) for each in scales))
    return builder.add("mul", builder.cast(sums, np.float32), scale)


def _quantized(call: Call, x: Tensor, position: int, like: Tensor) -> Tensor:
    """By the scale at `position`, and the zero point after it."""
    builder, zero = call.builder, call.optional(position + 1)
    steps = builder.add("div", x, builder.cast(_along(builder, call.input(position), 1), x.dtype))
    return saturated(builder, steps, zero and _along(builder, zero, 1), (zero or like).dtype)


def _biased(builder: Builder, x: Tensor, bias: Tensor | None) -> Tensor:
    return builder.add("add", x, bias) if bias else x


@lowers("MatMulInteger")
def _matmul_integer(call: Call) -> Tensor:
    return _matmul(call.builder, call.input(0), call.optional(2), call.input(1), call.optional(3))


@lowers("MatMulIntegerToFloat")
def _matmul_integer_to_float(call: Call) -> Tensor:
    builder, scale = call.builder, call.input(2)
    sums = _matmul(builder, call.input(0), call.optional(4), call.input(1), call.optional(5))
    return _biased(builder, builder.cast(_real(builder, sums, scale, call.input(3)), scale.dtype), call.optional(6))


@lowers("DynamicQuantizeMatMul")
def _dynamically_quantized_matmul(call: Call) -> Tensor:
    builder, (x, scale, zero) = call.builder, quantize_dynamically(call)
    sums = _matmul(builder, x, zero, call.input(1), call.optional(3))
    return _biased(builder, _real(builder, sums, scale, call.input(2)), call.optional(4))


@lowers("QLinearMatMul")
def _quantized_matmul(call: Call) -> Tensor:
    sums = _matmul(call.builder, call.input(0), call.optional(2), call.input(3), call.optional(5))
    return _quantized(call, _real(call.builder, sums, call.input(1), call.input(4)), 6, call.input(0))


@lowers("QGemm")
def _quantized_gemm(call: Call) -> Tensor:
    builder, alpha = call.builder, call.attr("alpha", 1)
    first, second = (
        builder.transpose(call.input(position), (1, 0) if call.attr(flag, 0) else (0, 1))
        for position, flag in ((0, "transA"), (3, "transB"))
    )
    sums = _biased(builder, _matmul(builder, first, call.optional(2), second, call.optional(5)), call.optional(6))
    result = _real(builder, sums, call.input(1), call.input(4))
    result = result if alpha == 1 else builder.add("scale", result, factor=alpha)
    return _quantized(call, result, 7, first) if call.optional(7) else result


def _convolution(call: Call, zeros: tuple[int, int], weight: Tensor, bias: Tensor | None) -> Tensor:
    x = _centered(call.builder, call.input(0), call.optional(zeros[0]), 0)
    weight = _centered(call.builder, weight, call.optional(zeros[1]), weight.rank - 1)
    return convolved(call, x, weight, bias, **_IN_INTEGERS)


lowers("ConvInteger")(lambda call: _convolution(call, (2, 3), call.input(1), None))


@lowers("QLinearConv")
def _quantized_convolution(call: Call) -> Tensor:
    sums = _convolution(call, (2, 5), call.input(3), call.optional(8))
    return _quantized(call, _real(call.builder, sums, call.input(1), call.input(4), sums.rank - 2), 6, call.input(0))


def _on_floats(call: Call, starts: range, result_scale: int) -> Tensor:
    """The operator named after 'QLinear'. At each of `starts` is an operand, followed by its scale and zero point."""
    builder, op_type = call.builder, call.op_type.removeprefix("QLinear")
    if call.attr("channels_last", 0):
        raise TilegradError("channels_last=1 is not supported. Save the model before its layout is optimised.")
    operands = tuple(
        call_rule(builder, "DequantizeLinear", call.input(i), call.input(i + 1), *filter(None, [call.optional(i + 2)]))
        for i in starts
    )
    result = lowered_result(replace(call, op_type=op_type, opset=call.attr("opset", 13), inputs=operands))
    return _quantized(call, result, result_scale, call.input(starts[0]))


lowers("QLinearAdd", "QLinearMul")(lambda call: _on_floats(call, range(0, 6, 3), 6))
lowers("QLinearConcat")(lambda call: _on_floats(call, range(2, max(3, len(call.inputs)), 3), 0))
lowers("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax")(
    lambda call: _on_floats(call, range(1), 3)
)
