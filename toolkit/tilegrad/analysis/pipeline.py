"""`analyze`, and its two stages."""

from __future__ import annotations

import gc
import inspect
import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tilegrad.accelerator import Accelerator, AcceleratorSource, load_accelerator
from tilegrad.accelerator.description import described_parts
from tilegrad.analysis.options import size_bytes, updates_early
from tilegrad.analysis.result import Result
from tilegrad.analysis.tables import tabulate
from tilegrad.analysis.trust import trust
from tilegrad.arguments import checked_flag, checked_integer
from tilegrad.errors import TilegradError, TilegradWarning, listing, nearest, require_choice
from tilegrad.files.stored import this_release
from tilegrad.formatting import format_bytes
from tilegrad.graph import Graph, Phase
from tilegrad.scheduler import Schedule, schedule_tiles
from tilegrad.search.budget import Planned, within_budget
from tilegrad.search.mapping import MappingSource, exported, read_mapping, with_mapping
from tilegrad.search.strategies import OBJECTIVES, Search
from tilegrad.tiler import Strategy, Tiling, tile_graph
from tilegrad.training import unroll_micro_batches
from tilegrad.workloads.loading import WorkloadSource, load_workload

_Answer = TypeVar("_Answer")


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
    graph = _without_collecting(lambda: load_workload(step))
    request = Request(graph, load_accelerator(chip), fusion, budget, mapping, effort, objective, updates, seed)
    return _warned(request.run(progress))


@dataclass(frozen=True)
class Request:
    """The arguments of `analyze`, loaded. A result keeps its own, so that advice can vary one at a time."""

    step: Graph
    chip: Accelerator
    fusion: str = "auto"
    memory_budget: int | None = None
    mapping: MappingSource | None = None
    effort: str = "quick"
    objective: str = "latency"
    updates: str = "auto"
    seed: int = 0

    def run(self, progress: bool = False) -> Result:
        """Findings go to the result's notes, with no warning."""
        return _without_collecting(lambda: self._run(progress))

    def _run(self, progress: bool) -> Result:
        graph, strategy = _with_strategy(self.step, self.chip, self.fusion, self.mapping, self.updates)

        def plan(graph: Graph) -> Search:
            search = Search(unroll_micro_batches(graph), self.chip, strategy, self.objective)
            search.quick()
            return search

        budget = self.memory_budget
        planned = Planned(graph, plan(graph)) if budget is None else within_budget(graph, budget, plan, strategy)
        if self.effort == "thorough":
            planned.search.thorough(self.seed, budget, progress)
        # The file or the dictionary may change before advice is asked for.
        mapping = None if self.mapping is None else deepcopy(read_mapping(self.mapping).document.data)
        return _result(planned.search.best, planned.step, replace(self, mapping=mapping), planned.notes)

    def settings(self) -> dict[str, Any]:
        """What was analysed, for people."""
        step = self.step
        updates = dict.fromkeys(node.op_type for node in reversed(step.nodes) if node.phase is Phase.OPTIMIZER)
        options = {key: getattr(self, key) for key in ("fusion", "memory_budget", "effort", "objective", "updates")}
        return {
            **{f"dims.{name}": size for name, size in step.dims.items()},
            "inputs": listing(f"{name} {list(step.tensors[name].shape)}" for name in step.inputs),
            "micro_batches": step.micro_batches,
            "precision": step.precision,
            "optimizer_operators": listing(updates, 4) or None,
            "hardware": ". ".join(f"{names}: {text}" for names, text in described_parts(self.chip)[:12]),
            **options,
            "mapping": "given" if self.mapping else None,
            "seed": self.seed,
            "version": this_release(),
        }


def _without_collecting(work: Callable[[], _Answer]) -> _Answer:
    """An analysis makes millions of small objects and few cycles, so looking for cycles would take a third of it.

    This is no context manager, as an interrupt could fall between that and its cleanup.
    """
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        return work()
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
    return replace(tile_graph(unroll_micro_batches(graph), accelerator, strategy), step=graph)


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
    step = tiles.step or tiles.graph
    mapping = exported(tiles, step) if tiles.strategy.pins else None
    request = Request(step, tiles.accelerator, tiles.strategy.fusion, mapping=mapping)
    return _warned(_result(schedule_tiles(tiles), step, request))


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


def _result(schedule: Schedule, step: Graph, request: Request, notes: tuple[str, ...] = ()) -> Result:
    result = tabulate(schedule, step)
    if not result.summary["fits"]:
        peak, capacity = result.summary["peak_memory_bytes"], result.summary["offchip_capacity_bytes"]
        misfit = (
            f"{result.title} does not fit: it needs {format_bytes(peak)} of off-chip memory, which is "
            f"{format_bytes(peak - capacity)} ({peak - capacity:,} B) more than the {format_bytes(capacity)} there is."
        )
        notes = (misfit, *notes)
    settings, notes = request.settings(), (*notes, *result.notes)
    return replace(result, notes=notes, settings=settings, trust=trust(request.chip), _request=request)


def _warned(result: Result) -> Result:
    if not result.summary["fits"]:
        warnings.warn(result.notes[0], TilegradWarning, stacklevel=3)
    return result
