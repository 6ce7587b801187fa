"""Runs one task: its loop over sub-tiles, through its staging buffers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilegrad.backend.rounding import rounded
from tilegrad.checks.replay.arenas import NOWHERE, Arenas, poisoned, selection
from tilegrad.checks.replay.arithmetic import exactly
from tilegrad.graph import Array, Node, Tensor
from tilegrad.ops import OPERATORS, KernelCall
from tilegrad.ops.core.nest import Box, region_of
from tilegrad.ops.core.regions import Region, bounds, shifted, volume
from tilegrad.scheduler import Piece, Task
from tilegrad.tiler.views import Views


@dataclass
class _Stage:
    """A staging buffer: its slots' addresses, and how often it has been filled."""

    start: int
    slot_bytes: int
    copies: int
    fills: int = 0

    def pass_through(self, arenas: Arenas, values: Array) -> Array:
        if values.nbytes > self.slot_bytes:
            return poisoned(values.shape, values.dtype)
        start = self.start + self.fills % self.copies * self.slot_bytes
        slot = arenas.bytes[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        slot[...] = values
        self.fills += 1
        return slot.copy()


class TaskRun:
    """`delivered` says whether a piece's stream is in the schedule, where it needs one."""

    def __init__(self, task: Task, views: Views, arenas: Arenas, delivered: Callable[[Piece], bool]) -> None:
        self.task, self.views, self.arenas = task, views, arenas
        self.pattern, self.nodes = task.group.pattern, task.group.nodes
        self.inside = {name for node in self.nodes for name in node.outputs}
        self.read_addresses = [
            self._shown(name, partial(self._addresses, pieces=list(filter(delivered, pieces))))
            for name, pieces in zip(task.group.reads, task.reads, strict=True)
        ]
        self.write_addresses = [self._addresses(piece.tensor, filter(delivered, [piece])) for piece in task.writes]
        self.stages = {
            (each.operand.member, each.operand.position, each.accumulates): _Stage(
                arenas.span(buffer.number).start,
                min(each.slot_bytes, arenas.placements[buffer.number].size_bytes // each.copies),
                each.copies,
            )
            for each, buffer in zip(task.blocking.staging, task.staging, strict=True)
            if buffer.number in arenas.placements
        }
        self.made = {name: poisoned(self._tensor(name).shape, self._tensor(name).dtype) for name in self.inside}
        self._positions: dict[str, Array] = {}
        self._last_read: dict[int, tuple[Region, Array]] = {}

    def run(self) -> None:
        reducer, last = self.pattern.reducer, len(self.nodes)
        for boxes in self._sub_tiles():
            sums: list[Array] = []
            for box in boxes:
                for member in range(reducer):
                    self._store(member, box, self._compute(member, box))
                sums = self._accumulated(sums, self._compute(reducer, box))
            self._store(reducer, boxes[-1], sums)
            for member in range(reducer + 1, last):
                self._store(member, boxes[-1], self._compute(member, boxes[-1]))

    def _sub_tiles(self) -> Iterator[list[Box]]:
        """For each sub-tile of the outputs, the steps of its reduction."""
        box, block, order = self.task.tile.box, self.task.blocking.block, self.task.blocking.order
        cuts = [[box[axis][at : at + block[axis]] for at in range(0, len(box[axis]), block[axis])] for axis in order]
        outer = sum(not axis.reduction for axis in self.pattern.axes)
        places = [order.index(axis) for axis in range(len(order))]
        for first in itertools.product(*cuts[:outer]):
            yield [tuple((*first, *rest)[place] for place in places) for rest in itertools.product(*cuts[outer:])]

    def _accumulated(self, sums: list[Array], parts: list[Array]) -> list[Array]:
        node = self.nodes[self.pattern.reducer]
        with np.errstate(all="ignore"):
            sums = list(map(OPERATORS[node.op].combine, sums, parts)) if sums else parts
        for position, values in enumerate(sums, len(node.inputs)):
            if stage := self.stages.get((self.pattern.reducer, position, True)):
                # The sums stay in float64 here, but their bytes are used, so that a clash with another buffer shows.
                stage.pass_through(self.arenas, rounded(np.asarray(values), np.dtype(np.float32)))
        return sums

    def _compute(self, member: int, box: Box) -> list[Array]:
        node, nest = self.nodes[member], self.pattern.members[member].nest
        inputs, outputs = tuple(map(self._tensor, node.inputs)), tuple(map(self._tensor, node.outputs))
        own = self.pattern.member_box(member, box)
        regions = [region_of(each, own, tensor.shape) for each, tensor in zip(nest.inputs, inputs, strict=True)]
        windows = [_window(self._fetch(member, node, at, region), region) for at, region in enumerate(regions)]
        origins = tuple(tuple(span.start for span in bounds(region)) for region in regions)
        results = tuple(bounds(region_of(each, own, t.shape)) for each, t in zip(nest.outputs, outputs, strict=True))
        return exactly(OPERATORS[node.op], KernelCall(node.attrs, inputs, outputs, own, origins, results), windows)

    def _fetch(self, member: int, node: Node, position: int, region: Region) -> Array:
        name, read = node.inputs[position], self.pattern.read_of[member][position]
        tensor, roots = self._tensor(name), self.views.stored(name)
        if not volume(region):
            return np.zeros(tuple(map(len, region)), tensor.dtype)
        if read is not None:
            return self._read(read, region, tensor)
        if name in self.inside:
            return np.asarray(self.made[name][selection(region)])
        if name not in self._positions:
            self._positions[name] = self._shown(name, self._numbered)
        where = np.asarray(self._positions[name][selection(region)])
        return np.asarray(self.made[roots[0]].reshape(-1)[where]) if roots else self.arenas.read(where, tensor.dtype)

    def _read(self, read: int, region: Region, tensor: Tensor) -> Array:
        """A sub-tile of an input. It stays in its staging slot until the loop moves on from it."""
        operand = self.pattern.reads[read]
        stage = self.stages.get((operand.member, operand.position, False))
        if stage is not None and read in self._last_read and self._last_read[read][0] == region:
            return self._last_read[read][1]
        values = self.arenas.read(np.asarray(self.read_addresses[read][selection(region)]), tensor.dtype)
        if stage is not None and not operand.is_lookup:  # a lookup stages only the rows that its kernel picks
            values = stage.pass_through(self.arenas, values)
            self._last_read[read] = (region, values)
        return values

    def _store(self, member: int, box: Box, results: list[Array]) -> None:
        node, nest = self.nodes[member], self.pattern.members[member].nest
        own = self.pattern.member_box(member, box)
        writes = {write.position: at for at, write in enumerate(self.pattern.writes) if write.member == member}
        for output, (name, result) in enumerate(zip(node.outputs, results, strict=True)):
            position, tensor = len(node.inputs) + output, self._tensor(name)
            where = selection(region_of(nest.outputs[output], own, tensor.shape))
            piece = self.task.writes[writes[position]] if position in writes else None
            values = rounded(np.asarray(result), self._tensor(piece.tensor if piece else name).dtype)
            if stage := self.stages.get((member, position, False)):
                values = stage.pass_through(self.arenas, values)
            self.made[name][where] = rounded(values, tensor.dtype)
            if piece is not None:
                addresses = self.write_addresses[writes[position]]
                slab = addresses if piece.tensor == name else addresses[piece.region[0][0]]
                self.arenas.write(np.asarray(slab[where]), values)

    def _addresses(self, root: str, pieces: Iterable[Piece]) -> Array:
        tensor = self._tensor(root)
        found = np.full(tensor.shape, NOWHERE)
        for piece in pieces:
            if piece.tensor == root:
                found[selection(piece.region)] = self.arenas.addresses(piece, tensor.dtype)
        return found

    def _numbered(self, root: str) -> Array:
        return np.arange(self._tensor(root).size).reshape(self._tensor(root).shape)

    def _shown(self, name: str, of_stored: Callable[[str], Array]) -> Array:
        """A view's kernels only move elements, so they carry addresses as they would carry values."""
        known: dict[str, Array] = {}
        pending = [name]
        while pending:
            each = pending[-1]
            if each in self.arenas.immediates:
                known[each] = np.full(self._tensor(each).shape, self.arenas.immediates[each])
            elif each not in self.views.nodes:
                known[each] = of_stored(each)
            else:
                node, view = self.views.nodes[each]
                if unknown := [source for source in node.inputs if source not in known]:
                    pending += unknown
                    continue
                tile = view.whole_tile(node.attrs, list(map(self._tensor, node.inputs)), [self._tensor(each)])
                known[each] = view.compute(tile, [known[source] for source in node.inputs])[0]
            pending.pop()
        return known[name]

    def _tensor(self, name: str) -> Tensor:
        return self.views.tensors[name]


def _window(values: Array, region: Region) -> Array:
    """The dense box around a region, with poison where the region has gaps."""
    box = bounds(region)
    if volume(box) == volume(region):
        return values
    window = poisoned(tuple(map(len, box)), values.dtype)
    window[selection(tuple(shifted(span, 1, -edge.start) for span, edge in zip(region, box, strict=True)))] = values
    return window
