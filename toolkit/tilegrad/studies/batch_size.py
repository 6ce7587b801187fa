"""Finds the largest batch that fits. The peak is close to linear in the batch, so few analyses are needed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from tilegrad.accelerator import AcceleratorSource, load_accelerator
from tilegrad.analysis.options import size_bytes
from tilegrad.analysis.pipeline import analyze, require_analyze_options
from tilegrad.errors import TilegradError, TilegradWarning, nearest
from tilegrad.search.budget import BudgetError
from tilegrad.workloads.loading import WorkloadSource, load_workload

_MAX_GROWTH = 64  # small batches stay on chip, so their slope says little
_MAX_SIZE = 1 << 40


def largest_batch(
    workload: WorkloadSource,
    accelerator: AcceleratorSource,
    *,
    dim: str = "batch",
    limit: float | str | None = None,
    dims: Mapping[str, int] | None = None,
    **options: Any,
) -> int:
    """The size of `dim` at which the peak of off-chip memory is within `limit`, and with one more is not.

    `limit`, in bytes or as text, defaults to the off-chip capacity. `dims` binds the other dimensions, and `options`
    go to `analyze`. A size that misses a `memory_budget`, or that the model itself cannot take, does not fit.

    >>> import tilegrad as tg
    >>> batch = tg.largest_batch("mlp", "edge_npu", limit="8 MiB")
    >>> steps = (tg.load_workload("mlp", {"batch": size}) for size in (batch, batch + 1))
    >>> [tg.analyze(step, "edge_npu").summary["peak_memory_bytes"] <= 8 * 2**20 for step in steps]
    [True, False]
    """
    chip = load_accelerator(accelerator)
    limit_bytes = chip.offchip.capacity_bytes if limit is None else size_bytes("limit", limit)
    _check_dimensions(dim, dims)
    require_analyze_options("largest_batch", options)
    smallest = load_workload(workload, {**(dims or {}), dim: 1})
    if dim not in smallest.dims:
        raise TilegradError(f"{smallest.name} has no dimension '{dim}'. {nearest(dim, smallest.dims)}")

    def peak_bytes(size: int) -> int | None:
        try:
            step = smallest if size == 1 else load_workload(smallest, {dim: size})
        except TilegradError:  # such as a sequence longer than the table of positions
            return None
        try:
            return int(analyze(step, chip, **options).summary["peak_memory_bytes"])
        except BudgetError:
            if size == 1:
                raise
            return None

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TilegradWarning)  # sizes that do not fit are tried on purpose
        first = peak_bytes(1) or 0
        if first > limit_bytes:
            raise TilegradError(
                f"Not even {dim}=1 of {smallest.name} fits on {chip.name}: it needs {first:,} B, which is "
                f"{first - limit_bytes:,} B more than the limit of {limit_bytes:,} B. "
                "Use half precision, fewer trainable weights, a leaner optimizer or a memory_budget."
            )
        found = _search(peak_bytes, first, limit_bytes)
    if found >= _MAX_SIZE:
        raise TilegradError(f"{smallest.name} still fits at {dim}={found:,}. Name a dimension that its memory follows.")
    return found


def _check_dimensions(dim: object, dims: object) -> None:
    if not isinstance(dim, str):
        raise TilegradError(f"dim={dim!r} is not a name. Give one such as 'batch'.")
    if dims is not None and (not isinstance(dims, Mapping) or dim in dims):
        raise TilegradError(f"dims={dims!r} must be a dictionary of the dimensions other than '{dim}'.")


def _search(peak_bytes: Callable[[int], int | None], first_bytes: int, limit_bytes: int) -> int:
    """Secants through the last two peaks, kept inside the bracket. Where they stall, bisection takes over."""
    low, high = 1, _MAX_SIZE + 1
    points, widths = [(1, first_bytes)], list[int]()
    while high - low > 1:
        (before, before_bytes), (last, last_bytes) = points[-2:][0], points[-1]
        slope = (last_bytes - before_bytes) / (last - before) if last != before else 0
        guess = last + int((limit_bytes - last_bytes) // slope) if slope > 0 else None
        if high > _MAX_SIZE:
            guess = min(low * _MAX_GROWTH, _MAX_SIZE if guess is None else guess)
            guess = max(guess, low + 2 ** max(0, len(points) - 5))  # gallops if the secants keep falling short
        else:
            widths.append(high - low)
            stalled = len(widths) > 3 and 2 * widths[-1] > widths[-4]
            if guess is None or stalled or not low - 1 <= guess <= high or last not in (low, high):
                guess = (low + high) // 2
        size = min(max(guess, low + 1), high - 1)
        peak = peak_bytes(size)
        if peak is not None:
            points.append((size, peak))
        low, high = (size, high) if peak is not None and peak <= limit_bytes else (low, size)
    return low
