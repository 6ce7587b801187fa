"""`verify`: runs a result's schedule, with the times and offsets that its tables state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tilegrad.arguments import checked_integer
from tilegrad.backend.feeding import Batch, bind, micro_batches_of
from tilegrad.checks.replay import Difference, Residence, Timetable, compare, replay, starting_values
from tilegrad.errors import TilegradError, listing
from tilegrad.formatting import format_bytes
from tilegrad.graph import Array, Graph
from tilegrad.results.tables import Tables, require_result
from tilegrad.scheduler import Schedule
from tilegrad.training import micro_batch_name

MAX_REPLAY_BYTES = 4 << 30
MAX_REPLAY_STEPS = 5_000_000


@dataclass(frozen=True)
class Verification:
    """`max_error` is the largest difference in any stored tensor, as a share of that tensor's largest value."""

    ok: bool
    max_error: float
    task: int | None  # the first that differs
    message: str
    unproven: tuple[str, ...] = ()  # tensors with NaN in both runs

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


def verify(result: Tables, batch: Batch | Sequence[Batch] | None = None, *, seed: int = 0) -> Verification:
    """Run the schedule itself and compare every tensor that it stores with the untiled graph.

    Inputs and weights that are not given or stored get seeded values.

    >>> import tilegrad as tg
    >>> tg.verify(tg.analyze(tg.load_workload("mlp"), tg.load_accelerator("edge_npu"))).ok
    True
    """
    schedule = _runnable(result)
    seed = checked_integer("seed", seed, 0)
    values = starting_values(schedule.tiling, _checked_batch(result, schedule.tiling.graph, batch), seed)
    timing = _timing(result)
    replayed = replay(schedule, timing, values)
    differences = list(compare(schedule, replayed, values))
    max_error = max((each.error for each in differences), default=0.0)
    if wrong := [each for each in differences if each.error > each.allowed]:
        first = min(wrong, key=lambda each: _when(each, timing, replayed.disturbed))
        task, core = first.task, schedule.tiling.accelerator.cores[first.task.tile.core]
        fault = _fault(first, replayed.disturbed)
        message = f"Task {task.tile.task} ({task.group.main.source} on {core.name}) {fault}, in '{first.tensor}'."
        return Verification(False, max_error, task.tile.task, message)
    message = f"All {len(schedule.tasks):,} tasks match the untiled run; the largest error is {max_error:.2g}."
    if unproven := list(dict.fromkeys(each.tensor for each in differences if each.unproven)):
        message += f" Both runs have NaN in {listing(unproven, 3)}, which proves nothing there; try another batch."
    return Verification(True, max_error, None, message, tuple(unproven))


def _fault(difference: Difference, disturbed: set[int]) -> str:
    if difference.lost:
        return "has a result that is not in off-chip memory at the end"
    if difference.task.tile.task in disturbed:
        return "has a buffer that is overwritten or freed while it runs"
    if np.isinf(difference.error):
        return "reads poison or gives the wrong integers"
    return f"is off by {difference.error:.3g}"


def _when(difference: Difference, timing: Timetable, disturbed: set[int]) -> tuple[bool, float, int]:
    """A task that reads the wrong bytes goes wrong as it starts; a disturbed one, just before it ends."""
    number = difference.task.tile.task
    start_cycle, end_cycle = timing.tasks.get(number, (-1, -1))
    return difference.lost, end_cycle - 0.5 if number in disturbed else start_cycle, number


def _runnable(result: Tables) -> Schedule:
    require_result("verify", result)
    schedule = result.schedule
    if not isinstance(schedule, Schedule):
        raise TilegradError(
            "A result read from a file has its tables but no graph. Analyse the step again to verify it."
        )
    tensors = schedule.tiling.graph.tensors.values()
    # The arenas, what the tasks wrote, and the addresses and float64 copies of a few tensors at a time.
    needed_bytes = int(result.memories.peak_bytes.sum()) + 64 * max((tensor.size for tensor in tensors), default=0)
    needed_bytes += sum(tensor.size_bytes for tensor in tensors if tensor.name not in schedule.tiling.views.nodes)
    if needed_bytes > MAX_REPLAY_BYTES:
        raise TilegradError(
            f"Replaying {result.title} would need about {format_bytes(needed_bytes)} of memory; the limit is "
            f"{format_bytes(MAX_REPLAY_BYTES)}. Verify a smaller batch or fewer layers."
        )
    if (steps := sum(task.blocking.steps for task in schedule.tasks)) > MAX_REPLAY_STEPS:
        raise TilegradError(
            f"Replaying {result.title} would run {steps:,} sub-tiles; the limit is {MAX_REPLAY_STEPS:,}. "
            "Verify a smaller batch or fewer layers."
        )
    return schedule


def _checked_batch(result: Tables, graph: Graph, batch: Batch | Sequence[Batch] | None) -> dict[str, Array]:
    """Stored tensors may be given too. A step that accumulates takes a list of micro-batches, or one for them all."""
    if batch is None:
        return {}
    step = result.step or graph
    batches = [batch] * step.micro_batches if isinstance(batch, Mapping) else micro_batches_of(batch)
    if len(batches) != step.micro_batches:
        raise TilegradError(
            f"{step.name} was costed with accumulate={step.micro_batches}, not {len(batches)}. "
            "Give that many micro-batches, or one dictionary for them all."
        )
    given = {}
    for number, each in enumerate(batches):
        bound, arrays = bind(step, each, overrides=True)
        if bound.dims != step.dims:
            raise TilegradError(
                f"The batch has the dimensions {dict(bound.dims)}, but the schedule is for {dict(step.dims)}. "
                "Analyse the step with the batch's dimensions."
            )
        for name, array in arrays.items():
            key = name if name in graph.tensors else micro_batch_name(name, number)
            given[key] = array.astype(step.tensors[name].dtype)
    return given


def _timing(result: Tables) -> Timetable:
    def spans(table: pd.DataFrame, key: str) -> dict[int, tuple[int, int]]:
        joined = table.groupby(key).agg({"start_cycle": "min", "end_cycle": "max"})
        return dict(zip(joined.index.tolist(), map(tuple, joined.to_numpy().tolist()), strict=True))

    rows = result.buffers[["buffer", *Residence._fields]].itertuples(index=False)
    placements = {buffer: Residence(*place) for buffer, *place in rows}
    return Timetable(spans(result.tasks, "task"), spans(result.transfers, "transfer"), placements)
