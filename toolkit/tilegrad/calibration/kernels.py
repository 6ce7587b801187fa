"""A measured kernel, and the one-node graph that stands for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx
from onnx import helper

from tilegrad.errors import TilegradError
from tilegrad.graph import Graph, Shape
from tilegrad.training.precision.conversion import with_precision
from tilegrad.workloads.loading import load_workload

Outcome = TypeVar("Outcome")

_STORED = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}


@dataclass(frozen=True)
class Kernel:
    op_type: str
    data_type: str
    inputs: tuple[Shape, ...]
    attributes: tuple[tuple[str, int | tuple[int, ...]], ...] = ()
    outputs: tuple[str, ...] = ("y",)  # an empty name is an output that is not asked for

    def graph(self) -> Graph:
        stored = _STORED.get(self.data_type, onnx.TensorProto.FLOAT)
        inputs = [helper.make_tensor_value_info(f"x{at}", stored, shape) for at, shape in enumerate(self.inputs)]
        domain = "com.microsoft" if self.op_type == "ConvGrad" else ""
        node = helper.make_node(self.op_type, [each.name for each in inputs], self.outputs, domain=domain)
        node.attribute.extend(helper.make_attribute(*pair) for pair in self.attributes)
        body = helper.make_graph([node], "kernel", inputs, [helper.make_tensor_value_info("y", stored, None)])
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        graph = load_workload(helper.make_model(body, opset_imports=opsets))
        return with_precision(graph, self.data_type) if self.data_type in ("tf32", "int8") else graph


@dataclass(frozen=True)
class Timing:
    row: object  # a file's line, or a DataFrame's label
    place: str  # the same, for an error
    op: str
    kernel: Kernel
    measured_s: float


def for_each_kernel(timings: Sequence[Timing], work: Callable[[Kernel], Outcome]) -> list[Outcome]:
    """An outcome for each timing, worked out once for each distinct kernel. An error names the row."""
    outcomes: dict[Kernel, Outcome] = {}
    for timing in timings:
        if timing.kernel not in outcomes:
            try:
                outcomes[timing.kernel] = work(timing.kernel)
            except TilegradError as error:
                raise TilegradError(f"{timing.place}: {error}") from None
    return [outcomes[timing.kernel] for timing in timings]
