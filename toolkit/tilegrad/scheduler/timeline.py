"""When a channel or a port is busy."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence

from tilegrad.scheduler.records import Burst

_NEVER = 1 << 1000  # past the end of any transfer, also of one that is then refused as too long


class Timeline:
    """Disjoint busy intervals, with those that touch joined."""

    __slots__ = ("_ends", "_starts")

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []

    def gap_from(self, cycle: int) -> tuple[int, int]:
        """The first idle interval at or after `cycle`."""
        at = bisect_right(self._ends, cycle)
        if at < len(self._starts) and self._starts[at] <= cycle:
            cycle, at = self._ends[at], at + 1
        return cycle, self._starts[at] if at < len(self._starts) else _NEVER

    def occupy(self, start: int, end: int) -> None:
        starts, ends = self._starts, self._ends
        first = last = bisect_right(ends, start)
        if first and ends[first - 1] == start:
            first -= 1
            start = starts[first]
        if last < len(starts) and starts[last] == end:
            end = ends[last]
            last += 1
        starts[first:last], ends[first:last] = [start], [end]

    def idle_cycles(self, start: int, end: int) -> int:
        idle = 0
        while (gap := self.gap_from(start))[0] < end:
            idle, start = idle + min(gap[1], end) - gap[0], gap[1]
        return idle


def find_bursts(timelines: Sequence[Timeline], earliest: int, size_bytes: int, bytes_per_cycle: float) -> list[Burst]:
    """The earliest way to move bytes while all the timelines are idle. Filling every gap wastes no link time."""
    bursts: list[Burst] = []
    while size_bytes:
        start, end = _common_gap(timelines, earliest)
        needed = math.ceil(size_bytes / bytes_per_cycle)
        if needed <= end - start:
            return [*bursts, Burst(start, start + needed, size_bytes)]
        if moved := min(size_bytes, int((end - start) * bytes_per_cycle)):
            bursts.append(Burst(start, end, moved))
        size_bytes, earliest = size_bytes - moved, end
    return bursts


def occupy(timelines: Sequence[Timeline], bursts: list[Burst]) -> None:
    for timeline in timelines:
        for start, end, _ in bursts:
            timeline.occupy(start, end)


def _common_gap(timelines: Sequence[Timeline], cycle: int) -> tuple[int, int]:
    if len(timelines) == 1:
        return timelines[0].gap_from(cycle)
    while True:
        gaps = [timeline.gap_from(cycle) for timeline in timelines]
        start = max(gap[0] for gap in gaps)
        if start == cycle:
            return start, min(gap[1] for gap in gaps)
        cycle = start
