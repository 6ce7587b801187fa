"""Gives a node from before opset 7 the form that the rules know. They handle the later changes themselves."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilegrad.errors import TilegradError
from tilegrad.ops import Call

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
# These change no result: a hint about memory, a permission to broadcast, and whether an output is named.
_HINTS = ("consumed_inputs", "broadcast", "output_sequence")


def upgraded(call: Call) -> Call:
    if call.domain or call.opset >= 7:
        return call
    call.asked.update(_HINTS)
    if call.op_type in _BROADCASTING and (axis := call.attr("axis", None)) is not None and call.attr("broadcast", 0):
        return _with_second_input_at(call, axis)
    if call.op_type == "PRelu" and call.input(1).rank == 1 and call.input(0).shape[1:2] == call.input(1).shape:
        return _with_second_input_at(call, 1)
    if call.op_type == "Concat" and call.opset < 4:
        return replace(call, attributes={"axis": 1, **call.attributes})
    # Without the attribute a node is for inference, as in ONNX's version converter.
    if call.op_type == "BatchNormalization" and not call.attr("is_test", 1):
        return replace(call, attributes={**call.attributes, "training_mode": 1}, asked={*call.asked, "training_mode"})
    if call.op_type == "Dropout" and not call.attr("is_test", 1):
        ratio, training = call.builder.constant(call.attr("ratio", 0.5), np.float32), call.builder.constant(True)
        return replace(call, inputs=(call.input(0), ratio, training))
    return call


def _with_second_input_at(call: Call, axis: int) -> Call:
    """NumPy lines up the last axes. These opsets line the second input up with the first from `axis` on."""
    first, second = call.input(0), call.input(1)
    after = first.rank - second.rank - (axis + first.rank if axis < 0 else axis)
    if not 0 <= after <= first.rank - second.rank and second.size != 1:
        raise TilegradError(f"{list(second.shape)} does not fit in {list(first.shape)} from axis {axis}.")
    lined_up = call.builder.reshape(second, () if second.size == 1 else (*second.shape, *[1] * after))
    return replace(call, inputs=(first, lined_up))
