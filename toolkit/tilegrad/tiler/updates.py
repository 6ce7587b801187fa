"""When a new value may be written straight over the state that it replaces."""

from __future__ import annotations

from tilegrad.graph import Graph, Node, Phase
from tilegrad.ops import OPERATORS, Builder
from tilegrad.tiler.views import Views


def with_safe_updates(graph: Graph) -> Graph:
    """Add a copy wherever a new value cannot be written straight over its state."""
    views = Views(graph)
    made_at = {name: position for position, node in enumerate(graph.nodes) for name in node.outputs}
    last_read = {
        root: position
        for position, node in enumerate(graph.nodes)
        for name in node.inputs
        for root in views.stored(name)
    }
    builder, claimed, unsafe = Builder(graph), set(), []
    for state, new in graph.updates.items():
        writer = graph.nodes[made_at[new]] if new in made_at and new not in views.nodes else None
        if (
            writer is None
            or new in claimed
            or last_read.get(state, -1) > made_at[new]
            or not all(overwrites_safely(writer, name, state, views) for name in writer.inputs)
        ):
            unsafe.append(state)
        claimed.add(new)
    for state in unsafe:
        # A new value that is itself a view of old state is first set aside, before any state changes.
        if not graph.updates.keys().isdisjoint(views.stored(graph.updates[state])):
            builder.begin(f"{state}/hold", "Copy", Phase.OPTIMIZER)
            builder.updates[state] = builder.add("copy", graph.tensors[graph.updates[state]]).name
    for state in unsafe:
        builder.begin(f"{state}/write", "Copy", Phase.OPTIMIZER)
        builder.updates[state] = builder.add("copy", builder.tensors[builder.updates[state]]).name
    return builder.finish() if unsafe else graph


def overwrites_safely(node: Node, name: str, state: str, views: Views) -> bool:
    """Whether `node` may read its input `name` in the same task that overwrites `state`."""
    if state not in views.stored(name):
        return True
    same_shape = views.tensors[node.outputs[0]].shape == views.tensors[state].shape
    return name == state and same_shape and OPERATORS[node.op].in_place
