"""Inlines a model's local functions.

`onnx.inliner` drops an attribute's default value, leaves a function of another opset in place, and copies each
constant for each call. Here the calls share their function's constants.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilegrad.errors import TilegradError
from tilegrad.importers.onnx.source import SourceNode
from tilegrad.ops.core.limits import require_node_count

MAX_FUNCTION_DEPTH = 64


@dataclass(frozen=True)
class Reference:
    """An attribute's value that is one of the enclosing function's attributes."""

    name: str


@dataclass(frozen=True, eq=False)
class Function:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    defaults: Mapping[str, Any]
    nodes: tuple[SourceNode, ...]


class Inliner:
    """What a call makes is named after it, as in `block/Add_0`. `called` gives a node's function, if it has one."""

    def __init__(self, called: Callable[[SourceNode], Function | None], tensor_names: set[str]) -> None:
        self._called, self._taken = called, tensor_names
        self._extents: dict[Function, tuple[int, int]] = {}

    def inlined(self, nodes: Sequence[SourceNode]) -> list[SourceNode]:
        require_node_count(self._extent(nodes, ())[0])
        return [part for node in nodes for part in self._expanded(node)]

    def _extent(self, nodes: Sequence[SourceNode], callers: tuple[Function, ...]) -> tuple[int, int]:
        """How many nodes and calls there are in all, and how deep the calls go, without making them."""
        count, depth = len(nodes), 0
        for node in nodes:
            if function := self._called(node):
                if function in callers:
                    raise TilegradError(f"the function '{node.op_type}' calls itself. Unroll it.")
                if function not in self._extents and len(callers) < MAX_FUNCTION_DEPTH:
                    self._extents[function] = self._extent(function.nodes, (*callers, function))
                inner_count, inner_depth = self._extents.get(function, (0, 0))
                count, depth = count + inner_count, max(depth, inner_depth + 1)
                if len(callers) + depth > MAX_FUNCTION_DEPTH:
                    raise TilegradError(
                        f"the function '{node.op_type}' is nested past the limit of {MAX_FUNCTION_DEPTH} levels. "
                        "Export the model with its functions inlined."
                    )
        return count, depth

    def _expanded(self, call: SourceNode) -> Iterator[SourceNode]:
        function = self._called(call)
        if function is None:
            yield call
            return
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise TilegradError(
                f"{call} has {len(call.inputs)} inputs and {len(call.outputs)} outputs, but its function has "
                f"{len(function.inputs)} and {len(function.outputs)}. Export the model again."
            )
        names = dict.fromkeys(["", *function.inputs], "") | dict(zip(function.inputs, call.inputs, strict=False))
        results = [(inner, outer) for inner, outer in zip(function.outputs, call.outputs, strict=False) if outer]
        for inner, outer in results:
            names.setdefault(inner, outer)

        def renamed(tensors: Sequence[str]) -> tuple[str, ...]:
            for name in tensors:
                if name not in names:
                    names[name] = self._fresh(f"{call.name}/{name}")
            return tuple(names[name] for name in tensors)

        arguments = {**function.defaults, **call.attributes}
        for node in function.nodes:
            inputs, outputs, attributes = renamed(node.inputs), renamed(node.outputs), _bound(node, arguments)
            yield from self._expanded(
                replace(node, name=f"{call.name}/{node.name}", inputs=inputs, outputs=outputs, attributes=attributes)
            )
        for inner, outer in results:
            if names[inner] != outer:  # the function returns an input, or one result twice
                yield SourceNode(f"{call.name}/{inner}", "Identity", "", 1, (names[inner],), (outer,), {})

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _bound(node: SourceNode, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A reference to an attribute that has no value leaves the operator's own default."""
    values = {
        name: arguments.get(value.name) if isinstance(value, Reference) else value
        for name, value in node.attributes.items()
    }
    return {name: value for name, value in values.items() if value is not None}
