"""Runs a schedule itself, in byte arenas at the planned offsets, and compares it with the untiled graph."""

from tilegrad.checks.replay.arenas import Residence
from tilegrad.checks.replay.comparison import Difference, compare
from tilegrad.checks.replay.events import Timetable, replay
from tilegrad.checks.replay.samples import starting_values

__all__ = ["Difference", "Residence", "Timetable", "compare", "replay", "starting_values"]
