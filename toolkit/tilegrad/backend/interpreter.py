"""Runs a graph once."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tilegrad.backend.feeding import Batch, bind, require_runnable, state_names
from tilegrad.backend.plan import plan_for
from tilegrad.backend.rounding import rounded
from tilegrad.errors import TilegradError, nearest
from tilegrad.graph import Array, Graph, producers
from tilegrad.ops.elementwise.accumulators import ACCUMULATORS


def run(graph: Graph, inputs: Batch, outputs: Iterable[str] = ()) -> dict[str, Array]:
    """The graph's outputs, and the further tensors named in `outputs`, as new arrays by name.

    `inputs` may also replace stored tensors, such as weights. Nothing is changed, except that an accumulator's
    buffer given in `inputs` is updated in place.

    >>> import onnx.parser
    >>> import tilegrad as tg
    >>> model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
    ...     rectifier (float[n] x) => (float[n] y) { y = Relu(x) }''')
    >>> tg.run(tg.load_workload(model, dims={"n": 1}), {"x": [-1.0, 2.0]})
    {'y': array([0., 2.], dtype=float32)}
    """
    require_runnable("run", graph)
    bound, arrays = bind(graph, inputs, overrides=True)
    wanted = tuple(dict.fromkeys([*bound.outputs, *_further(bound, outputs)]))
    buffers = _buffers(bound, inputs)
    plan = plan_for(bound, (*wanted, *buffers.values()))
    # A graph rebuilt for other dimensions starts from the file again, so the weights are those of the one passed.
    owners = dict.fromkeys(graph.values.keys() & state_names(graph), graph) if bound is not graph else {}
    for name in plan.sources:
        if name not in arrays and name not in owners and name not in bound.values:
            bound.value(name)  # raises before any work is done
    computed = plan.execute(lambda name: arrays[name] if name in arrays else owners.get(name, bound).value(name))
    totals = {buffer: computed[total].copy() for buffer, total in buffers.items()}
    results = {name: np.array(rounded(computed.pop(name), bound.tensors[name].dtype), order="C") for name in wanted}
    for buffer, total in totals.items():
        inputs[buffer][...] = total
    return results


def _further(graph: Graph, outputs: Iterable[str]) -> list[str]:
    if not isinstance(outputs, Iterable):
        raise TilegradError(f"outputs={outputs!r} is not a list. Give the names of tensors.")
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    for name in names:
        if not isinstance(name, str) or name not in graph.tensors:
            raise TilegradError(f"{graph.name} has no tensor {name!r}. {nearest(str(name), graph.tensors)}")
    return names


def _buffers(graph: Graph, inputs: Batch) -> dict[str, str]:
    """The caller's arrays that accumulators write to -> the tensor that each ends as."""
    given = {name: new for name, new in graph.updates.items() if isinstance(inputs.get(name), np.ndarray)}
    makers = producers(graph.nodes) if given else {}
    buffers = {name: new for name, new in given.items() if new in makers and makers[new].op_type in ACCUMULATORS}
    for name in buffers:
        if not inputs[name].flags.writeable or inputs[name].dtype != graph.tensors[name].dtype:
            raise TilegradError(
                f"'{name}' is an accumulator's buffer, which is updated in place. "
                f"Give a writable array of {graph.tensors[name].dtype}."
            )
    return buffers
