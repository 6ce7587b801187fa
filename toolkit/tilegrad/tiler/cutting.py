"""Cuts groups into tiles, and finds the tiles that each depends on."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilegrad.cost import accumulator_bytes
from tilegrad.graph import Node, Role, Tensor
from tilegrad.ops.core.nest import Box
from tilegrad.ops.core.operator import working_dtype
from tilegrad.ops.core.regions import Region, hull, intersection, volume
from tilegrad.tiler.core_sets import CoreSet
from tilegrad.tiler.group_shapes import with_partial_writes
from tilegrad.tiler.records import Allocation, Group, GroupStep, Part, Tile
from tilegrad.tiler.views import Views

_MAX_PARTS = 4  # of one stored tensor behind one operand; more are moved as their hull
_FAN_OUT = 16


class _Written(NamedTuple):
    """A tile's result, or the box around several, so that a search among thousands of tiles skips most."""

    region: Region
    task: int
    inside: tuple[_Written, ...] = ()


class Cutter:
    def __init__(self, views: Views) -> None:
        self.views = views
        self.group_steps: list[GroupStep] = []
        self._tasks = 0
        self._written: dict[str, list[list[_Written]]] = {}  # for each tensor, the open list at each level of a tree

    def cut(self, group: Group, allocation: Allocation, box: Box) -> None:
        """Add the tiles of a box of the group. Those beyond the number of cores go in further group steps."""
        reduced = [axis.reduction for axis in group.pattern.axes]
        cuts = [
            [span[at * len(span) // count : (at + 1) * len(span) // count] for at in range(count)]
            for span, count in zip(box, allocation.parts, strict=True)
        ]
        tiles: list[Tile] = []
        for number, position in enumerate(itertools.product(*map(range, allocation.parts))):
            part = tuple(map(list.__getitem__, cuts, position))
            slab = 0
            for at, count in itertools.compress(zip(position, allocation.parts, strict=True), reduced):
                slab = slab * count + at
            if all(part):
                tiles.append(self._tile(group, part, allocation.cores[number % len(allocation.cores)], slab))
            if tiles and ((number + 1) % len(allocation.cores) == 0 or number + 1 == math.prod(allocation.parts)):
                self.group_steps.append(GroupStep(group, tuple(tiles), allocation))
                tiles = []

    def set_partials_aside(self, group: Group, parts: tuple[int, ...], core_set: CoreSet) -> tuple[Group, list[Node]]:
        """If a reduction is split: the group writing partial results, and the nodes that merge them."""
        pattern, node = group.pattern, group.nodes[group.pattern.reducer]
        count = math.prod(count for axis, count in zip(pattern.axes, parts, strict=True) if axis.reduction)
        writes, merges = list(group.writes), []
        for at, (name, write) in enumerate(zip(group.writes, pattern.writes, strict=True)):
            if count > 1 and write.member == pattern.reducer:
                result = self.views.tensors[name]
                dtype = working_dtype(result.dtype)
                if dtype.kind == "i" and dtype.itemsize < 4:
                    width = accumulator_bytes(core_set.datapath, pattern.members[write.member].data_type)
                    dtype = np.dtype(np.int16 if width <= 2 else np.int32)
                writes[at] = f"{name}:partials"
                self.views.tensors[writes[at]] = Tensor(writes[at], (count, *result.shape), dtype, Role.SCRATCH)
                attrs = {"of": node.op, "dtype": result.dtype.name}
                merge = replace(node, name=f"{name}:merge", op="merge_partials", attrs=attrs)
                merges.append(replace(merge, inputs=(writes[at],), outputs=(name,)))
        if not merges:
            return group, merges
        return replace(group, writes=tuple(writes), pattern=with_partial_writes(pattern)), merges

    def _tile(self, group: Group, box: Box, core: int, slab: int) -> Tile:
        pattern, task = group.pattern, self._tasks
        self._tasks += 1
        read_regions, write_regions = pattern.regions(box)
        shown = list(map(self.views.resolve, group.reads, read_regions))
        producers = {maker for parts in shown for root, region in parts for maker in self._makers(root, region)}
        writes = []
        for name, region in zip(group.writes, write_regions, strict=True):
            is_partial = self.views.tensors[name].rank > len(region)
            writes.append((name, (range(slab, slab + 1), *region) if is_partial else region))
            self._remember(name, _Written(writes[-1][1], task))
        return Tile(task, core, box, tuple(map(_few_parts, shown)), tuple(writes), tuple(sorted(producers)))

    def _remember(self, name: str, entry: _Written) -> None:
        levels = self._written.setdefault(name, [[]])
        for depth, level in enumerate(levels):
            level.append(entry)
            if len(level) < _FAN_OUT:
                return
            spans = zip(*(each.region for each in level), strict=True)
            around = tuple(range(min(s[0] for s in axis), max(s[-1] for s in axis) + 1) for axis in spans)
            entry, levels[depth] = _Written(around, -1, tuple(level)), []
        levels.append([entry])

    def _makers(self, name: str, region: Region) -> list[int]:
        pending, found = list(itertools.chain(*self._written.get(name, ()))), []
        for entry in pending:  # grows
            if entry.region == region or intersection(region, entry.region) is not None:
                pending += entry.inside
                found += [] if entry.inside else [entry.task]
        return found


def _few_parts(parts: list[Part]) -> tuple[Part, ...]:
    if len(parts) < 2:
        return tuple(parts)
    by_tensor: dict[str, list[Region]] = {}
    for name, region in parts:
        by_tensor.setdefault(name, []).append(region)
    few: list[Part] = []
    for name, regions in by_tensor.items():
        around = hull(regions)
        pairs = itertools.combinations(regions, 2)
        apart = len(regions) <= _MAX_PARTS and all(intersection(a, b) is None for a, b in pairs)
        exact = apart and sum(map(volume, regions)) < volume(around)
        few += [(name, region) for region in (regions if exact else [around])]
    return tuple(few)
