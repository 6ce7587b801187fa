"""Models that are published without their weights have a ConstantOfShape in place of each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilegrad.graph import is_float
from tilegrad.importers.onnx.source import SourceNode, Stored
from tilegrad.importers.onnx.weights import Filled
from tilegrad.ops.core.limits import MAX_RANK

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")


def without_filled_weights(nodes: Sequence[SourceNode], stored: dict[str, Stored]) -> list[SourceNode]:
    """Moves each ConstantOfShape that a layer takes as a weight into `stored`, and returns the other nodes."""
    weights = {name for node in nodes if node.op_type in _LAYERS for name in node.inputs[1:]}
    weights.update(n.inputs[0] for n in nodes if n.op_type == "Reshape" and n.inputs and n.outputs[0] in weights)
    others = []
    for node in nodes:
        if node.outputs[0] in weights and node.outputs[0] not in stored and (weight := _filled(node, stored)):
            stored[node.outputs[0]] = weight
        else:
            others.append(node)
    return others


def _filled(node: SourceNode, stored: dict[str, Stored]) -> Stored | None:
    is_plain = len(node.inputs) == len(node.outputs) == len(node.attributes) == 1
    if (node.domain, node.op_type) != ("", "ConstantOfShape") or not is_plain:
        return None
    sizes, fill = stored.get(node.inputs[0]), node.attributes.get("value")
    if not sizes or sizes.is_constant_node or sizes.dtype != np.int64 or len(sizes.shape) != 1:
        return None
    if sizes.shape[0] > MAX_RANK or not isinstance(fill, Stored) or fill.shape != (1,) or not is_float(fill.dtype):
        return None
    shape = tuple(sizes.array().tolist())
    return Stored(shape, fill.dtype, Filled(shape, fill.dtype, float(fill.array().item())))
