"""The plan as a result's tables state it. The schedule behind them adds only regions, kernels and loop orders."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from tilegrad.results.tables import Tables
from tilegrad.scheduler import Buffer, Schedule, Transfer


class Fault(NamedTuple):
    """What is wrong with a plan. With a task, `text` is a predicate of that task; without, it is a sentence."""

    text: str
    task: int | None = None


class Residence(NamedTuple):
    memory: str
    offset_bytes: int
    size_bytes: int
    start_cycle: int
    end_cycle: int


class Run(NamedTuple):
    core: str
    start_cycle: int
    end_cycle: int


class Ends(NamedTuple):
    """The columns that all rows of a transfer share."""

    tensor: str
    source: str
    target: str
    source_buffer: int
    target_buffer: int
    streamed: bool
    task: int


class Move(NamedTuple):
    """The rows of one transfer, joined. In a sound plan it has one `Ends`, and one link for each hop."""

    stated_ends: set[Ends]
    hop_bytes: dict[tuple[int, str], int]  # by hop and link
    start_cycle: int
    end_cycle: int

    @property
    def ends(self) -> Ends:
        (only,) = self.stated_ends
        return only


class Timetable(NamedTuple):
    """The plan to play, by the numbers of its tasks, transfers and buffers. What is missing does not happen."""

    tasks: Mapping[int, Run]
    transfers: Mapping[int, Move]
    buffers: Mapping[int, Residence]

    @property
    def last_cycle(self) -> int:
        task_ends = [run.end_cycle for run in self.tasks.values()]
        return max([0, *task_ends, *(move.end_cycle for move in self.transfers.values())])


def read_timetable(result: Tables) -> Timetable:
    tasks = {number: Run(*run) for number, *run in rows_of(result.tasks, "task", *Run._fields)}
    buffers = {number: Residence(*place) for number, *place in rows_of(result.buffers, "buffer", *Residence._fields)}
    moves: dict[int, Move] = {}
    columns = ("transfer", "hop", "link", "size_bytes", "start_cycle", "end_cycle", *Ends._fields)
    for number, hop, link, size_bytes, start_cycle, end_cycle, *ends in rows_of(result.transfers, *columns):
        move = moves.get(number) or Move(set(), {}, start_cycle, end_cycle)
        move.stated_ends.add(Ends(*ends))
        move.hop_bytes[hop, link] = move.hop_bytes.get((hop, link), 0) + size_bytes
        moves[number] = move._replace(
            start_cycle=min(move.start_cycle, start_cycle), end_cycle=max(move.end_cycle, end_cycle)
        )
    return Timetable(tasks, moves, buffers)


def rows_of(table: pd.DataFrame, *columns: str) -> Iterator[tuple[Any, ...]]:
    """Python's own values. A column of whole numbers that an edit has turned into floats gives integers again."""
    lists = [table[column].tolist() for column in columns]
    for at, column in enumerate(columns):
        if table[column].dtype.kind == "f":
            lists[at] = [int(value) if value.is_integer() else value for value in lists[at]]
    return zip(*lists, strict=True)


def stated_buffers(schedule: Schedule, transfer: Transfer, move: Move) -> tuple[Buffer, list[Buffer]]:
    """A transfer's source and targets. The table names only the first buffer that a multicast fills."""
    first_target = schedule.buffers[move.ends.target_buffer]
    return schedule.buffers[move.ends.source_buffer], [first_target, *transfer.targets[1:]]
