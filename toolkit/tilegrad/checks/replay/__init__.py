"""Runs a schedule itself, in byte arenas at the planned offsets, and compares it with the untiled graph."""

from tilegrad.checks.replay.arenas import Placement
from tilegrad.checks.replay.comparison import Difference, compare
from tilegrad.checks.replay.events import Timing, replay
from tilegrad.checks.replay.samples import starting_values

__all__ = ["Difference", "Placement", "Timing", "compare", "replay", "starting_values"]
