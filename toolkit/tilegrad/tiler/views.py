"""Sees through views: which stored tensors, and which parts of them, a tensor shows."""

from __future__ import annotations

from tilegrad.graph import Graph, Node, Role
from tilegrad.ops import OPERATORS, ViewOperator
from tilegrad.ops.core.regions import Region, hull, volume
from tilegrad.ops.core.reshaping import MAX_EXACT_REGIONS

AxisPairs = tuple[tuple[int, int], ...]  # (axis of the view, axis of the stored tensor)


class Views:
    """A stored tensor is one that a task writes or that starts off chip. Scalar constants are not stored: they are
    part of the instruction."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = dict(graph.tensors)
        self.nodes: dict[str, tuple[Node, ViewOperator]] = {}
        self.immediates = {
            name
            for name in graph.values
            if self.tensors[name].size <= 1 and self.tensors[name].role is Role.INPUT and name not in graph.updates
        } - set(graph.inputs)
        self._stored: dict[str, tuple[str, ...]] = dict.fromkeys(self.immediates, ())
        self._matches: dict[str, AxisPairs | None] = {}
        self._position: dict[str, int] = {}
        for node in graph.nodes:
            operator = OPERATORS[node.op]
            if isinstance(operator, ViewOperator):
                self._add_view(node, operator)
        # The stored tensors that must be off chip when the step ends.
        self.results = {root for name in (*graph.outputs, *graph.updates.values()) for root in self.stored(name)}

    def stored(self, name: str) -> tuple[str, ...]:
        """The stored tensors behind a tensor."""
        return self._stored.get(name, (name,))

    def matching_axes(self, name: str) -> AxisPairs | None:
        """The axes that split alike in a tensor and in the one stored tensor it shows whole. None if it is not so."""
        if name in self.nodes:
            return self._matches[name]
        return tuple((axis, axis) for axis, size in enumerate(self.tensors[name].shape) if size > 1)

    def resolve(self, name: str, region: Region) -> list[tuple[str, Region]]:
        """The regions of stored tensors that a region of a tensor shows."""
        if not volume(region) or name in self.immediates:
            return []
        if name not in self.nodes:
            return [(name, region)]
        found: dict[tuple[str, Region], None] = {}
        pending: dict[str, dict[Region, None]] = {name: {region: None}}
        while pending:
            # The latest view first, so that each is visited once however many paths lead to it.
            view = max(pending, key=self._position.__getitem__)
            regions = list(pending.pop(view))
            node, operator = self.nodes[view]
            inputs = [self.tensors[source] for source in node.inputs]
            for part in regions if len(regions) <= MAX_EXACT_REGIONS else [hull(regions)]:
                for position, shown in operator.sources(node.attrs, inputs, self.tensors[view], part):
                    source = node.inputs[position]
                    if source in self.nodes:
                        pending.setdefault(source, {})[shown] = None
                    elif source not in self.immediates:
                        found[source, shown] = None
        return list(found)

    def _add_view(self, node: Node, operator: ViewOperator) -> None:
        name, source = node.outputs[0], node.inputs[0]
        earlier = self.matching_axes(source)
        step = operator.matching_axes(node.attrs, self.tensors[source], self.tensors[name])
        if step is None or earlier is None:
            self._matches[name] = None
        else:
            to_stored = dict(earlier)
            self._matches[name] = tuple((new, to_stored[old]) for new, old in step.items() if old in to_stored)
        self.nodes[name] = (node, operator)
        self._position[name] = len(self._position)
        self._stored[name] = tuple(dict.fromkeys(root for tensor in node.inputs for root in self.stored(tensor)))
