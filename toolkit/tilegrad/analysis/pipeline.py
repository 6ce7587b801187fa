"""`analyze`, and its two stages."""

from __future__ import annotations

import gc
import inspect
import warnings
from collections.abc import Iterable
from dataclasses import replace

from tilegrad.accelerator import Accelerator, AcceleratorSource, load_accelerator
from tilegrad.analysis.budget import Planned, within_budget
from tilegrad.analysis.mapping import MappingSource, with_mapping
from tilegrad.analysis.options import size_bytes, updates_early
from tilegrad.analysis.result import Result
from tilegrad.analysis.search import OBJECTIVES, Search
from tilegrad.analysis.tables import tabulate
from tilegrad.analysis.workloads import WorkloadSource, load_workload
from tilegrad.arguments import checked_flag, checked_integer
from tilegrad.errors import TilegradError, TilegradWarning, nearest, require_choice
from tilegrad.formatting import format_bytes
from tilegrad.graph import Graph
from tilegrad.scheduler import Schedule, schedule_tiles
from tilegrad.tiler import Strategy, Tiling, tile_graph
from tilegrad.training import unroll_micro_batches


def analyze(
    step: WorkloadSource,
    chip: AcceleratorSource,
    fusion: str = "auto",
    memory_budget: float | str | None = None,
    mapping: MappingSource | None = None,
    effort: str = "quick",
    *,
    objective: str = "latency",
    updates: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """What one step costs on an accelerator. A forward-only graph is costed as inference.

    `memory_budget`, in bytes or as text, bounds the peak of off-chip memory; recomputation meets it, and
    `result.step` is the graph that does so. `mapping` pins cores, splits or groups. `effort="thorough"` searches
    further, from `seed`, for the least `objective`: "latency", "energy" or "edp", their product. `updates` is "early"
    to update each weight as soon as its gradient is complete, "late" to wait for the whole backward pass, or "auto"
    for as early as the step allows.

    >>> import tilegrad as tg
    >>> result = tg.analyze(tg.load_workload("mlp"), tg.load_accelerator("edge_npu"))
    >>> result.summary["fits"]
    True
    """
    require_choice("effort", effort, ("quick", "thorough"))
    require_choice("objective", objective, OBJECTIVES)
    seed, progress = checked_integer("seed", seed), checked_flag("progress", progress)
    budget = None if memory_budget is None else size_bytes("memory_budget", memory_budget)
    # An analysis makes millions of small objects and few cycles, so looking for cycles would take a third of it. The
    # pause is no context manager, as an interrupt could fall between that and its cleanup.
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        graph, accelerator = load_workload(step), load_accelerator(chip)
        graph, strategy = _with_strategy(graph, accelerator, fusion, mapping, updates)

        def plan(graph: Graph) -> Search:
            search = Search(unroll_micro_batches(graph), accelerator, strategy, objective)
            search.quick()
            return search

        planned = Planned(graph, plan(graph)) if budget is None else within_budget(graph, budget, plan, strategy)
        if effort == "thorough":
            planned.search.thorough(seed, budget, progress)
        return _result(planned.search.best, planned.step)
    finally:
        if was_collecting:
            gc.enable()


def tile(
    step: WorkloadSource, chip: AcceleratorSource, fusion: str = "auto", mapping: MappingSource | None = None
) -> Tiling:
    """The first stage of `analyze`: fused groups, their tiles on cores, and what each tile depends on.

    >>> import tilegrad as tg
    >>> tg.tile(tg.load_workload("mlp"), tg.load_accelerator("edge_npu")).tiles.columns[:3].tolist()
    ['task', 'node', 'fused']
    """
    graph, accelerator = load_workload(step), load_accelerator(chip)
    graph, strategy = _with_strategy(graph, accelerator, fusion, mapping, "auto")
    return tile_graph(unroll_micro_batches(graph), accelerator, strategy)


def schedule(tiles: Tiling, chip: AcceleratorSource | None = None) -> Result:
    """The second stage of `analyze`: times, transfers and addresses.

    >>> import tilegrad as tg
    >>> chip = tg.load_accelerator("edge_npu")
    >>> tg.audit(tg.schedule(tg.tile(tg.load_workload("mlp"), chip), chip))
    []
    """
    if not isinstance(tiles, Tiling):
        raise TilegradError(f"schedule takes what tilegrad.tile returns, not a {type(tiles).__name__}.")
    if chip is not None and load_accelerator(chip) != tiles.accelerator:
        raise TilegradError(
            f"These tiles were cut for {tiles.accelerator.name} as it was. Call tile with the new chip."
        )
    return _result(schedule_tiles(tiles), tiles.graph)


def require_analyze_options(caller: str, names: Iterable[str], withheld: tuple[str, ...] = ()) -> None:
    """Refuse, before any work, a keyword that `caller` cannot pass on to `analyze`."""
    known = [name for name in list(inspect.signature(analyze).parameters)[2:] if name not in withheld]
    for name in names:
        if name not in known:
            raise TilegradError(f"{caller} has no option {name!r}. {nearest(name, known)}")


def _with_strategy(
    step: Graph, chip: Accelerator, fusion: str, mapping: MappingSource | None, updates: str
) -> tuple[Graph, Strategy]:
    require_choice("fusion", fusion, ("auto", "off"))
    strategy = Strategy(fusion, updates_early(step, updates))
    return (step, strategy) if mapping is None else with_mapping(step, chip, strategy, mapping)


def _result(schedule: Schedule, step: Graph) -> Result:
    result = replace(tabulate(schedule), step=step)
    if result.summary["fits"]:
        return result
    peak, capacity = result.summary["peak_memory_bytes"], result.summary["offchip_capacity_bytes"]
    finding = (
        f"{result.title} does not fit: it needs {format_bytes(peak)} of off-chip memory, which is "
        f"{format_bytes(peak - capacity)} ({peak - capacity:,} B) more than the {format_bytes(capacity)} there is."
    )
    warnings.warn(finding, TilegradWarning, stacklevel=3)
    return replace(result, notes=(finding, *result.notes))
