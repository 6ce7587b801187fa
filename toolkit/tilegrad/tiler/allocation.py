"""Gives each group its cores and its split, following the mapping and where its inputs were left."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilegrad.accelerator.records import Accelerator
from tilegrad.errors import TilegradError, listing
from tilegrad.graph import Phase, Role
from tilegrad.ops.core.regions import hull, whole
from tilegrad.tiler.core_sets import CoreSet
from tilegrad.tiler.cutting import Cutter
from tilegrad.tiler.fusion import Fuser
from tilegrad.tiler.group_shapes import with_partial_writes
from tilegrad.tiler.pins import MAX_PINNED_TILES, axis_names
from tilegrad.tiler.records import Allocation, Group
from tilegrad.tiler.splits import Bands, Resident, Split, estimate, fits, ranked_splits, splits_reductions, stored_parts
from tilegrad.tiler.stacks import Stack, Stacker

_SMALL_UPDATE_BYTES = 160 << 10
_SMALL_UPDATE_SHARE = 1 / 256  # of all the weights


class _Left(NamedTuple):
    """Where a group left an output."""

    resident: Resident
    cores: tuple[int, ...]
    clock_bytes: int


class Allocator:
    def __init__(self, accelerator: Accelerator, fuser: Fuser) -> None:
        self.accelerator, self.fuser, self.views, self.pins = accelerator, fuser, fuser.views, fuser.pins
        self.cutter = Cutter(self.views)
        self._left: dict[str, _Left] = {}
        self._clock_bytes = 0  # bytes written so far: a tensor is taken to be evicted two capacities later
        self._onchip_bytes = sum(memory.capacity_bytes for memory in accelerator.memories)
        weights = (
            each.size_bytes for each in self.views.tensors.values() if each.role in (Role.PARAMETER, Role.FROZEN)
        )
        self._small_update_bytes = min(_SMALL_UPDATE_BYTES, sum(weights) * _SMALL_UPDATE_SHARE)
        self._load_cycles = [0.0] * len(accelerator.cores)

    def require_few_pinned_tiles(self, groups: Sequence[Group]) -> None:
        """Refuse a mapping that asks for too many tiles before any is cut."""
        if not self.pins.strategy.pins:
            return
        counts = [
            max(math.prod(self._pinned_parts(group, core_set) or ()) for core_set in core_sets)
            if (core_sets := self.fuser.core_sets_for(group.nodes))
            else 0
            for group in groups
        ]
        if sum(counts) > MAX_PINNED_TILES:
            finest = groups[counts.index(max(counts))].main.source
            raise TilegradError(
                f"The mapping cuts the step into {sum(counts):,} tiles; the limit is {MAX_PINNED_TILES:,}. "
                f"{finest} has the most, {max(counts):,}. Use sub_tiles for the finer cuts."
            )

    def add(self, group: Group) -> None:
        self.place(group, self._split(group, None))

    def place(self, group: Group, split: Split) -> None:
        allocation = self._allocation(group, split, 1)
        group, merges = self.cutter.set_partials_aside(group, split.parts, split.core_set)
        self._leave(group, split, allocation, 1)
        self.cutter.cut(group, allocation, group.pattern.box)
        for node in merges:
            self.add(self.fuser.single(node))

    def add_stack(self, stack: Stack, stacker: Stacker) -> None:
        if stack.bands == 1 or any(map(self._is_pinned_whole, stack.groups)):
            for group in stack.groups:
                self.add(group)
            return
        allocations = []
        for group, axis in zip(stack.groups, stack.axes, strict=True):
            split = self._split(group, Bands(axis, stack.bands))
            allocations.append(self._allocation(group, split, stack.bands))
            self._leave(group, split, allocations[-1], stack.bands)
        stops = stacker.stops(stack)
        for band in range(stack.bands):
            for group, axis, allocation, own in zip(stack.groups, stack.axes, allocations, stops, strict=True):
                box = list(group.pattern.box)
                box[axis] = range(own[band - 1] if band else 0, own[band])
                self.cutter.cut(group, allocation, tuple(box))
        for name in (name for group in stack.groups for name in group.writes):
            self._left.pop(name, None)

    def _split(self, group: Group, bands: Bands | None) -> Split:
        pattern, weight = group.pattern, self.fuser.compute_weight
        core_sets, sources = self.fuser.core_sets_for(group.nodes), tuple(map(self._resident, group.reads))
        pinned = [
            Split(
                estimate(pattern, core_set, parts, sources, weight, bands)
                if math.prod(parts) <= len(core_set.cores)
                else 0,
                core_set,
                parts,
            )
            for core_set in core_sets
            if core_set.takes(pattern)
            and (parts := self._pinned_parts(group, core_set)) is not None
            and fits(pattern, core_set, parts)
        ]
        if pinned:
            return min(pinned, key=lambda split: (split.cycles, -len(split.core_set.cores)))
        splits = ranked_splits(pattern, core_sets, sources, weight, bands, self._is_small_update(group, core_sets))
        if not splits or self._pinned_parts(group, splits[0].core_set) is not None:
            raise self._refusal(group, core_sets)
        return splits[min(self.pins.strategy.ranks.get(group.main.name, 0), len(splits) - 1)]

    def _is_small_update(self, group: Group, core_sets: tuple[CoreSet, ...]) -> bool:
        """Nothing waits for an update, so where the links bound the step, small ones go whole to one core each."""
        if group.nodes[0].phase is not Phase.OPTIMIZER or self.fuser.compute_weight >= 1:
            return False
        largest = max((self.views.tensors[name].size_bytes for name in (*group.reads, *group.writes)), default=0)
        return largest <= min(
            self._small_update_bytes, max(min(core_set.capacity_bytes) for core_set in core_sets) / 12
        )

    def _pinned_parts(self, group: Group, core_set: CoreSet) -> tuple[int, ...] | None:
        key = self.pins.shape_key(group.nodes, group.main)
        split = self.pins.strategy.pins[key].split if key else None
        if key is None or split is None:
            return None
        pattern = group.pattern
        parts = self.pins.counts(key, split, group.main, pattern, len(core_set.cores))
        summed = [
            name
            for name, axis, n in zip(axis_names(pattern), pattern.axes, parts, strict=True)
            if axis.reduction and n > 1
        ]
        if summed and not splits_reductions(pattern):
            raise TilegradError(
                f"The mapping's entry '{key}' splits the reduction {summed[0]} of {group.main.source}, but "
                f"{group.nodes[-1].source}, in the same group, needs the whole sum. Split another loop, or the group."
            )
        return parts

    def _is_pinned_whole(self, group: Group) -> bool:
        """Whether a pin asks for what a band cannot give: partial sums, or more tiles than cores."""
        for core_set in self.fuser.core_sets_for(group.nodes):
            parts = self._pinned_parts(group, core_set) or ()
            summed = any(axis.reduction and count > 1 for axis, count in zip(group.pattern.axes, parts, strict=False))
            if summed or math.prod(parts) > len(core_set.cores):
                return True
        return False

    def _allocation(self, group: Group, split: Split, bands: int) -> Allocation:
        cores = self._cores(group, split)
        for core in cores:
            self._load_cycles[core] += split.cycles * bands
        key, least = self.pins.shape_key(group.nodes, group.main), None
        if key and (sub_tiles := self.pins.strategy.pins[key].sub_tiles):
            least = self.pins.counts(key, sub_tiles, group.main, group.pattern, 1 << 62)
        return Allocation(split.core_set, cores, split.parts, least, bands > 1 or split.cores > len(cores))

    def _leave(self, group: Group, split: Split, allocation: Allocation, bands: int) -> None:
        tensors, core_set, cores = self.views.tensors, split.core_set, allocation.cores
        self._clock_bytes += sum(tensors[name].size_bytes for name in group.writes) // bands
        for name, write in zip(group.writes, group.pattern.writes, strict=True):
            per_memory = tensors[name].size_bytes * core_set.sharers[len(cores) - 1] / len(cores) / bands
            if per_memory <= core_set.capacity_bytes[write.slot] * 0.75:
                parts = stored_parts(group.pattern, write, split.parts) if tensors[name].shape == write.shape else None
                self._left[name] = _Left(Resident(core_set.home_names, len(cores), parts), cores, self._clock_bytes)

    def _resident(self, name: str) -> Resident | None:
        """Where the bulk of an input should be by now, with its split in the input's own axes."""
        root = max(self.views.stored(name), key=lambda each: self.views.tensors[each].size)
        left = self._left.get(root)
        if left is None or self._clock_bytes - left.clock_bytes > 2 * self._onchip_bytes:
            return None
        if root == name or not left.resident.parts:
            return left.resident
        shown = {stored: axis for axis, stored in self.views.matching_axes(name) or self._probed_axes(name, root)}
        if not all(axis in shown for axis, _ in left.resident.parts):
            return left.resident._replace(parts=None)
        return left.resident._replace(parts=tuple((shown[axis], count) for axis, count in left.resident.parts))

    def _probed_axes(self, name: str, root: str) -> list[tuple[int, int]]:
        """Axes that roughly match through a slice, pad or join: the first half of one shows half of the other."""
        shape, stored_shape = self.views.tensors[name].shape, self.views.tensors[root].shape
        full, pairs = whole(shape), []
        for axis, size in enumerate(shape):
            half = (*full[:axis], range(size // 2), *full[axis + 1 :])
            regions = [region for stored, region in self.views.resolve(name, half) if stored == root]
            for stored_axis, span in enumerate(hull(regions) if regions else ()):
                if span[0] == 0 and 0.4 <= len(span) / stored_shape[stored_axis] <= 0.6:
                    pairs.append((axis, stored_axis))
        return pairs[::-1]

    def _cores(self, group: Group, split: Split) -> tuple[int, ...]:
        """All of the core set, or the cores that hold the largest input, or the least loaded."""
        core_set, count = split.core_set.cores, split.cores
        if count >= len(core_set):
            return core_set
        roots = [root for name in group.reads for root in self.views.stored(name) if root in self._left]
        for root in sorted(roots, key=lambda root: -self.views.tensors[root].size):
            if len(cores := self._left[root].cores) == count and set(cores) <= set(core_set):
                return cores
        runs = [core_set[first : first + count] for first in range(0, len(core_set) - count + 1, count)]
        runs = [run for run in runs if self._sharers(run) <= split.core_set.sharers[count - 1]]
        return min(runs, key=lambda run: max(self._load_cycles[core] for core in run))

    def _sharers(self, cores: tuple[int, ...]) -> int:
        homes = [self.accelerator.cores[core].homes[0] for core in cores]
        return max(map(homes.count, homes))

    def _refusal(self, group: Group, core_sets: tuple[CoreSet, ...]) -> TilegradError:
        node, member, chip = group.main, group.pattern.members[group.pattern.main], self.accelerator
        able = [core_set for core_set in core_sets if core_set.takes(group.pattern)]
        if not able:
            pinned = self.pins.cores(group.nodes)
            work = f"{node.source} ({node.op_type}), which is {member.family} work in {member.data_type}"
            if pinned is not None:
                names = listing(chip.cores[core].name for core in pinned)
                return TilegradError(f"The mapping gives {work}, to {names}, which cannot run it. Name other cores.")
            return TilegradError(
                f"No core of {chip.name} can run {work}. Add such a core, or give a core this kind of work and a rate "
                "for this type."
            )
        shortfalls = [
            (needed - core_set.capacity_bytes[home], needed, core_set.home_names[home], core_set.capacity_bytes[home])
            for core_set in able
            for home, needed in filter(
                None,
                [
                    core_set.shortfall(group.pattern)
                    or core_set.shortfall(with_partial_writes(group.pattern), len(core_set.cores))
                ],
            )
        ]
        _, needed, memory, capacity = min(shortfalls)
        return TilegradError(
            f"{node.source} ({node.op_type}) needs {needed:,} B in {memory} of {chip.name} for its smallest tile; "
            f"the memory holds {capacity:,} B. Enlarge it or map the node to another core."
        )
