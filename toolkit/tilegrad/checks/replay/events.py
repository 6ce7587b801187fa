"""Plays a schedule's tasks, transfers and frees in the order of their cycles.

A task or transfer reads when it starts, and its results appear when it ends. In between its target holds poison, and if
anything that it was using has changed by the end, so do its results.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from tilegrad.cancelling import stop_if_cancelled
from tilegrad.checks.replay.arenas import POISON, Arenas, Residence, poisoned, same_bits, selection
from tilegrad.checks.replay.tasks import TaskRun
from tilegrad.errors import TilegradError
from tilegrad.graph import Array, DType, is_float
from tilegrad.ops.core.regions import Region, whole
from tilegrad.scheduler import Piece, Schedule, Task, Transfer

_END, _FREE, _START = range(3)  # the order of events within a cycle


class Timetable(NamedTuple):
    """The plan to play, by the numbers of its tasks, transfers and buffers. What is missing does not happen."""

    tasks: Mapping[int, tuple[int, int]]
    transfers: Mapping[int, tuple[int, int]]
    buffers: Mapping[int, Residence]


@dataclass
class Replayed:
    written: dict[str, Array] = field(default_factory=dict)  # what the tasks wrote, by stored tensor
    final: dict[str, Array] = field(default_factory=dict)  # what off-chip memory holds of the results at the end
    disturbed: set[int] = field(default_factory=set)  # tasks that began well, but lost a buffer while they ran


class _Held(NamedTuple):
    addresses: Array
    values: Array


def replay(schedule: Schedule, timing: Timetable, values: Mapping[str, Array]) -> Replayed:
    """`values` holds every tensor that no node makes."""
    return _Player(schedule, timing, values).play()


def _has_nan(values: Array) -> bool:
    return is_float(values.dtype) and bool(np.isnan(values).any())


def _streamed_piece(transfer: Transfer) -> tuple[int, str, Region]:
    """The buffer, tensor and region at a stream's far end from its staging buffer, which has no region."""
    source = transfer.source
    buffer = transfer.targets[0] if source.buffer.region is None else source.buffer
    return buffer.number, source.tensor, source.region


class _Player:
    def __init__(self, schedule: Schedule, timing: Timetable, values: Mapping[str, Array]) -> None:
        self.schedule, self.timing, self.views = schedule, timing, schedule.tiling.views
        self.arenas = Arenas(timing.buffers, {name: values[name] for name in sorted(self.views.immediates)})
        self.replayed = Replayed()
        offchip = schedule.tiling.accelerator.offchip.name
        self.offchip = {buffer.tensor: buffer for buffer in schedule.buffers if buffer.memory == offchip}
        for name in self.offchip.keys() & values.keys():
            self.arenas.write(self._offchip_addresses(name), values[name])
        self.lost_streams = {
            _streamed_piece(transfer)
            for number, transfer in enumerate(schedule.transfers)
            if transfer.task is not None and number not in timing.transfers
        }
        self.finishers: dict[object, Callable[[], None]] = {}

    def play(self) -> Replayed:
        events: list[tuple[int, int, Callable[[], None]]] = []

        def add(key: object, times: tuple[int, int], start: Callable[[], Callable[[], None]]) -> None:
            events.append((times[0], _START, lambda: self.finishers.update({key: start()})))
            events.append((max(times[1], times[0] + 1), _END, lambda: self.finishers.pop(key)()))

        for task in self.schedule.tasks:
            if task.tile.task in self.timing.tasks:
                add(task, self.timing.tasks[task.tile.task], partial(self._start_task, task))
        for number, transfer in enumerate(self.schedule.transfers):
            if transfer.task is None and number in self.timing.transfers:
                add(transfer, self.timing.transfers[number], partial(self._start_transfer, transfer))
        last_cycle = max((cycle for cycle, _, _ in events), default=0)
        for number, placement in self.timing.buffers.items():
            if placement.end_cycle < last_cycle:
                events.append((placement.end_cycle, _FREE, partial(self._free, number)))
        for _, _, action in sorted(events, key=lambda event: event[:2]):
            stop_if_cancelled()
            action()
        self._read_final_values()
        return self.replayed

    def _read_final_values(self) -> None:
        graph = self.schedule.tiling.graph
        homes = {root: root for name in graph.outputs for root in self.views.stored(name) if root not in graph.updates}
        for name, home in (homes | {new: state for state, new in graph.updates.items()}).items():
            if name in self.replayed.written:
                self.replayed.final[name] = self.arenas.read(self._offchip_addresses(home), self._dtype(name))

    def _free(self, buffer: int) -> None:
        if not self.schedule.buffers[buffer].handed_over:
            self.arenas.bytes[self.arenas.span(buffer)] = POISON

    def _start_transfer(self, transfer: Transfer) -> Callable[[], None]:
        dtype = self._dtype(transfer.source.tensor)
        source = self._hold(self.arenas.addresses(transfer.source, dtype), dtype)
        targets = [self.arenas.addresses(transfer.source._replace(buffer=each), dtype) for each in transfer.targets]
        for addresses in targets:
            self.arenas.spoil(addresses, dtype)

        def finish() -> None:
            values = source.values if self._is_intact(source) else poisoned(source.values.shape, dtype)
            for addresses in targets:
                self.arenas.write(addresses, values)

        return finish

    def _start_task(self, task: Task) -> Callable[[], None]:
        arenas = self.arenas
        staging = [buffer.number for buffer in task.staging if buffer.number in arenas.placements]
        for number in staging:
            arenas.bytes[arenas.span(number)] = POISON
        try:
            TaskRun(task, self.views, arenas, self._is_delivered).run()
            failed = False
        except (TilegradError, IndexError):  # poison where a kernel wants an index
            failed = True
        results = [self._hold_piece(piece) for piece in task.writes]
        # A task's loads, arithmetic and stores overlap, so all its staging is in use until it ends: each is marked.
        for number in staging:
            arenas.bytes[arenas.span(number)] = number % POISON
        for result in results:
            arenas.spoil(result.addresses, result.values.dtype)
        # Held after its own writes, as a task may write over an input.
        used = [self._hold_piece(piece) for pieces in task.reads for piece in pieces]

        def finish() -> None:
            marked = all((arenas.bytes[arenas.span(number)] == number % POISON).all() for number in staging)
            intact = marked and all(map(self._is_intact, used))
            if not (intact or failed or any(_has_nan(result.values) for result in results)):
                self.replayed.disturbed.add(task.tile.task)
            for piece, (addresses, values) in zip(task.writes, results, strict=True):
                kept = values if intact and not failed else poisoned(values.shape, values.dtype)
                arenas.write(addresses, kept)
                tensor = self.views.tensors[piece.tensor]
                if piece.tensor not in self.replayed.written:
                    self.replayed.written[piece.tensor] = poisoned(tensor.shape, tensor.dtype)
                self.replayed.written[piece.tensor][selection(piece.region)] = kept

        return finish

    def _is_delivered(self, piece: Piece) -> bool:
        return (piece.buffer.number, piece.tensor, piece.region) not in self.lost_streams

    def _hold(self, addresses: Array, dtype: DType) -> _Held:
        return _Held(addresses, self.arenas.read(addresses, dtype))

    def _hold_piece(self, piece: Piece) -> _Held:
        dtype = self._dtype(piece.tensor)
        return self._hold(self.arenas.addresses(piece, dtype), dtype)

    def _is_intact(self, held: _Held) -> bool:
        return bool(same_bits(self.arenas.read(held.addresses, held.values.dtype), held.values).all())

    def _offchip_addresses(self, name: str) -> Array:
        tensor = self.views.tensors[name]
        return self.arenas.addresses(Piece(self.offchip[name], name, whole(tensor.shape)), tensor.dtype)

    def _dtype(self, name: str) -> DType:
        return self.views.tensors[name].dtype
