"""Runs a schedule itself, in byte arenas at the planned offsets, and compares it with the untiled graph."""

from tilegrad.checks.replay.agreement import mislabelled, omissions
from tilegrad.checks.replay.comparison import Difference, compare
from tilegrad.checks.replay.events import Replayed, replay
from tilegrad.checks.replay.reach import unreachable
from tilegrad.checks.replay.samples import starting_values
from tilegrad.checks.replay.size import require_room
from tilegrad.checks.replay.timetable import Fault, Timetable, read_timetable

__all__ = [
    "Difference",
    "Fault",
    "Replayed",
    "Timetable",
    "compare",
    "mislabelled",
    "omissions",
    "read_timetable",
    "replay",
    "require_room",
    "starting_values",
    "unreachable",
]
