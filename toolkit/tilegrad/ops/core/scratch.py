"""Layer-scope tensors: what an operator needs besides its inputs and its visible results."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from tilegrad.graph import Graph, Node, Phase, Role, producers
from tilegrad.ops.core.operator import is_view


class Lifetime(StrEnum):
    FORWARD = "forward only"
    BACKWARD = "backward only"
    SAVED = "forward to backward"
    OPTIMIZER = "optimizer only"


@dataclass(frozen=True)
class Scratch:
    """`lifetime` is the longest. A tensor that no gradient reads, as in inference, ends with the forward pass."""

    purpose: str
    lifetime: Lifetime
    outputs: slice
    within: tuple[str, ...]


_DECLARED: dict[str, Scratch] = {}


def declare_scratch(
    op: str, purpose: str, lifetime: Lifetime, outputs: slice = slice(None), within: tuple[str, ...] = ()
) -> None:
    """Say that these `outputs` of a primitive are layer-scope: always, or only `within` the source operators named."""
    _DECLARED[op] = Scratch(purpose, lifetime, outputs, within)


def declared_scratch(node: Node, name: str) -> Scratch | None:
    """The declaration that covers one output of a node."""
    found = _DECLARED.get(node.op)
    if found and name in node.outputs[found.outputs] and (not found.within or node.op_type in found.within):
        return found
    return None


def with_scratch_roles(graph: Graph) -> Graph:
    """Give `Role.SCRATCH` to the declared tensors, and to any other that stays inside its source node or goes only to
    the backward pass. What holds an output, a parameter's gradient or an update keeps its role."""
    makers = producers(graph.nodes)
    results = _behind_views(graph, (*graph.outputs, *graph.gradients.values(), *graph.updates.values()))
    handed_on = (
        name for node in graph.nodes for name in node.inputs if name in makers and _hands_on(makers[name], node)
    )
    visible = results | _behind_views(graph, handed_on)
    # In a file with no loss, only the backward pass reads the last layer's result.
    with_result = {makers[name].source for name in visible if name in makers}
    tensors = dict(graph.tensors)
    for name, node in makers.items():
        if name in results or is_view(node) or tensors[name].role not in (Role.ACTIVATION, Role.GRADIENT):
            continue
        if declared_scratch(node, name) or (name not in visible and node.source in with_result):
            tensors[name] = replace(tensors[name], role=Role.SCRATCH)
    return replace(graph, tensors=tensors)


def _hands_on(maker: Node, reader: Node) -> bool:
    is_saved = maker.phase in (Phase.FORWARD, Phase.RECOMPUTE) and reader.phase is Phase.BACKWARD
    return maker.source != reader.source and not is_saved


def _behind_views(graph: Graph, names: Iterable[str]) -> set[str]:
    found = set(names)
    for node in reversed(graph.nodes):
        if node.outputs[0] in found and is_view(node):
            found.update(node.inputs)
    return found
