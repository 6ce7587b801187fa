"""Compares a replay with the untiled graph, node by node.

After each stored tensor is compared, the untiled run goes on from the replayed value. An error therefore shows at the
task that made it and not at all those after, and rounding is not amplified by an optimizer's division.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilegrad.backend.rounding import rounded, widened
from tilegrad.cancelling import stop_if_cancelled
from tilegrad.checks.replay.arenas import same_bits, selection
from tilegrad.checks.replay.arithmetic import exactly
from tilegrad.checks.replay.events import Replayed
from tilegrad.graph import Array, DType, is_float
from tilegrad.ops import OPERATORS, Family
from tilegrad.scheduler import Schedule, Task

# The error allowed, in units of the last place of the tensor's largest value.
_ROUNDINGS, _HALF_ROUNDINGS = 8, 2
_FLOAT64_ERROR = 1e-10  # its sums have no wider type to hide their order in


class Difference(NamedTuple):
    """How far one task's part of a tensor is from the untiled value, as a share of the tensor's largest value."""

    task: Task
    tensor: str
    error: float
    allowed: float
    lost: bool = False  # the value was right, but off-chip memory does not hold it at the end
    unproven: bool = False  # the untiled value is NaN too


def compare(schedule: Schedule, replayed: Replayed, known: dict[str, Array]) -> Iterator[Difference]:
    """`known` starts as the tensors that no node makes. It and `replayed.written` are used up, to free their memory."""
    graph = schedule.tiling.graph
    writers: dict[str, list[tuple[Task, int]]] = {}
    for task in schedule.tasks:
        for at, piece in enumerate(task.writes):
            writers.setdefault(piece.tensor, []).append((task, at))
    merges = (task.group for task in schedule.tasks if task.group.main.op == "merge_partials")
    partials = {group.main.outputs[0]: group.reads[0] for group in merges}
    last_use = {name: position for position, node in enumerate(graph.nodes) for name in node.inputs}
    for position, node in enumerate(graph.nodes):
        stop_if_cancelled()
        operator, outputs = OPERATORS[node.op], [graph.tensors[name] for name in node.outputs]
        tile = operator.whole_tile(node.attrs, [graph.tensors[name] for name in node.inputs], outputs)
        arrays = [known[name] for name in node.inputs]
        results = operator.compute(tile, arrays) if operator.family is Family.VIEW else exactly(operator, tile, arrays)
        for tensor, result in zip(outputs, results, strict=True):
            known[tensor.name] = expected = rounded(result, tensor.dtype)
            if tensor.name not in writers:
                continue
            actual = replayed.written.pop(tensor.name, None)
            slabs = replayed.written.get(partials.get(tensor.name, ""))
            errors = _errors(actual, expected, slabs)
            at_home = _at_home(replayed, tensor.name, actual)
            allowed = _allowed(tensor.dtype)
            for task, at in writers[tensor.name]:
                where = selection(task.writes[at].region)
                lost = at_home is not None and not np.all(at_home[where])
                unproven = is_float(tensor.dtype) and bool(np.isnan(expected[where]).any())
                error = np.inf if lost else float(np.max(errors[where], initial=0))
                yield Difference(task, tensor.name, error, allowed, lost, unproven)
            if slabs is not None and (errors > allowed).any():
                for task, at in writers[partials[tensor.name]]:
                    piece = task.writes[at]
                    if is_float(slabs.dtype) and np.isnan(slabs[selection(piece.region)]).any():
                        yield Difference(task, piece.tensor, np.inf, allowed)
            if actual is not None:
                wrong = errors > allowed
                known[tensor.name] = np.where(wrong, expected, actual) if wrong.any() else actual
        for name in (*node.inputs, *node.outputs):
            if last_use.get(name, position) == position:
                known.pop(name, None)


def _at_home(replayed: Replayed, name: str, actual: Array | None) -> Array | None:
    """Which elements of a result were written off chip and are still there. None for any other tensor."""
    if actual is None or name not in replayed.arrived:
        return None
    arrived = replayed.has_arrived(name, actual.shape)
    return np.asarray(arrived & same_bits(replayed.final[name], actual)) if name in replayed.final else arrived


def _allowed(dtype: DType) -> float:
    if not is_float(dtype):
        return 0.0
    if dtype.itemsize == 8:
        return _FLOAT64_ERROR
    one = np.ones((), dtype)
    return (_HALF_ROUNDINGS if dtype.itemsize == 2 else _ROUNDINGS) * float(np.nextafter(one, one + one) - one)


def _errors(actual: Array | None, expected: Array, slabs: Array | None) -> Array:
    if actual is None:
        return np.full(expected.shape, np.inf)
    errors, differs = np.zeros(expected.shape), ~same_bits(actual, expected)
    if not differs.any():
        return errors
    if not is_float(expected.dtype):
        return np.where(differs, np.inf, 0.0)
    # Partial sums are rounded at their own size, which may be far above that of their total.
    smallest_normal = 2.0 ** (-14 if expected.dtype == np.float16 else -126)
    scale = max(_largest(expected), 0.0 if slabs is None else _largest(slabs), smallest_normal)
    with np.errstate(all="ignore"):
        got, wanted = actual[differs].astype(np.float64), expected[differs].astype(np.float64)
        equal = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        errors[differs] = np.where(equal, 0.0, np.nan_to_num(np.abs(got - wanted) / scale, nan=np.inf, posinf=np.inf))
    return errors


def _largest(values: Array) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(widened(values))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0))
