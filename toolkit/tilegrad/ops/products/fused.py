"""ONNX Runtime's operators that are a few others in a row."""

from __future__ import annotations

import math

import numpy as np

from tilegrad.errors import TilegradError, require_choice
from tilegrad.graph import Tensor
from tilegrad.ops.core.limits import positions
from tilegrad.ops.core.lowering import Call, lowers
from tilegrad.ops.core.rules import call_rule
from tilegrad.ops.layout.gather import gather
from tilegrad.ops.products.convolution import lower_conv
from tilegrad.ops.products.matmul import lower_gemm
from tilegrad.ops.reductions.normalization import layer_norm

# The activations that ONNX Runtime fuses, and their parameters in its order.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activated(call: Call, x: Tensor) -> Tensor:
    name = call.attr("activation", "")
    if not name:
        return x
    require_choice("activation", name, _ACTIVATIONS)
    keys, listed = _ACTIVATIONS[name], call.attr("activation_params", ())
    if listed and len(listed) != len(keys):
        raise TilegradError(f"{name} takes {len(keys)} activation_params, not {len(listed)}.")
    given = dict(zip(keys, listed, strict=False))
    given |= {key: call.attr(f"activation_{key}") for key in keys if f"activation_{key}" in call.attributes}
    if name == "Clip":
        bounds = (given.get("min", -math.inf), given.get("max", math.inf))
        return call_rule(call.builder, name, x, *(call.builder.constant(bound, x.dtype) for bound in bounds))
    return call_rule(call.builder, name, x, **given)


@lowers("FusedGemm")
def _fused_gemm(call: Call) -> Tensor:
    return _activated(call, lower_gemm(call))


@lowers("FusedConv")
def _fused_conv(call: Call) -> Tensor:
    result, residual = lower_conv(call), call.optional(3)
    return _activated(call, call.builder.add("add", result, residual) if residual else result)


@lowers("ScaledSum")
def _scaled_sum(call: Call) -> Tensor:
    parts = [call.builder.add("scale", x, factor=call.attr(f"scale_{i}")) for i, x in enumerate(call.all_inputs())]
    return call_rule(call.builder, "Sum", *parts)


@lowers("BatchScale")
def _batch_scale(call: Call) -> list[Tensor]:
    return [call.builder.add("scale", call.input(0), factor=call.attr(f"scale_{i}")) for i in range(len(call.wanted))]


@lowers("EmbedLayerNormalization")
def _embed_layer_norm(call: Call) -> list[Tensor]:
    """BERT's embeddings. Its other outputs are each sample's length, and the sum before it is normalised."""
    builder, tokens, mask = call.builder, call.input(0), call.optional(7)
    call.attr("mask_index_type", 1)  # says whether the lengths are wanted, as naming that output does
    if tokens.rank != 2:
        raise TilegradError(f"its tokens must have axes for batch and position, not {list(tokens.shape)}.")
    places = call.optional(8) or builder.constant(positions(tokens.shape[1]))
    lookups = [(2, tokens), (3, places), (4, call.optional(1))]
    total = builder.add("add", *(gather(builder, call.input(table), rows) for table, rows in lookups if rows))
    result = layer_norm(builder, total, call.input(5), call.input(6), epsilon=call.attr("epsilon", 1e-12))
    lengths = builder.add("sum", mask, axes=(1,)) if mask else builder.full(tokens.shape[:1], 0, np.int32)
    return [result, builder.reshape(lengths, tokens.shape[:1]), total]
