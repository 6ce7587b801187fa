"""State that a node adds to, such as ONNX Runtime's gradient buffers."""

from __future__ import annotations

from tilegrad.errors import TilegradError
from tilegrad.graph import Tensor
from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.lowering import Call, lowers
from tilegrad.ops.core.map_reduce import Elementwise, broadcast_shape
from tilegrad.ops.core.operator import define

ACCUMULATORS = ("InPlaceAccumulator", "InPlaceAccumulatorV2")


def current_state(builder: Builder, tensor: Tensor) -> tuple[str, Tensor]:
    """The name of the state that a tensor is, or is the latest value of, and that latest value."""
    if tensor.name in builder.updates:
        return tensor.name, builder.tensors[builder.updates[tensor.name]]
    return next((state for state, latest in builder.updates.items() if latest == tensor.name), tensor.name), tensor


define(Elementwise("accumulate", lambda total, value, overwrite: value.copy() if overwrite.all() else total + value))
define(Elementwise("accumulate_if", lambda total, value, enabled: total + value if enabled.all() else total.copy()))


@lowers(*ACCUMULATORS)
def _lower_accumulator(call: Call) -> list[Tensor]:
    """The third input means "overwrite" in the second version, and "do it at all" in the first."""
    builder, value, flag = call.builder, call.input(1), call.optional(2)
    state, buffer = current_state(builder, call.input(0))
    if broadcast_shape(buffer.shape, value.shape) != buffer.shape:
        raise TilegradError(
            f"'{value.name}' is {list(value.shape)}, which does not broadcast to its buffer's {list(buffer.shape)}. "
            "Give the buffer the gradient's shape."
        )
    second_version = call.op_type.endswith("V2")
    if flag is None:
        total = builder.add("add", buffer, value)
    else:
        op = "accumulate" if second_version else "accumulate_if"
        total = builder.add(op, buffer, value, builder.reshape(flag, ()))
    builder.updates[state] = total.name
    return [builder.constant([True]), total] if second_version else [total]
