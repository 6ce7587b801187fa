"""What the tiler hands to the scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from tilegrad.accelerator.records import Accelerator
from tilegrad.graph import Graph, Node
from tilegrad.ops.core.nest import Box
from tilegrad.ops.core.regions import Region, describe
from tilegrad.tiler.core_sets import CoreSet
from tilegrad.tiler.group_shapes import GroupShape
from tilegrad.tiler.pins import Strategy
from tilegrad.tiler.views import Views

Part = tuple[str, Region]  # of a stored tensor


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes that run as one task on each core. `reads` and `writes` name the pattern's operands."""

    nodes: tuple[Node, ...]
    pattern: GroupShape
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    @property
    def main(self) -> Node:
        return self.nodes[self.pattern.main]


class Tile(NamedTuple):
    """One task: a box of its group's axes on one core."""

    task: int
    core: int
    box: Box
    reads: tuple[tuple[Part, ...], ...]  # for each operand, the stored parts behind it
    writes: tuple[Part, ...]
    producers: tuple[int, ...]  # the tasks that make what it reads


class Allocation(NamedTuple):
    core_set: CoreSet
    cores: tuple[int, ...]
    parts: tuple[int, ...]  # for each axis; in a stack, of each band
    least_sub_tiles: tuple[int, ...] | None  # for each axis, where a mapping says
    repeats: bool  # the group has several group steps


class GroupStep(NamedTuple):
    """Tiles of one group on different cores of one kind. They are placed together, so that they can share loads."""

    group: Group
    tiles: tuple[Tile, ...]
    allocation: Allocation


@dataclass(frozen=True, eq=False, repr=False)
class Tiling:
    """A step cut into tasks, in issue order."""

    graph: Graph
    accelerator: Accelerator
    strategy: Strategy
    views: Views
    core_sets: tuple[CoreSet, ...]
    group_steps: tuple[GroupStep, ...]
    compute_weight: float  # what a cycle of compute is taken to cost, beside a cycle of a link
    lower_bound_cycles: int
    notes: tuple[str, ...]
    step: Graph | None = None  # as `tile` was given it, before its micro-batches were unrolled

    @property
    def tiles(self) -> pd.DataFrame:
        """A row for each task: its nodes, core, loop ranges, MACs and the regions that it reads and writes."""

        def text(parts: tuple[Part, ...]) -> str:
            return ", ".join(name + describe(region) for name, region in parts)

        rows = [
            (
                tile.task,
                group.main.source,
                fused_names(group),
                self.accelerator.cores[tile.core].name,
                box_text(group.pattern, tile.box),
                tile_macs(group.pattern, tile.box),
                text(sum(tile.reads, ())),
                text(tile.writes),
            )
            for group, tiles, _ in self.group_steps
            for tile in tiles
        ]
        return pd.DataFrame(rows, columns=["task", "node", "fused", "core", "tile", "macs", "reads", "writes"])

    @property
    def dependencies(self) -> pd.DataFrame:
        pairs = [
            (producer, tile.task)
            for group_step in self.group_steps
            for tile in group_step.tiles
            for producer in tile.producers
        ]
        return pd.DataFrame(pairs, columns=["producer", "consumer"], dtype="int64")

    def __repr__(self) -> str:
        tasks, groups = (
            sum(len(group_step.tiles) for group_step in self.group_steps),
            len({group_step.group for group_step in self.group_steps}),
        )
        return f"<Tiling of {self.graph.name} on {self.accelerator.name}: {tasks:,} tasks in {groups:,} groups>"


def tile_macs(pattern: GroupShape, box: Box) -> int:
    return sum(pattern.member_macs(member, box) for member in range(len(pattern.members)))


def fused_names(group: Group) -> str:
    return ", ".join(dict.fromkeys(node.source for node in group.nodes))


def box_text(pattern: GroupShape, box: Box) -> str:
    """The ranges of the main node's loops."""
    loops, spans = pattern.members[pattern.main].nest.loops, pattern.member_box(pattern.main, box)
    return " ".join(f"{loop.label} {s.start}:{s.stop}" for loop, s in zip(loops, spans, strict=True) if loop.size > 1)
