"""Joins nodes that stand side by side in issue order into groups whose intermediates never leave the core."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

from tilegrad.accelerator import Accelerator, Topology
from tilegrad.cancelling import stop_if_cancelled
from tilegrad.errors import TilegradError, listing
from tilegrad.graph import Graph, Node, Phase, Role
from tilegrad.ops import Family
from tilegrad.tiler.core_sets import CoreSet, core_sets_of
from tilegrad.tiler.gathering import gathered
from tilegrad.tiler.group_shapes import GroupShape, Link, Wiring, group_shape
from tilegrad.tiler.node_shapes import node_shape
from tilegrad.tiler.pins import Pins
from tilegrad.tiler.records import Group
from tilegrad.tiler.splits import Resident, ranked_splits
from tilegrad.tiler.updates import overwrites_safely
from tilegrad.tiler.views import Views

_MAX_MEMBERS = 32
_MAX_CHAINED_PRODUCTS = 2  # as in attention; more share too few loops to pay
_PLENTY_OF_TILES = 1024
_LOOKAHEAD = 3  # a node such as `beta * moment` joins a group only together with the node that reads it


class Fuser:
    def __init__(
        self,
        graph: Graph,
        views: Views,
        order: Sequence[Node],
        accelerator: Accelerator,
        pins: Pins,
        compute_weight: float,
    ) -> None:
        self.views, self.order, self.pins, self.compute_weight = views, order, pins, compute_weight
        self._core_sets_of = cache(partial(core_sets_of, accelerator, Topology(accelerator)))
        kinds, most = self._core_sets_of(range(len(accelerator.cores))), pins.strategy.tuning.most_cores
        self.core_sets = core_sets = self._core_sets_of(
            tuple(core for core_set in kinds for core in core_set.cores[:most])
        )
        self.members = {node.name: node_shape(node, views.tensors) for node in order}
        self.state_of = {new: state for state, new in graph.updates.items()}
        self.readers: dict[str, set[str]] = {}
        for node in order:
            for name in node.inputs:
                for root in views.stored(name):
                    self.readers.setdefault(root, set()).add(node.name)
        self._pinned_nodes: set[str] = set()
        self.made = {name for node in order for name in node.outputs}
        self.small_bytes = max(core_set.combined_bytes for core_set in core_sets) // 4

    def core_sets_for(self, nodes: Sequence[Node]) -> tuple[CoreSet, ...]:
        cores = self.pins.cores(nodes)
        return self.core_sets if cores is None else self._core_sets_of(cores)

    def groups(self) -> list[Group]:
        """With fusion off, only the primitives of one source node fuse."""
        runs = gathered(self.order, self.pins.strategy.groups, self.views, self.state_of)
        self._pinned_nodes = {node.name for run, is_pinned in runs if is_pinned for node in run}
        groups = self._merge([self._pinned(run) if len(run) > 1 else self.single(run[0]) for run, _ in runs], True)
        return self._merge(groups, False) if self.pins.strategy.fusion == "auto" else groups

    def _pinned(self, nodes: list[Node]) -> Group:
        group, core_sets = self.group(nodes), self.core_sets_for(nodes)
        if group is None:
            reason = "an intermediate passes through a slice, pad, join or broadcast"
        elif not self._is_safe(group):
            reason = "it reads a state in another order than it overwrites it"
        elif not any(core_set.takes(group.pattern) for core_set in core_sets):
            reason = "none of the cores that it may use takes all of its work"
        else:
            return group
        names = listing(dict.fromkeys(node.source for node in nodes))
        raise TilegradError(f"The mapping's group of {names} cannot run as one task: {reason}. Split the group.")

    def _is_safe(self, group: Group) -> bool:
        states = [self.state_of[name] for name in group.writes if name in self.state_of]
        return all(overwrites_safely(n, name, s, self.views) for s in states for n in group.nodes for name in n.inputs)

    def single(self, node: Node) -> Group:
        if node.name not in self.members:
            self.members[node.name] = node_shape(node, self.views.tensors)
        group = self.group([node])
        assert group is not None
        return group

    def group(self, nodes: Sequence[Node]) -> Group | None:
        """These nodes as one group, or None if an intermediate passes through a view that cannot be tiled along."""
        views, names = self.views, {node.name for node in nodes}
        inside: dict[str, tuple[int, int]] = {}
        outside: dict[str, int] = {}
        wirings = []
        for position, node in enumerate(nodes):
            sources: list[Link | int | None] = []
            for name in node.inputs:
                roots = views.stored(name)
                if not roots or not views.tensors[name].size:
                    sources.append(None)
                elif inside.keys().isdisjoint(roots):
                    sources.append(outside.setdefault(name, len(outside)))
                elif (axes := views.matching_axes(name)) is not None:
                    sources.append(Link(*inside[roots[0]], axes))
                else:
                    return None
            escapes = tuple(
                name in views.results or not self.readers.get(name, names) <= names for name in node.outputs
            )
            wirings.append(Wiring(self.members[node.name], tuple(sources), escapes))
            inside.update({name: (position, output) for output, name in enumerate(node.outputs)})
        pattern = group_shape(tuple(wirings))
        reads = tuple(nodes[read.member].inputs[read.position] for read in pattern.reads)
        writes = tuple(
            nodes[write.member].outputs[write.position - len(nodes[write.member].inputs)] for write in pattern.writes
        )
        return Group(tuple(nodes), pattern, reads, writes)

    def _merge(self, groups: list[Group], same_source: bool) -> list[Group]:
        merged: list[Group] = []
        position = 0
        while position < len(groups):
            stop_if_cancelled()
            taken, joined = 1, None
            if merged:
                for taken in range(1, min(_LOOKAHEAD, len(groups) - position) + 1):
                    parts = [merged[-1], *groups[position : position + taken]]
                    if same_source and parts[-1].main.source != parts[0].main.source:
                        break
                    if self._feeds(parts[0], parts[-1]):
                        joined = self._joined(parts)
                        break
            if joined is None:
                taken = 1
                merged.append(groups[position])
            else:
                merged[-1] = joined
            position += taken
        return merged

    def _feeds(self, producer: Group, consumer: Group) -> bool:
        return any(root in producer.writes for name in consumer.reads for root in self.views.stored(name))

    def _joined(self, parts: list[Group]) -> Group | None:
        nodes = [node for part in parts for node in part.nodes]
        if len(nodes) > _MAX_MEMBERS or not self._may_share_a_task(parts) or self._is_own_kernel(parts):
            return None
        strategy = self.pins.strategy
        if parts[1].nodes[0].name in strategy.cuts or any(part.nodes[0].name in self._pinned_nodes for part in parts):
            return None
        group = self.group(nodes)
        if (
            group is None
            or not self._is_safe(group)
            or not self.pins.allow(nodes, group.pattern, [p.pattern for p in parts])
        ):
            return None
        if not any(
            core_set.takes(group.pattern) and not core_set.shortfall(group.pattern)
            for core_set in self.core_sets_for(nodes)
        ):
            return None
        if all(_keeps_freedom(group.pattern, part.pattern) for part in parts) or _is_epilogue(group, parts):
            return group
        if nodes[0].source != nodes[-1].source and not (strategy.tuning.costly_fusion and self._passes_much(parts)):
            return None
        if _chained_products(group) > _MAX_CHAINED_PRODUCTS:
            return None
        return group if self._cycles(group) <= sum(map(self._cycles, parts)) else None

    def _is_own_kernel(self, parts: list[Group]) -> bool:
        """Unfused on a GPU, a product is a library's kernel, and adding another node's gradient to it is a second."""
        if self.pins.strategy.fusion != "off" or self.members[parts[0].main.name].family is not Family.PRODUCT:
            return False
        node, tensors = parts[-1].nodes[0], self.views.tensors
        others = [tensors[name] for name in node.inputs if set(self.views.stored(name)).isdisjoint(parts[0].writes)]
        return (
            self.members[node.name].in_place
            and any(other.role is Role.GRADIENT and other.shape == tensors[node.outputs[0]].shape for other in others)
            and all(core_set.datapath.count > 1 for core_set in self.core_sets_for([node]))
        )

    def _may_share_a_task(self, parts: list[Group]) -> bool:
        """A task keeps to one phase, except that an update joins a gradient too large to wait for it on chip."""
        phases = {node.phase for part in parts for node in part.nodes}
        if len(phases) == 1 or phases != {Phase.BACKWARD, Phase.OPTIMIZER}:
            return len(phases) == 1
        return self._passes_much(parts)

    def _passes_much(self, parts: list[Group]) -> bool:
        """Whether the first part leaves more than easily waits on chip, so that fusing may be worth a loop."""
        return max(self.views.tensors[name].size_bytes for name in parts[0].writes) > self.small_bytes / 2

    def _cycles(self, group: Group) -> float:
        """The estimated time, if small intermediates are on chip but not where they are needed."""
        nowhere = Resident(("",) * 3, 1, None)
        sources = tuple(
            nowhere if self.views.tensors[name].size_bytes <= self.small_bytes and self._is_made(name) else None
            for name in group.reads
        )
        splits = ranked_splits(group.pattern, self.core_sets_for(group.nodes), sources, self.compute_weight)
        return splits[0].cycles if splits else math.inf

    def _is_made(self, name: str) -> bool:
        return not self.made.isdisjoint(self.views.stored(name))


def _is_epilogue(merged: Group, parts: list[Group]) -> bool:
    """Whether element-wise nodes join a group without taking a loop from it, and it has plenty left to tile along."""
    pattern = merged.pattern
    elementwise = all(member.in_place for part in parts[1:] for member in part.pattern.members)
    plenty = math.prod(axis.size for axis in pattern.axes if not axis.reduction) >= _PLENTY_OF_TILES
    return elementwise and plenty and pattern.axes == parts[0].pattern.axes


def _chained_products(group: Group) -> int:
    """The first product, and those that read a result of the group. Products that are only summed do not chain."""
    pattern = group.pattern
    products = [at for at, member in enumerate(pattern.members) if member.family is Family.PRODUCT]
    return 1 + sum(None in pattern.read_of[at][:2] for at in products[1:])


def _keeps_freedom(merged: GroupShape, part: GroupShape) -> bool:
    """Whether the merged group can still be tiled about as finely as a part of it, so that fusing cannot hurt."""

    def points(pattern: GroupShape, reduction: bool) -> int:
        return math.prod(axis.size for axis in pattern.axes if axis.reduction == reduction)

    products = sum(member.family is Family.PRODUCT for member in merged.members)
    if products > 1 or (products and merged.members[0].family is not Family.PRODUCT):
        return False
    return points(merged, False) >= points(part, False) and points(merged, True) >= points(part, True)
