"""A product on a GPU-like core: output tiles, each with a share of the reduction, dealt to the units in waves."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilegrad.accelerator.records import Datapath, Flow, Slot
from tilegrad.cost.data_types import for_type, relative_rate
from tilegrad.cost.loops import WINDOW_LABELS, Floats, LoopRole, Product, is_convolution, working_steps
from tilegrad.cost.machine import Machine, home_levels
from tilegrad.ops import Family
from tilegrad.ops.core.nest import Nest

_SIDES = (16, 32, 64, 128, 256)
_LARGEST_TILE = (128, 256)  # its FP32 sums take half of a 256 KiB register file
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_MENU = [each for each in itertools.product(_SPLITS, _SIDES, _SIDES) if each[1] * each[2] <= math.prod(_LARGEST_TILE)]
_SPLIT, _ROWS, _COLUMNS = np.array(_MENU, float).T
# Operands loaded for each MAC: one over the side, for a square tile.
_LOADS = (1 / _ROWS + 1 / _COLUMNS) / 2
_LEAST_LOADS = float(_LOADS.min())
# An assumption: with no tile to share them, a MAC also computes two addresses, loads two operands and loops.
_UNTILED_OPERATIONS = 8
_PARTIAL_SUM_BYTES = 8  # written in FP32, and read back


class BlockChoice(NamedTuple):
    cycles: float
    text: str


class Menu:
    """Every way to run some products of one type, as arrays of [product, way]. Calibration scores many at once."""

    def __init__(self, datapath: Datapath, data_type: str, sizes: Floats) -> None:
        """A row of `sizes` is a product's columns, rows, reduced terms and groups."""
        columns, rows, reduced, groups = (sizes[:, role, None] for role in LoopRole)
        rate = math.prod(datapath.array) * relative_rate(datapath, data_type)
        blocks = groups * np.ceil(rows / _ROWS) * np.ceil(columns / _COLUMNS) * _SPLIT
        self.waves = np.ceil(blocks / datapath.count)
        self._term_cycles = self.waves * (_ROWS * _COLUMNS / rate)
        self._terms = np.ceil(reduced / _SPLIT)
        self._summing_cycles = (
            groups
            * rows
            * columns
            * (_SPLIT * (_SPLIT > 1) * _PARTIAL_SUM_BYTES / _gathering_bytes_per_cycle(datapath))
        )
        self._untiled_cycles = sizes.prod(axis=1) / datapath.count * max(_UNTILED_OPERATIONS / datapath.lanes, 1 / rate)

    def cycles(self, efficiency: float | Floats, half_rate_tile: float, prologue: float) -> Floats:
        """The last way is without tiles, on the lanes. An array of efficiencies is a column, one for each product."""
        efficiency = np.minimum(efficiency, 1.0)  # nothing beats the peak rate
        slowdown = (1 + half_rate_tile * _LOADS) / (1 + half_rate_tile * _LEAST_LOADS) / efficiency
        tiled = self._term_cycles * (self._terms + prologue) * slowdown + self._summing_cycles
        return np.hstack([tiled, self._untiled_cycles[:, None] / efficiency])


def _gathering_bytes_per_cycle(datapath: Datapath) -> float:
    """Bytes a cycle into the memory that gathers partial sums."""
    home = datapath.levels[home_levels(datapath)[Slot.OUTPUT]]
    rates = (port.bytes_per_cycle for port in home.ports if (Slot.OUTPUT, Flow.FROM_BELOW) in port.flows)
    return next(rates, math.inf)


def role_sizes(product: Product, extents: tuple[int, ...]) -> list[int]:
    """The sizes of the matrix product that a nest amounts to, by role."""
    steps = list(map(working_steps, product.loops, extents))
    return [math.prod(steps[loop] for loop in loops) for loops in product.by_role]


def speed_figure(product: Product) -> str | None:
    """Which figure gives a product's speed against a matrix product. Libraries have faster algorithms, Winograd's and
    the FFT, for a window that slides one element at a time."""
    if not is_convolution(product.loops):
        return None
    sliding = [index for index_map in product.maps for index in index_map if len(index.terms) > 1]
    dense = all(index.divisor == 1 and all(abs(step) == 1 for _, step in index.terms) for index in sliding)
    has_window = any(loop.label in WINDOW_LABELS and loop.size > 1 for loop in product.loops)
    return "winograd_speed" if dense and has_window else "convolution_speed"


def kernel_kind(family: Family, nest: Nest) -> str:
    """The key of some work under `bandwidth_share`."""
    if family is not Family.PRODUCT:
        return str(family)
    return "convolution" if is_convolution(nest.loops) else "matmul"


@lru_cache(maxsize=1 << 15)
def best_choice(product: Product, machine: Machine, extents: tuple[int, ...]) -> BlockChoice:
    """The fewest cycles; ties go to the fewest splits, then the smallest tile. A convolution is an implicit product."""
    datapath, data_type, blocks = machine.datapath, machine.data_type, machine.datapath.thread_blocks
    assert blocks is not None
    menu = Menu(datapath, data_type, np.array([role_sizes(product, extents)], float))
    figure = speed_figure(product)
    speed = for_type(datapath, getattr(blocks, figure), data_type, 1.0) if figure else 1.0
    (cycles,) = menu.cycles(
        for_type(datapath, datapath.efficiency, data_type, 1.0) * speed,
        for_type(datapath, blocks.half_rate_tile, data_type, 0.0),
        for_type(datapath, blocks.prologue, data_type, 0.0),
    )
    best = int(cycles.argmin())
    if best == len(_MENU):
        return BlockChoice(float(cycles[best]), "on the lanes, without tiles")
    split, rows, columns = _MENU[best]
    parts = f", reduction split {split} ways" if split > 1 else ""
    return BlockChoice(float(cycles[best]), f"{rows} x {columns} tiles{parts} | waves: {int(menu.waves[0, best]):,}")
