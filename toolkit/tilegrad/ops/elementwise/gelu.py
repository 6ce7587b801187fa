"""The error function, and GELU in its exact and tanh forms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilegrad.errors import TilegradError, require_choice
from tilegrad.graph import Array, Tensor
from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.dtypes import floating
from tilegrad.ops.core.lowering import Call, lowers
from tilegrad.ops.core.map_reduce import Elementwise
from tilegrad.ops.core.numerics import blocked, polynomial
from tilegrad.ops.core.operator import Backward, Gradients, define
from tilegrad.ops.core.scratch import Lifetime, declare_scratch
from tilegrad.ops.elementwise.arithmetic import TRANSCENDENTAL

# erf(x) = tanh(x * P(x^2)) to a relative 1e-7: a minimax fit on [0, 4], beyond which P keeps growing.
_ERF = (1.128379274, 0.1027690547, -1.918267169e-4, -6.19789731e-4, 8.763992126e-5, -5.669035784e-6, 1.418941211e-7)
_TANH_FORM = (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi))
_EXPONENTS = {
    "none": [-2 * coefficient / 2 ** (power + 0.5) for power, coefficient in enumerate(_ERF)],
    "tanh": [-2 * coefficient for coefficient in _TANH_FORM],
}
_KNOTS_PER_UNIT, _ERF_IS_ONE = 1024, 6
_ERF_AT_KNOTS = np.array([math.erf(knot / _KNOTS_PER_UNIT) for knot in range(_ERF_IS_ONE * _KNOTS_PER_UNIT + 1)])


def _erf(x: Array) -> Any:
    if x.dtype == np.float32:
        return np.tanh(x * polynomial(x * x, _ERF))
    # The nearest knot, plus the integral from there by two-point Gauss-Legendre, whose error is below 1e-16.
    size = np.minimum(np.abs(x), _ERF_IS_ONE)
    knot = np.rint(np.nan_to_num(size) * _KNOTS_PER_UNIT)
    width = size - knot / _KNOTS_PER_UNIT
    middle, offset = size - width / 2, width / math.sqrt(12)
    integral = width / math.sqrt(math.pi) * (np.exp(-((middle - offset) ** 2)) + np.exp(-((middle + offset) ** 2)))
    return np.copysign(_ERF_AT_KNOTS[knot.astype(np.intp)] + integral, x)


def _distribution(x: Array, square: Array, approximate: str) -> Any:
    """Phi(x), the normal distribution or its approximation. (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which is faster."""
    if approximate == "none" and x.dtype != np.float32:
        return 0.5 + 0.5 * _erf(x * math.sqrt(0.5))
    result = polynomial(square, _EXPONENTS[approximate])
    result *= x
    np.exp(result, out=result)
    result += 1
    return np.divide(1, result, out=result)


@blocked
def _gelu(x: Array, approximate: str) -> Any:
    result = _distribution(x, x * x, approximate)
    result *= x
    return result


@blocked
def _gelu_grad(gradient: Array, x: Array, approximate: str) -> Any:
    """dy * (Phi + x * Phi')"""
    square = x * x
    phi = _distribution(x, square, approximate)
    if approximate == "tanh":
        result = polynomial(square, (2 * _TANH_FORM[0], 6 * _TANH_FORM[1]))
        result *= phi
        result *= np.subtract(1, phi, out=square)
    else:
        square *= -0.5
        result = np.exp(square, out=square)
        result *= 1 / math.sqrt(2 * math.pi)
    result *= x
    result += phi
    result *= gradient
    return result


def _gelu_gradient(back: Backward) -> Gradients:
    return [back.builder.add("gelu_grad", back.gradient, back.inputs[0], **back.attrs)]


def _erf_gradient(back: Backward) -> Gradients:
    return [back.builder.add("erf_grad", back.gradient, back.inputs[0])]


def _erf_grad(gradient: Array, x: Array) -> Any:
    return np.exp(-x * x) * (2 / math.sqrt(math.pi)) * gradient


define(Elementwise("erf", blocked(_erf), _erf_gradient, TRANSCENDENTAL))
define(Elementwise("erf_grad", blocked(_erf_grad), operations=TRANSCENDENTAL + 3))
define(Elementwise("gelu", _gelu, _gelu_gradient, TRANSCENDENTAL + 4))
define(Elementwise("gelu_grad", _gelu_grad, operations=2 * TRANSCENDENTAL + 6))
_FUSED_GRADIENTS = ("BiasGeluGrad", "FastGeluGrad", "BiasGeluGrad_dX", "BiasFastGeluGrad_dX")
declare_scratch("gelu_grad", "gradient before the activation", Lifetime.BACKWARD, within=_FUSED_GRADIENTS)


def gelu(builder: Builder, x: Tensor, approximate: str = "none") -> Tensor:
    """`x * Phi(x)`. `approximate` is "none" or "tanh".

    >>> builder = Builder()
    >>> round(float(builder.evaluate(gelu(builder, builder.constant(1.0)))), 6)
    0.841345
    """
    require_choice("approximate", approximate, _EXPONENTS)
    return builder.add("gelu", floating(x), approximate=approximate)


def _biased(call: Call, position: int) -> Tensor:
    x, bias = call.input(position), call.optional(position + 1)
    return x if bias is None else call.builder.add("add", x, bias)


lowers("Erf")(lambda call: call.builder.add("erf", floating(call.input(0))))
lowers("Gelu")(lambda call: gelu(call.builder, call.input(0), call.attr("approximate", "none")))
lowers("BiasGelu")(lambda call: gelu(call.builder, _biased(call, 0)))
lowers("FastGelu")(lambda call: gelu(call.builder, _biased(call, 0), "tanh"))


@lowers("GeluGrad", "FastGeluGrad", "BiasGeluGrad_dX", "BiasFastGeluGrad_dX")
def _lower_gelu_grad(call: Call) -> Tensor:
    approximate = "tanh" if "Fast" in call.op_type else call.attr("approximate", "none")
    require_choice("approximate", approximate, _EXPONENTS)
    gradient, x = call.input(0), _biased(call, 1)
    if gradient.shape != x.shape:
        raise TilegradError(f"a gradient of {list(gradient.shape)} does not suit an input of {list(x.shape)}.")
    return call.builder.add("gelu_grad", gradient, x, approximate=approximate)


@lowers("GeGLU")
def _lower_gated_gelu(call: Call) -> Tensor:
    return call.builder.add("mul", gelu(call.builder, call.input(0), call.attr("approximate", "none")), call.input(1))
