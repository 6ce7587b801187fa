"""Fill and drain of systolic axes.

A fold is one placement of the stationary operand. As in SCALE-Sim, it costs the skew across the systolic axes, and
for a stationary input also the cycles to shift that input in along the axis that reduces.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilegrad.accelerator.records import Slot
from tilegrad.cost.loops import Floats, Ints, LoopRole
from tilegrad.cost.machine import Machine

_STATIONARY_PREFERENCE = np.array([Slot.SECOND, Slot.FIRST, Slot.OUTPUT])


@dataclass(frozen=True, slots=True)
class Pipelines:
    """One entry for each layout of the array."""

    stationary: Ints  # a slot
    fill_cycles: Floats
    every_fold: NDArray[np.bool_]  # otherwise folds follow each other without a gap, and there is one fill


def spatial_elements(layouts: Floats, axes: tuple[int, ...], slot: Slot) -> Floats:
    """Distinct elements of a slot across some axes. A layout is a factor for each axis and role."""
    factors = layouts[:, list(axes)].prod(axis=1)
    return np.asarray(factors.prod(axis=1) / factors[:, slot])


def pipelines(machine: Machine, layouts: Floats) -> Pipelines:
    datapath = machine.datapath
    axes = list(datapath.systolic_axes)
    if not axes:
        return Pipelines(np.zeros(len(layouts), np.intp), np.zeros(len(layouts)), np.zeros(len(layouts), bool))
    sizes = np.array(datapath.array, float)[axes]
    # The operand that is passed along least stays put.
    sharing = layouts[:, axes].prod(axis=1)[:, _STATIONARY_PREFERENCE]
    stationary = _STATIONARY_PREFERENCE[sharing.argmin(axis=1)]
    shift_cycles = sizes[layouts[:, axes, LoopRole.REDUCED].argmax(axis=1)]
    fill_cycles = (sizes - 1).sum() + np.where(stationary == Slot.OUTPUT, 0, shift_cycles)
    holds_next = np.zeros(len(layouts), bool)
    for slot in Slot:
        for level in (datapath.levels[number] for number in machine.inner[slot]):
            if not set(axes) <= set(level.served_axes):
                needed_bytes = 2 * machine.widths_bytes[slot] * spatial_elements(layouts, level.served_axes, slot)
                holds_next |= (stationary == slot) & (needed_bytes <= level.size_bytes / len(level.slots))
    return Pipelines(stationary, fill_cycles, ~holds_next)
