"""What each task and transfer waited for, and the chain of such waits that ends the step. Reads tables only."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from tilegrad.errors import TilegradError
from tilegrad.results.tables import Tables

_PATH_COLUMNS = [
    "kind",
    "number",
    "name",
    "resource",
    "start_cycle",
    "end_cycle",
    "cycles",
    "gap_cycles",
    "reason",
    "waited_for",
]


class Event(NamedTuple):
    """A task, or one burst of a transfer. `number` is a value of `tasks.task` or `transfers.transfer`."""

    end_cycle: int
    start_cycle: int
    kind: str
    number: int
    name: str
    resources: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.kind} {self.number} ({self.name})"


class Wait(NamedTuple):
    """`reason` is "input", "core", "link", "space", "stream", "order" or "nothing". `cause` is what ended the wait."""

    reason: str
    cause: Event | None
    text: str


class Waits:
    """A result's events, indexed by what they hold and what they fill."""

    def __init__(self, result: Tables) -> None:
        rows = result.tasks[["task", "node", "core", "start_cycle", "end_cycle"]].to_numpy().tolist()
        self._tasks = {task: Event(end, start, "task", task, node, (core,)) for task, node, core, start, end in rows}
        self._producers: dict[int, list[Event]] = defaultdict(list)
        for producer, consumer in result.dependencies[["producer", "consumer"]].to_numpy().tolist():
            self._producers[consumer].append(self._tasks[producer])
        rows = result.buffers[["buffer", "tensor", "memory", "offset_bytes", "size_bytes", "end_cycle"]].to_numpy()
        self._contents = {buffer: (tensor, memory) for buffer, tensor, memory, *_ in rows.tolist()}
        self._places = {row[0]: (row[2], row[3], row[3] + row[4]) for row in rows.tolist()}
        self._freed: dict[int, list[int]] = defaultdict(list)
        for buffer, *_, end in rows.tolist():
            self._freed[end].append(buffer)
        # Events by the resource that they hold, by the (tensor, memory) that they fill, and by the buffer they use.
        self._events: dict[object, list[Event]] = defaultdict(list)
        self._buffers: dict[tuple[Event, bool], list[int]] = defaultdict(list)
        self._streams: dict[int, list[Event]] = defaultdict(list)
        self._owners: dict[Event, Event] = {}
        for task, buffer, writes in result.accesses[["task", "buffer", "writes"]].to_numpy().tolist():
            self._use(self._tasks[task], buffer, bool(writes))
        for event in (*self._tasks.values(), *self._bursts(result)):
            for key in (None, *((event.kind, "holds", name) for name in event.resources)):
                self._events[key].append(event)
        for events in self._events.values():
            events.sort()

    def of_task(self, task: int) -> Wait:
        if task not in self._tasks:
            raise TilegradError(f"There is no task {task!r} among the {len(self._tasks):,}. See result.tasks.task.")
        return self._wait(self._tasks[task])

    def of_burst(self, transfer: int, start_cycle: int) -> Wait:
        wanted = (start_cycle, "transfer", transfer)
        return self._wait(next(event for event in self._events[None] if event[1:4] == wanted))

    def critical_path(self) -> pd.DataFrame:
        """In order of time. Each row waited for the one above; `cycles` and `gap_cycles` add up to the latency."""
        rows = []
        event = max(self._events[None], key=lambda each: (each.end_cycle, each.kind == "task"), default=None)
        until = event.end_cycle if event else 0
        while event:
            wait, (end, start, *identity, resources) = self._wait(event), event
            gap = max(0, start - (wait.cause.end_cycle if wait.cause else 0))
            cycles = min(end, until) - start
            rows.append((*identity, ", ".join(resources), start, end, cycles, gap, wait.reason, wait.text))
            event, until = wait.cause, start
        return pd.DataFrame(rows[::-1], columns=_PATH_COLUMNS)

    def _use(self, event: Event, buffer: int, writes: bool) -> None:
        self._buffers[event, writes].append(buffer)
        self._events[buffer].append(event)
        if writes and event.kind == "task":
            self._events[self._contents[buffer]].append(event)

    def _bursts(self, result: Tables) -> Iterator[Event]:
        columns = [
            "link",
            "end_cycle",
            "start_cycle",
            "transfer",
            "tensor",
            "target",
            "task",
            "source_buffer",
            "target_buffer",
        ]
        routes: dict[tuple[int, int, int, str, str, int, int, int], list[str]] = defaultdict(list)
        for link, *burst in result.transfers[columns].to_numpy().tolist():
            routes[tuple(burst)].append(link)
        for (end, start, number, tensor, targets, task, source, target), links in routes.items():
            event = Event(end, start, "transfer", number, tensor, tuple(links))
            self._use(event, source, False)
            self._use(event, target, True)
            for memory in targets.split(", "):
                self._events[tensor, memory].append(event)
            if task in self._tasks:
                self._owners[event] = self._tasks[task]
                self._streams[task].append(event)
            yield event

    def _last(self, key: object, cycle: int) -> Event | None:
        events = self._events.get(key, [])
        at = bisect_right(events, cycle, key=lambda event: event.end_cycle)
        return events[at - 1] if at else None

    def _candidates(self, event: Event) -> Iterator[tuple[str, Event | None, str]]:
        """Among those that end together the first is blamed, so data comes before resources."""
        start, is_task = event.start_cycle, event.kind == "task"
        for producer in self._producers.get(event.number, ()) if is_task else ():
            yield "input", producer, "its input from"
        for buffer in self._buffers.get((event, False), ()):
            yield "input", self._last(self._contents[buffer], start), "its input from"
        for name in event.resources:
            yield "core" if is_task else "link", self._last((event.kind, "holds", name), start), f"{name}, held by"
        for stream in self._streams.get(event.number, ()) if is_task else ():
            for name in stream.resources if stream.start_cycle == start else ():
                yield "link", self._last(("transfer", "holds", name), start), f"{name}, held by"
        for buffer in self._buffers.get((event, True), ()):
            memory, low, high = self._places[buffer]
            for freed in self._freed.get(start, ()):
                where, bottom, top = self._places[freed]
                if where == memory and bottom < high and low < top:
                    yield "space", self._last(freed, start), f"space in {memory}, freed by"

    def _wait(self, event: Event) -> Wait:
        start = event.start_cycle
        found = [(why, cause, text) for why, cause, text in self._candidates(event) if cause]
        found = [each for each in found if each[1].start_cycle < start]
        last = max(found, key=lambda each: each[1].end_cycle, default=None)
        if last is None or last[1].end_cycle < start:
            owner, other = self._owners.get(event), self._last(None, start)
            if owner and owner.start_cycle <= start:
                last = "stream", owner, "the sub-tile loop of"
            elif other and other.start_cycle < start and (last is None or other.end_cycle > last[1].end_cycle):
                last = "order", other, "its turn at a port or in its group step, after"
        if last is None:
            return Wait("nothing", None, "nothing before it")
        return Wait(last[0], last[1], f"{last[2]} {last[1]}")
