"""Depth-first stacks: groups that take turns, a band at a time, so that what passes between them stays on chip.

A producer runs just far enough ahead for its readers' band, halo included. Halo rows wait on chip for the next band,
so nothing is computed twice. The groups of a stack may run on different kinds of core.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilegrad.accelerator import Slot
from tilegrad.tiler.fusion import Fuser
from tilegrad.tiler.group_shapes import GroupShape, Operand
from tilegrad.tiler.records import Group

_MAX_BANDS = 512
_GROUP_STEP_BUDGET = 2048  # bands x groups stays under this, so that a schedule's size does not grow with its tensors
_MAX_GROUPS = 24


class Stack(NamedTuple):
    groups: tuple[Group, ...]
    axes: tuple[int, ...] = ()  # for each group, the axis that is cut into bands
    bands: int = 1
    saved_bytes: float = 0


class Stacker:
    def __init__(self, fuser: Fuser) -> None:
        strategy, core_set = fuser.pins.strategy, max(fuser.core_sets, key=lambda core_set: core_set.combined_bytes)
        self.fuser, self.views, self.state_of = fuser, fuser.views, fuser.state_of
        # Many units behind one memory need large tasks to fill them, which bands are not.
        self.share = strategy.tuning.band_share if strategy.fusion == "auto" and core_set.datapath.count == 1 else 0
        self.large_bytes, self.one_memory_bytes = core_set.combined_bytes / 3, core_set.capacity_bytes[Slot.SECOND]

    def _room_bytes(self, group: Group) -> int:
        # An exported mapping pins the cores that were chosen after its stacks were sized, and must give those again.
        core_sets = (
            self.fuser.core_sets if self.fuser.pins.strategy.tuning_is_given else self.fuser.core_sets_for(group.nodes)
        )
        return max((core_set.combined_bytes for core_set in core_sets if core_set.takes(group.pattern)), default=1)

    def stacks(self, groups: Sequence[Group]) -> list[Stack]:
        most_bands = min(_MAX_BANDS, _GROUP_STEP_BUDGET // max(1, len(groups)))
        last_reader = {root: at for at, group in enumerate(groups) for root in self._roots(group)}
        found: list[Stack] = []
        first = 0
        while first < len(groups):
            best = Stack((groups[first],))
            axes = groups[first].pattern.axes
            tracks: list[tuple[int, ...]] = [
                (axis,) for axis in range(len(axes)) if not axes[axis].reduction and most_bands > 1 and self.share
            ]
            for stop in range(first + 2, min(len(groups), first + _MAX_GROUPS) + 1):
                run = tuple(groups[first:stop])
                tracks = [(*track, axis) for track in tracks if (axis := self._next_axis(run, track)) is not None]
                if not tracks or self._overwrites_an_input(run):
                    break
                for track in tracks:
                    stack = self._priced(
                        run, track, most_bands, {root for root, at in self._made(run, last_reader) if at >= stop}
                    )
                    best = stack if stack.saved_bytes > best.saved_bytes else best
            found.append(best)
            first += len(best.groups)
        return found

    def stops(self, stack: Stack) -> list[list[int]]:
        """For each group, how far along its axis it has come after each band."""
        sizes = [group.pattern.axes[axis].size for group, axis in zip(stack.groups, stack.axes, strict=True)]
        stops = [[0] * stack.bands for _ in sizes]
        made = {
            name: (at, write)
            for at, g in enumerate(stack.groups)
            for name, write in zip(g.writes, g.pattern.writes, strict=True)
        }
        for at in reversed(range(len(sizes))):
            group, axis, own = stack.groups[at], stack.axes[at], stops[at]
            if not any(own):
                own[:] = [(band + 1) * sizes[at] // stack.bands for band in range(stack.bands)]
            own[-1] = sizes[at]
            inner = [
                (n, r) for n, r in zip(group.reads, group.pattern.reads, strict=True) if self.views.stored(n)[0] in made
            ]
            for band, stop in enumerate(own):
                box = tuple(range(stop if each == axis else size) for each, size in enumerate(group.pattern.extents))
                for name, read in inner if stop else ():
                    for root, region in self.views.resolve(name, group.pattern.region(read, box)):
                        maker, write = made[root]
                        stored = _stored_axis(stack.groups[maker].pattern, write, stack.axes[maker])
                        needed = -(-(region[stored][-1] + 1) * sizes[maker] // write.shape[stored])
                        stops[maker][band] = max(stops[maker][band], needed)
        return stops

    def _roots(self, group: Group) -> list[str]:
        return [root for name in group.reads for root in self.views.stored(name)]

    @staticmethod
    def _made(run: Sequence[Group], last_reader: dict[str, int]) -> list[tuple[str, int]]:
        return [(name, last_reader.get(name, -1)) for group in run for name in group.writes]

    def _next_axis(self, run: Sequence[Group], track: tuple[int, ...]) -> int | None:
        """The axis of the last group that moves along with the others' bands, if it reads a large result of theirs."""
        made = {
            name: _stored_axis(group.pattern, write, axis)
            for group, axis in zip(run, track, strict=False)
            for name, write in zip(group.writes, group.pattern.writes, strict=True)
        }
        pattern, found, large = run[-1].pattern, set(), False
        for name, read in zip(run[-1].reads, pattern.reads, strict=True):
            roots = self.views.stored(name)
            if made.keys().isdisjoint(roots):
                continue
            shown = [axis for axis, stored in self.views.matching_axes(name) or () if stored == made[roots[0]]]
            if not shown or read.index_map[shown[0]].lookup:
                return None
            moving = [(pattern.loop_axes[read.member][loop], step) for loop, step in read.index_map[shown[0]].terms]
            parallel = [
                axis for axis, step in moving if axis is not None and step > 0 and not pattern.axes[axis].reduction
            ]
            if not parallel:
                return None
            found.add(max(parallel, key=lambda axis: pattern.axes[axis].size))
            large = large or self.views.tensors[roots[0]].size_bytes > self.large_bytes / (8 if len(run) > 2 else 1)
        return found.pop() if len(found) == 1 and large else None

    def _overwrites_an_input(self, run: Sequence[Group]) -> bool:
        states = {self.state_of.get(name) for name in run[-1].writes}
        return any(root in states for group in run[:-1] for root in self._roots(group))

    def _priced(self, run: tuple[Group, ...], track: tuple[int, ...], most_bands: int, outliving: set[str]) -> Stack:
        """The stack with as few bands as fit, and the off-chip traffic that it saves."""
        tensors = self.views.tensors
        read = {root for group in run for root in self._roots(group)}
        passed = {name: tensors[name].size_bytes for group in run for name in group.writes if name in read}
        rows = min(group.pattern.axes[axis].size for group, axis in zip(run, track, strict=True))
        limit = min(most_bands, rows)
        # A band being made, one being read, and one on its way in or out.
        wanted = max(
            3 * passed.get(name, 0) / (self.share * self._room_bytes(group))
            for group in run
            for name in (*group.writes, *self._roots(group))
        )
        bands = min(limit, 1 << max(1, int(wanted).bit_length()))
        if bands < wanted / 2:
            return Stack(run)
        fixed_bytes = sum(
            tensors[root].size_bytes
            for group, axis in zip(run, track, strict=True)
            for name, operand in zip(group.reads, group.pattern.reads, strict=True)
            for root in self.views.stored(name)
            if axis not in operand.axes
        )
        reloaded = 0 if fixed_bytes <= self.one_memory_bytes / 3 else (bands - 1) * fixed_bytes
        saved = sum(size * (1 if name in outliving else 2) for name, size in passed.items() if size > self.large_bytes)
        return Stack(run, track, bands, saved - 1.5 * reloaded)


def _stored_axis(pattern: GroupShape, write: Operand, axis: int) -> int:
    loop = pattern.loop_axes[write.member].index(axis)
    return next(at for at, index in enumerate(write.index_map) if index.loop == loop)
