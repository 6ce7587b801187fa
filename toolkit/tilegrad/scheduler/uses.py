"""Which group steps are still to read each tensor. A group with several is done with some parts first."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from tilegrad.ops.core.regions import Region, bounds, intersection
from tilegrad.tiler import Group, GroupStep

# A group step, and the box around what its group reads from then on; None for anything.
_Use = tuple[int, Region | None]


class Uses:
    def __init__(self, group_steps: Sequence[GroupStep]) -> None:
        by_group: dict[str, dict[Group, deque[_Use]]] = {}
        self._in_parts: set[str] = set()
        for number, group_step in reversed(list(enumerate(group_steps))):
            repeats = group_step.allocation.repeats
            read: dict[str, list[Region]] = {}
            for tile in group_step.tiles:
                for parts in tile.reads:
                    for name, region in parts:
                        read.setdefault(name, []).append(region)
            for name, regions in read.items():
                later = by_group.setdefault(name, {}).setdefault(group_step.group, deque())
                around = _around([*regions, *([later[0][1]] if later and later[0][1] else [])]) if repeats else None
                later.appendleft((number, around))
                if repeats:
                    self._in_parts.add(name)
        self._uses = {name: sorted(groups.values(), key=lambda uses: uses[0][0]) for name, groups in by_group.items()}

    def distance(self, tensor: str, region: Region | None, group_step: int) -> int | None:
        nearest = None
        for uses in self._uses.get(tensor, ()):
            at = uses[0][0] <= group_step
            if at < len(uses):
                number, around = uses[at]
                if around is None:
                    return min(number - group_step, nearest or number)
                if region is None or intersection(region, around) is not None:
                    nearest = min(number - group_step, nearest or number)
        return nearest

    def pass_by(self, tensor: str, group_step: int) -> bool:
        """Forget the uses up to this group step, and say whether any is left."""
        groups = self._uses.get(tensor, [])
        for at in reversed(range(len(groups) if tensor in self._in_parts else min(1, len(groups)))):
            if groups[at][0][0] <= group_step:
                groups[at].popleft()
                if not groups[at]:
                    del groups[at]
        return bool(groups)

    def is_in_parts(self, tensor: str) -> bool:
        return tensor in self._in_parts


def _around(regions: list[Region]) -> Region:
    axes = zip(*map(bounds, regions), strict=True)
    return tuple(range(min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes)
