"""A backtracking search for a lower packing: many short dives, each under a fixed capacity.

A dive fills the skyline's lowest stretch, starting at the section with the least room to spare, and backs up as soon
as a section's unplaced buffers no longer fit above it. Sections where dives fail gain weight, which brings them and
their buffers forward in the next dive. Sets of buffers are the bits of an integer, the most urgent lowest.
"""

from __future__ import annotations

from collections.abc import Generator
from itertools import accumulate, cycle
from operator import or_

import numpy as np

from tilegrad.graph import Array
from tilegrad.memory.problem import Problem

MOST_BUFFERS = 5_000  # the sets take buffers x sections bits
_CLOSED = 1 << 62  # the height of a section with nothing left to place
_STEPS_PER_BUFFER = 5  # a dive that takes more has gone wrong early, and a fresh one does better
_STEP_WORK = 60  # work is counted in sections read, and a step's overhead takes about as long as this many
# Capacities, as shares of the way from the bound to the best so far. Tight ones prune best; loose ones yield often.
_AIMS = (0.8, 0.4, 0.9, 0.0)
_WEIGHT_DECAY = 0.9

_Span = tuple[int, int]  # the sections [first, stop) that a failure depends on
# A step yields the buffers left after each of its choices, is told why that failed, and returns why all did.
_Step = Generator[int, _Span, _Span]


def improve(problem: Problem, offsets: Array, goal_bytes: int, work: int) -> Array:
    """Offsets no higher than the ones given. Stops at `goal_bytes` or when the work is spent."""
    random = np.random.default_rng(0)
    bound, weights = problem.max_live, np.ones(len(problem.load))
    aims = cycle(_AIMS)
    while work > 0 and (height := problem.height(offsets)) > goal_bytes:
        weight_before = np.concatenate(([0], np.cumsum(weights)))
        urgency = np.log(weight_before[problem.stop] - weight_before[problem.first])
        urgency += random.random() * np.log(problem.size) + random.normal(0, 0.3 * random.random(), len(urgency))
        capacity = bound + int((height - bound) * next(aims))
        dive = _Dive(problem, np.argsort(-urgency, kind="stable"), capacity, weights.tolist())
        found = dive.run(work)
        offsets = offsets if found is None else found
        work -= dive.work
        weights = 1 + (np.array(dive.weights) - 1) * _WEIGHT_DECAY
    return offsets


class _Dive:
    def __init__(self, problem: Problem, order: Array, capacity_bytes: int, weights: list[float]) -> None:
        self.order, self.weights = order, weights
        self.firsts: list[int] = problem.first[order].tolist()
        self.stops: list[int] = problem.stop[order].tolist()
        self.sizes: list[int] = problem.size[order].tolist()
        sections = len(problem.load)
        starting, stopping = [0] * (sections + 1), [0] * (sections + 1)
        for buffer, (first, stop) in enumerate(zip(self.firsts, self.stops, strict=True)):
            starting[first] |= 1 << buffer
            stopping[stop] |= 1 << buffer
        self.starting_from = list(accumulate(reversed(starting), or_))[::-1]
        self.stopped_by = list(accumulate(stopping, or_))
        self.everything = (1 << len(order)) - 1
        self.covering = [
            self.everything & ~(self.starting_from[at + 1] | self.stopped_by[at]) for at in range(sections)
        ]
        self.heights = [0] * sections + [_CLOSED]  # the last is the wall at both ends
        self.spare: list[int] = (capacity_bytes - problem.load).tolist()
        self.least_spare = capacity_bytes / 50  # lets weights tell apart sections that have none
        self.offsets = [0] * len(order)
        self.work = len(order) * _STEP_WORK // 4

    def run(self, most_work: int) -> Array | None:
        steps: list[_Step] = []
        left = self.everything
        for _ in range(_STEPS_PER_BUFFER * len(self.order)):
            steps.append(self._step(left))
            failure = None
            while steps:
                try:
                    left = next(steps[-1]) if failure is None else steps[-1].send(failure)
                    break
                except StopIteration as exhausted:
                    failure = exhausted.value
                    steps.pop()
            if not left:
                return np.array(self.offsets, np.int64)[np.argsort(self.order)]
            if not steps or self.work > most_work:
                break
        return None

    def _step(self, left: int) -> _Step:
        heights, spare, covering = self.heights, self.spare, self.covering
        height = min(heights)
        first = stop = heights.index(height)
        while heights[stop] == height:
            stop += 1
        self.work += _STEP_WORK + 3 * (stop - first) + len(heights) // 4
        inside = left & self.starting_from[first] & self.stopped_by[stop]
        wall = min(heights[first - 1], heights[stop])
        rise, low, high = wall - height, first - 1, stop + 1

        # Sections that nothing inside the stretch covers must be given up, as far as the lower wall.
        given_up = [at for at in range(first, stop) if not inside & covering[at]]
        if not given_up:
            tightest = min(range(first, stop), key=lambda at: (spare[at] + self.least_spare) / self.weights[at])
            for buffer in self._candidates(inside & covering[tightest], first, stop):
                begin, end = self.firsts[buffer], self.stops[buffer]
                heights[begin:end] = [height + self.sizes[buffer]] * (end - begin)
                self.offsets[buffer] = height
                cause = yield left ^ (1 << buffer)
                heights[begin:end] = [height] * (end - begin)
                if cause[0] >= stop or cause[1] <= first:  # it failed elsewhere, so no other choice here can help
                    return cause
                low, high = min(low, cause[0]), max(high, cause[1])
            if spare[tightest] < rise:
                return low, high
            given_up = [tightest]

        wasted = [at for at in given_up if left & covering[at]]
        for at in wasted:
            if spare[at] < rise:
                self.weights[at] += 1
                return low, high
        for at in given_up:
            heights[at] = _CLOSED
        for at in wasted:
            heights[at], spare[at] = wall, spare[at] - rise
        cause = yield left
        for at in given_up:
            heights[at] = height
        for at in wasted:
            spare[at] += rise
        return cause if cause[0] >= stop or cause[1] <= first else (min(low, cause[0]), max(high, cause[1]))

    def _candidates(self, buffers: int, first: int, stop: int) -> list[int]:
        """One buffer for each lifetime: those that leave the smoothest skyline first, then the most urgent."""
        before, after = (self.heights[side] - self.heights[first] for side in (first - 1, stop))
        ranked: dict[_Span, tuple[int, int]] = {}
        self.work += 4 * buffers.bit_count()
        while buffers:
            buffer = (buffers & -buffers).bit_length() - 1
            buffers &= buffers - 1
            begin, end, size = self.firsts[buffer], self.stops[buffer], self.sizes[buffer]
            if (begin, end) not in ranked:
                snugness = (begin == first) * (1 + (size == before)) + (end == stop) * (1 + (size == after))
                ranked[begin, end] = (-snugness, buffer)
        return [buffer for _, buffer in sorted(ranked.values())]
