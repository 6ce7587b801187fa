"""Scales all parts of one kind together. The advice and the explorer's sliders share this, so they mean the same."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tilegrad.accelerator.edit import accelerator_fields
from tilegrad.accelerator.records import Accelerator
from tilegrad.accelerator.resize import main_cores
from tilegrad.ops import Family

Fields = dict[str, str | int]


class Part(NamedTuple):
    label: str  # on a control
    phrase: str  # after "doubling"
    fields: Callable[[Accelerator], list[str]]  # the first stands for all


def _offchip(field: str) -> Callable[[Accelerator], list[str]]:
    return lambda chip: [f"{chip.offchip.name}.{field}"]


def _onchip(field: str) -> Callable[[Accelerator], list[str]]:
    return lambda chip: [f"{each.name}.{field}" for each in sorted(chip.memories, key=lambda m: -m.capacity_bytes)]


def _links(chip: Accelerator) -> list[str]:
    return [f"{channel.name}.bandwidth" for channel in chip.channels]


def _arrays(chip: Accelerator) -> list[str]:
    cores = sorted(chip.cores, key=lambda core: -core.datapath.macs_per_cycle)
    return [f"{core.name}.array" for core in cores if Family.PRODUCT in core.families]


def _lanes(chip: Accelerator) -> list[str]:
    cores = sorted(chip.cores, key=lambda core: -core.datapath.lanes)
    return [f"{core.name}.lanes" for core in cores if set(core.families) - {Family.PRODUCT}]


def _cores(chip: Accelerator) -> list[str]:
    cores = main_cores(chip)
    return [f"{core.name}.count" for core in cores] if cores[0].datapath.count > 1 else ["cores.count"]


def _launches(chip: Accelerator) -> list[str]:
    return [f"{core.name}.launch" for core in chip.cores if core.datapath.launch_cycles]


CLOCK = Part("Clock", "the clock", lambda _chip: ["clock"])
OFFCHIP_SIZE = Part("Off-chip memory", "the off-chip memory", _offchip("size"))
OFFCHIP_BANDWIDTH = Part("Off-chip bandwidth", "the off-chip bandwidth", _offchip("bandwidth"))
LINKS = Part("Link bandwidth", "the bandwidth of the links", _links)
ONCHIP_SIZE = Part("On-chip memory", "the on-chip memory", _onchip("size"))
ONCHIP_BANDWIDTH = Part("On-chip bandwidth", "the bandwidth of the on-chip memory", _onchip("bandwidth"))
ARRAYS = Part("Array", "the MAC arrays", _arrays)
LANES = Part("Vector lanes", "the vector lanes", _lanes)
LAUNCHES = Part("Launch time", "the rate of kernel launches", _launches)
CORES = Part("Cores", "the number of cores", _cores)
# Changes are made in this order. Cores come last, so that new ones are copies of the changed ones.
PARTS = (CLOCK, OFFCHIP_SIZE, OFFCHIP_BANDWIDTH, LINKS, ONCHIP_SIZE, ONCHIP_BANDWIDTH, ARRAYS, LANES, LAUNCHES, CORES)


def present_fields(chip: Accelerator, part: Part) -> Fields:
    """Empty if the accelerator has no such part."""
    known = accelerator_fields(chip)
    return {name: known[name] for name in part.fields(chip) if name in known}


def scaled_fields(chip: Accelerator, part: Part, factor: float) -> Fields:
    """What to pass to `with_changes`. `factor` is a power of two."""
    return {name: scaled(value, factor) for name, value in present_fields(chip, part).items()}


def improving_factor(part: Part) -> float:
    return 0.5 if part is LAUNCHES else 2


def scaled(value: str | int, factor: float) -> str | int:
    """A count, a number with its unit, or an array, whose MACs scale by the factor.

    >>> scaled(64, 0.5), scaled("4 MiB", 2), scaled("32 x 32", 2), scaled("32 x 32", 4), scaled("32 x 32", 0.5)
    (32, '8 MiB', '64 x 32', '64 x 64', '32 x 16')
    """
    if isinstance(value, int):
        return max(1, round(value * factor))
    sides = value.split(" x ")
    if all(side.isdecimal() for side in sides):
        return " x ".join(map(str, _scaled_array([int(side) for side in sides], round(math.log2(factor)))))
    number, unit = value.split(" ", 1)
    amount = float(number) * factor
    return f"{max(1, round(amount)) if unit == 'B' else format(amount, '.15g')} {unit}"


def _scaled_array(sides: list[int], doublings: int) -> list[int]:
    """The shorter of the first two axes is doubled. A halving is one that a doubling undoes."""
    axes = range(min(2, len(sides)))
    for _ in range(doublings):
        sides[min(axes, key=sides.__getitem__)] *= 2
    for _ in range(-doublings):
        longest_first = sorted(axes, key=lambda axis: (sides[axis], axis), reverse=True)
        halved = [
            [max(1, side // 2) if at == axis else side for at, side in enumerate(sides)] for axis in longest_first
        ]
        sides = next((each for each in halved if _scaled_array(list(each), 1) == sides), halved[0])
    return sides
