"""Diagrams of a graph's modules and of an accelerator's parts."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import networkx as nx
import plotly.graph_objects as go

from tilegrad.accelerator import Accelerator
from tilegrad.arguments import checked_integer
from tilegrad.errors import TilegradError, listing
from tilegrad.formatting import format_bytes, format_si
from tilegrad.graph import Graph, Node, Phase
from tilegrad.plots.style import BLUE, GREEN, GREY, ORANGE, frame, plain

_MODULES_SHOWN = 42
_COLUMNS = 6
Point = tuple[float, float]


def graph_plot(graph: Graph, *, depth: int | None = None) -> go.Figure:
    """The forward pass as its modules, in reading order. `depth` is how many parts of a node's name make a module.

    >>> import tilegrad as tg
    >>> "layer1" in graph_plot(tg.load_workload("resnet18"), depth=1).data[-1].text
    True
    """
    if not isinstance(graph, Graph):
        raise TilegradError(f"graph_plot takes a graph, not a {type(graph).__name__}. Make one with tg.load_workload.")
    depth = None if depth is None else checked_integer("depth", depth, least=1)
    nodes = [node for node in graph.nodes if node.phase is Phase.FORWARD]
    modules = _modules(nodes, depth)
    members: dict[str, list[Node]] = {}
    for node in nodes:
        members.setdefault(modules[node.name], []).append(node)
    # Rows turn at their ends, so that neighbours stay side by side.
    places: dict[str, Point] = {
        name: (at % _COLUMNS if at // _COLUMNS % 2 == 0 else _COLUMNS - 1 - at % _COLUMNS, -(at // _COLUMNS))
        for at, name in enumerate(members)
    }
    maker = {name: modules[node.name] for node in nodes for name in node.outputs}
    edges = {(maker[name], modules[node.name]): None for node in nodes for name in node.inputs if name in maker}
    parameters, counts, hovers = set(graph.parameters), [], []
    for name, inside in members.items():
        counts.append(graph.count(tuple({each for node in inside for each in node.inputs if each in parameters})))
        kinds = Counter({node.source: node.op_type for node in inside}.values())
        contents = listing((f"{count} {kind}" for kind, count in kinds.most_common()), 6)
        hovers.append(f"<b>{plain(name)}</b><br>{counts[-1]:,} parameters<br>{plain(contents)}")
    sizes = [12 + 30 * math.sqrt(count / max(1, *counts)) for count in counts]
    marks = _marks("module, sized by its parameters", places, hovers, BLUE, "circle", sizes)
    layout = _diagram(f"Modules of {plain(graph.name)}", 150 + 90 * -(-len(members) // _COLUMNS))
    layout["xaxis"]["range"] = [-0.6, _COLUMNS - 0.4]
    layout["yaxis"]["range"] = [min((y for _, y in places.values()), default=0) - 0.7, 0.5]
    return go.Figure([_arcs([(places[a], places[b]) for a, b in edges if a != b]), marks], layout)


def _modules(nodes: list[Node], depth: int | None) -> dict[str, str]:
    """Each node's module: at the greatest depth that can be drawn, or else in runs of neighbours."""
    paths = {node.name: [part for part in re.split(r"[/.]", node.source) if part] for node in nodes}
    for each in [depth] if depth else range(max(map(len, paths.values()), default=1), 0, -1):
        modules = {name: ".".join(path[:each]) for name, path in paths.items()}
        if depth or len(set(modules.values())) <= _MODULES_SHOWN:
            return modules
    run = -(-len(nodes) // _MODULES_SHOWN)
    return {node.name: f"from {nodes[at // run * run].source}" for at, node in enumerate(nodes)}


def topology_plot(chip: Accelerator) -> go.Figure:
    """Cores, memories and what joins them.

    >>> import tilegrad as tg
    >>> [trace.name for trace in topology_plot(tg.load_accelerator("edge_npu")).data[1:]]
    ['core', 'memory', 'bus']
    """
    if not isinstance(chip, Accelerator):
        raise TilegradError(
            f"topology_plot cannot show this {type(chip).__name__}. Give it to tg.load_accelerator first."
        )
    memories = (*chip.memories, chip.offchip)
    hovers = {
        ("core", core.name): f"{core.datapath.macs_per_cycle:,} MACs a cycle<br>takes {listing(core.families)}"
        for core in chip.cores
    }
    for each in memories:
        rate = format_si(each.read_bytes_per_cycle * chip.clock_hz, "B/s")
        hovers["memory", each.name] = f"{format_bytes(each.capacity_bytes)}, read at {rate}"
    parts: nx.Graph[tuple[str, str]] = nx.Graph()
    parts.add_nodes_from(hovers)
    parts.add_edges_from((("core", core.name), ("memory", home)) for core in chip.cores for home in core.homes)
    for channel in chip.channels:
        rate = format_si(channel.bytes_per_cycle * chip.clock_hz, "B/s")
        ends = [("memory", name) for name in dict.fromkeys((*channel.senders, *channel.receivers))]
        if set(channel.senders) == set(channel.receivers):
            hovers["bus", channel.name] = rate
            parts.add_edges_from((("bus", channel.name), end) for end in ends)
        else:
            parts.add_edges_from((("memory", a), ("memory", b)) for a in channel.senders for b in channel.receivers)
            for name in channel.senders:
                hovers["memory", name] += f"<br>{plain(channel.name)}: {rate}"
    # The spring layout needs SciPy from 500 nodes on.
    found = nx.spring_layout(parts, seed=1, iterations=200) if len(parts) < 500 else nx.circular_layout(parts)
    places = {part: (float(x), float(y)) for part, (x, y) in found.items()}
    traces = [_lines([places[a], places[b]] for a, b in parts.edges)]
    looks = {"core": (BLUE, "square"), "memory": (ORANGE, "circle"), "bus": (GREEN, "diamond")}
    for kind, (colour, symbol) in looks.items():
        if own := {name: place for (each, name), place in places.items() if each == kind}:
            texts = [f"<b>{plain(name)}</b><br>{hovers[kind, name]}" for name in own]
            traces.append(_marks(kind, own, texts, colour, symbol, 24 if len(places) < 40 else 10))
    return go.Figure(traces, _diagram(f"Topology of {plain(chip.name)}", 560))


def _marks(
    name: str, places: Mapping[str, Point], hovers: list[str], colour: str, symbol: str, size: Any
) -> go.Scatter:
    return go.Scatter(
        name=name,
        x=[x for x, _ in places.values()],
        y=[y for _, y in places.values()],
        mode="markers+text",
        text=[plain(label, 28) for label in places],
        textposition="bottom center",
        cliponaxis=False,
        marker={"color": colour, "symbol": symbol, "size": size, "opacity": 1},
        hovertext=hovers,
        hoverinfo="text",
    )


def _arcs(edges: list[tuple[Point, Point]]) -> go.Scatter:
    """An edge that skips a module bows, so that it does not hide behind those that do not."""
    paths = []
    for (x0, y0), (x1, y1) in edges:
        bow = 0.3 if math.hypot(x1 - x0, y1 - y0) > 1.01 else 0
        shares = [step / 12 for step in range(13)]
        paths.append([(x0 + (x1 - x0) * t, y0 + (y1 - y0) * t + 4 * bow * t * (1 - t)) for t in shares])
    return _lines(paths)


def _lines(paths: Iterable[list[Point]]) -> go.Scatter:
    points = [point for path in paths for point in (*path, (None, None))]
    x, y = [x for x, _ in points], [y for _, y in points]
    return go.Scatter(x=x, y=y, mode="lines", line={"color": GREY, "width": 1}, hoverinfo="skip", showlegend=False)


def _diagram(title: str, height: int) -> dict[str, Any]:
    layout = frame(title, None, height)
    return layout | {"xaxis": {"visible": False}, "yaxis": {"visible": False}, "margin": {**layout["margin"], "l": 24}}
