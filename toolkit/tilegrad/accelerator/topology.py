"""Routes between memories."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import networkx as nx

from tilegrad.accelerator.records import Accelerator, Channel
from tilegrad.errors import require_choice

Route: TypeAlias = tuple[Channel, ...]
_Vertex: TypeAlias = tuple[str, str]  # a kind and a name
# Breadth first: each vertex found so far with its parent, and the edges still to come.
_Search: TypeAlias = tuple[dict[_Vertex, _Vertex], Iterator[tuple[_Vertex, _Vertex]]]


class Topology:
    """Finds routes when first asked, and remembers them.

    >>> from tilegrad import load_accelerator
    >>> routes = Topology(load_accelerator("systolic_quad")).routes("core0.sram", "core1.sram")
    >>> [channel.name for channel in routes[0]]
    ['core0->core1']
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._offchip = accelerator.offchip.name
        self._memories = {memory.name: memory for memory in (*accelerator.memories, accelerator.offchip)}
        self._channels = {channel.name: channel for channel in sorted(accelerator.channels, key=lambda c: c.name)}
        self._rates = sorted({channel.bytes_per_cycle for channel in accelerator.channels}, reverse=True)
        self._graphs: dict[float, nx.DiGraph[_Vertex]] = {}
        self._searches: dict[tuple[str, float], _Search] = {}
        self._routes: dict[tuple[str, str], tuple[Route, ...]] = {}

    def routes(self, source: str, target: str) -> tuple[Route, ...]:
        """The fastest route, then at most one more that shares no channel with it.

        Fastest means the widest bottleneck, the ports at both ends included, then the fewest hops, then the
        channels' names. No route passes through off-chip memory. There is none from a memory to itself.
        """
        if (source, target) not in self._routes:
            for name in (name for name in (source, target) if name not in self._memories):
                require_choice("memory", name, self._memories)
            first = self._fastest(source, target, ()) if source != target else ()
            second = self._fastest(source, target, first) if first else ()
            self._routes[source, target] = tuple(route for route in (first, second) if route)
        return self._routes[source, target]

    def stranded(self) -> tuple[str, ...]:
        """The on-chip memories that lack a route to or from off-chip memory."""
        graph = self._graph(0.0)
        served = nx.descendants(graph, ("memory", self._offchip)) & nx.ancestors(graph, self._arrival(self._offchip))
        return tuple(name for name in self._memories if name != self._offchip and ("memory", name) not in served)

    def _arrival(self, memory: str) -> _Vertex:
        # Off-chip memory is two vertices, one to leave and one to reach, so that no path crosses it.
        return ("end" if memory == self._offchip else "memory", memory)

    def _graph(self, least_rate: float) -> nx.DiGraph[_Vertex]:
        """Memories and the channels that are at least this fast, both as vertices: a bus is then not a clique."""
        if least_rate not in self._graphs:
            graph: nx.DiGraph[_Vertex] = nx.DiGraph()
            graph.add_nodes_from([*(("memory", name) for name in self._memories), self._arrival(self._offchip)])
            for name, channel in self._channels.items():
                if channel.bytes_per_cycle >= least_rate:
                    graph.add_edges_from((("memory", sender), ("channel", name)) for sender in channel.senders)
                    graph.add_edges_from((("channel", name), self._arrival(end)) for end in sorted(channel.receivers))
            self._graphs[least_rate] = graph
        return self._graphs[least_rate]

    def _fastest(self, source: str, target: str, avoided: Route) -> Route:
        ports_rate = min(self._memories[source].read_bytes_per_cycle, self._memories[target].write_bytes_per_cycle)
        # All channels that keep up with the ports are equally good.
        enough = [rate for rate in self._rates if rate >= ports_rate][-1:]
        goal = self._arrival(target)
        for rate in (*enough, *(rate for rate in self._rates if rate < ports_rate)):
            parents, edges = self._search(source, rate, avoided)
            while goal not in parents and (edge := next(edges, None)):
                parents[edge[1]] = edge[0]
            if goal in parents:
                return self._trace(parents, goal)
        return ()

    def _search(self, source: str, least_rate: float, avoided: Route) -> _Search:
        """One that avoids nothing is kept, and goes on from where it stopped for the next target."""
        if not avoided and (source, least_rate) in self._searches:
            return self._searches[source, least_rate]
        closed = {("channel", channel.name) for channel in avoided}
        edges = nx.bfs_edges(
            self._graph(least_rate),
            ("memory", source),
            sort_neighbors=lambda near: (v for v in near if v not in closed),
        )
        return ({}, edges) if avoided else self._searches.setdefault((source, least_rate), ({}, edges))

    def _trace(self, parents: dict[_Vertex, _Vertex], vertex: _Vertex) -> Route:
        hops = []
        while vertex in parents:
            channel = parents[vertex]
            hops.append(self._channels[channel[1]])
            vertex = parents[channel]
        return tuple(reversed(hops))
