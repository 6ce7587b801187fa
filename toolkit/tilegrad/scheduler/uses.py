"""Which waves are still to read each tensor. A group with several waves is done with some parts before others."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from tilegrad.ops.core.regions import Region, bounds, intersection
from tilegrad.tiler import Group, Wave

_Use = tuple[int, Region | None]  # a wave, and the box around what its group reads from then on; None for anything


class Uses:
    def __init__(self, waves: Sequence[Wave]) -> None:
        by_group: dict[str, dict[Group, deque[_Use]]] = {}
        self._in_parts: set[str] = set()
        for number, wave in reversed(list(enumerate(waves))):
            repeats = wave.allocation.repeats
            read: dict[str, list[Region]] = {}
            for tile in wave.tiles:
                for parts in tile.reads:
                    for name, region in parts:
                        read.setdefault(name, []).append(region)
            for name, regions in read.items():
                later = by_group.setdefault(name, {}).setdefault(wave.group, deque())
                around = _around([*regions, *([later[0][1]] if later and later[0][1] else [])]) if repeats else None
                later.appendleft((number, around))
                if repeats:
                    self._in_parts.add(name)
        self._uses = {name: sorted(groups.values(), key=lambda uses: uses[0][0]) for name, groups in by_group.items()}

    def distance(self, tensor: str, region: Region | None, wave: int) -> int | None:
        nearest = None
        for uses in self._uses.get(tensor, ()):
            at = uses[0][0] <= wave
            if at < len(uses):
                number, around = uses[at]
                if around is None:
                    return min(number - wave, nearest or number)
                if region is None or intersection(region, around) is not None:
                    nearest = min(number - wave, nearest or number)
        return nearest

    def pass_by(self, tensor: str, wave: int) -> bool:
        """Forget the uses up to this wave, and say whether any is left."""
        groups = self._uses.get(tensor, [])
        for at in reversed(range(len(groups) if tensor in self._in_parts else min(1, len(groups)))):
            if groups[at][0][0] <= wave:
                groups[at].popleft()
                if not groups[at]:
                    del groups[at]
        return bool(groups)

    def is_in_parts(self, tensor: str) -> bool:
        return tensor in self._in_parts


def _around(regions: list[Region]) -> Region:
    axes = zip(*map(bounds, regions), strict=True)
    return tuple(range(min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes)
