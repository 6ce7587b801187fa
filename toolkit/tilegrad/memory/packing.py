"""Offsets for buffers whose lifetimes are all known."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tilegrad.errors import TilegradError, require_choice
from tilegrad.graph import Array
from tilegrad.memory.backtracking import MOST_BUFFERS, improve
from tilegrad.memory.baselines import BASELINES
from tilegrad.memory.problem import Problem, in_sections
from tilegrad.memory.skyline import fill_skyline

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

PLANNERS = ("skyline", *BASELINES)
MAX_ARENA_BYTES = 1 << 60  # leaves room for sums of heights in 64 bits
_QUICK_WORK_PER_BUFFER = 1_000
_THOROUGH_WORK = 60_000_000
_THOROUGH_WORK_PER_BUFFER = 400_000  # a handful of buffers has few packings to try


def pack(
    lower: ArrayLike,
    upper: ArrayLike,
    size: ArrayLike,
    effort: str = "quick",
    *,
    alignment: int = 1,
    planner: str = "skyline",
) -> Array:
    """An offset for each buffer, such that no two that are live together overlap and the arena is low.

    A buffer lives on [lower, upper). Offsets are multiples of `alignment`; a buffer with no bytes or no lifetime
    gets 0. `effort` is "quick" or "thorough". `planner` may name a baseline instead: "bump", "first_fit" or
    "largest_first".

    >>> import tilegrad as tg
    >>> tg.pack(lower=[0, 0, 2], upper=[4, 2, 4], size=[8, 4, 4]).tolist()
    [0, 8, 8]
    """
    require_choice("effort", effort, ("quick", "thorough"))
    require_choice("planner", planner, PLANNERS)
    if planner in BASELINES and effort != "quick":
        raise TilegradError(f"planner={planner!r} is one fixed pass. Leave out effort={effort!r}, or the planner.")
    lower, upper, size = _checked(lower, upper, size, alignment)
    offsets: Array = np.zeros(len(size), np.int64)
    real = (size > 0) & (lower < upper)
    if real.any():
        buffers = lower[real], upper[real], size[real]
        offsets[real] = BASELINES[planner](*buffers) if planner in BASELINES else _plan(in_sections(*buffers), effort)
    return offsets


def _plan(whole: Problem, effort: str) -> Array:
    # Buffers that meet all the others can be stacked at the bottom at no loss.
    stacked = (whole.first == 0) & (whole.stop == len(whole.load))
    offsets: Array = np.cumsum(whole.size * stacked) - whole.size
    if stacked.all():
        return offsets
    floor, rest = int(whole.size[stacked].sum()), whole.subset(~stacked)
    bound, count = rest.max_live, len(rest.size)

    passes = (fill_skyline(rest, order) for order in _orders(rest))
    best = next(passes)
    while rest.height(best) > bound + whole.max_live // 1000 and (another := next(passes, None)) is not None:
        best = min(best, another, key=rest.height)
    if count <= MOST_BUFFERS:
        best = improve(rest, best, bound + whole.max_live // 50, _QUICK_WORK_PER_BUFFER * count)
        if effort == "thorough":
            best = improve(rest, best, bound, min(_THOROUGH_WORK, _THOROUGH_WORK_PER_BUFFER * count))
    elif effort == "thorough":
        best = min([best, *passes], key=rest.height)
    offsets[~stacked] = best + floor
    return offsets


def _orders(problem: Problem) -> Iterator[Array]:
    """Longest first, largest area first, earliest start first and latest end first."""
    length = problem.stop - problem.first
    yield np.lexsort((-problem.size, -length))
    yield np.argsort(-length * problem.size.astype(float), kind="stable")
    yield np.lexsort((-problem.size, -length, problem.first))
    yield np.lexsort((-problem.size, -length, -problem.stop))


def _checked(lower: ArrayLike, upper: ArrayLike, size: ArrayLike, alignment: int) -> tuple[Array, Array, Array]:
    """The three columns as int64, with the sizes rounded up to the alignment."""
    if (
        isinstance(alignment, bool)
        or not isinstance(alignment, int | np.integer)
        or not 0 < alignment < MAX_ARENA_BYTES
    ):
        raise TilegradError(f"alignment={alignment!r} must be a whole number of bytes, from 1 to below 2**60.")
    lows, highs, sizes = _whole_numbers("lower", lower), _whole_numbers("upper", upper), _whole_numbers("size", size)
    if not len(lows) == len(highs) == len(sizes):
        raise TilegradError(
            f"lower, upper and size have {len(lows):,}, {len(highs):,} and {len(sizes):,} entries. "
            "Give one of each for every buffer."
        )
    if (sizes < 0).any():
        at = int((sizes < 0).argmax())
        raise TilegradError(f"size[{at}] is {sizes[at]:,}. A size must be 0 or more.")
    if (highs < lows).any():
        at = int((highs < lows).argmax())
        raise TilegradError(
            f"upper[{at}] is {highs[at]:,}, before lower[{at}], which is {lows[at]:,}. "
            "A buffer lives on [lower, upper): check the order of the arguments."
        )
    units = -(-sizes // int(alignment))
    if (total := units.sum(dtype=float) * int(alignment)) > MAX_ARENA_BYTES:
        raise TilegradError(f"size adds up to {total:.3g}, and the limit is 2**60. Give it in a larger unit.")
    return lows, highs, units * int(alignment)


def _whole_numbers(argument: str, values: ArrayLike) -> Array:
    advice = f"{argument} must be a flat list or array of 64-bit whole numbers, one for each buffer"
    try:
        array = np.asarray(values)
        if array.dtype == object and array.ndim == 1:
            array = np.asarray(array.tolist())
    except (TypeError, ValueError) as error:
        raise TilegradError(f"{advice}; its entries differ in shape.") from error
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TilegradError(f"{advice}; it has shape {array.shape} and type {array.dtype}.")
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    if (whole != array).any():
        at = int((whole != array).argmax())
        raise TilegradError(f"{argument}[{at}] is {array[at]}, but {advice}.")
    return whole
