"""What an analysis gives back: a summary and tables. Times are whole cycles and intervals are half-open."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from tilegrad.analysis.headlines import headlines
from tilegrad.errors import TilegradError

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tilegrad.analysis.explanation import Explanation
    from tilegrad.analysis.pipeline import Request
    from tilegrad.graph import Graph
    from tilegrad.scheduler import Schedule

_COLUMN_NAMES = {
    "operators": "node op_type phase macs cycles energy_j group",
    "tasks": "task node op_type phase core start_cycle end_cycle macs fused tile sub_tiles loop_nest compute_cycles "
    "energy_j peak_macs_per_cycle",
    "dependencies": "producer consumer",
    "transfers": "transfer tensor link size_bytes start_cycle end_cycle source target phase kind hop streamed task "
    "source_buffer target_buffer",
    "buffers": "buffer tensor role memory offset_bytes size_bytes start_cycle end_cycle region",
    "memories": "memory capacity_bytes peak_bytes offchip",
    "channels": "link bytes_per_cycle",
    "accesses": "task buffer writes",
    "energy": "component kind energy_j",
}
# Each table of a result, with the columns that it has at least.
COLUMNS = {table: tuple(names.split()) for table, names in _COLUMN_NAMES.items()}
TRIAL_COLUMNS = ["change", "latency_cycles", "speedup", "fields", "error"]
STEP_TRIAL_COLUMNS = ["change", "latency_s", "speedup", "peak_memory_bytes", "fits", "settings", "error"]
_TEXT = (
    "node op_type phase group core fused tile loop_nest tensor link source target kind role memory region component "
    "module"
)
_FRACTIONS = (
    "cycles energy_j compute_cycles peak_macs_per_cycle bytes_per_cycle stall_cycles vector_cycles read_cycles "
    "write_cycles"
)
_FLAGS = "streamed offchip writes single_port"
_DTYPES = {
    column: dtype
    for dtype, columns in (("str", _TEXT), ("float64", _FRACTIONS), ("bool", _FLAGS))
    for column in columns.split()
}


def column_dtype(column: str) -> str:
    """A column's name decides its type, in any table."""
    return _DTYPES.get(column, "int64")


def trial_table(rows: list[tuple[object, ...]], columns: list[str]) -> pd.DataFrame:
    """The last column is the error, which is None for a trial that ran."""
    table = pd.DataFrame(rows, columns=columns).astype({"speedup": "float64"})
    return table.assign(error=pd.Series([row[-1] for row in rows], dtype=object))


class Advice(NamedTuple):
    """The attributes of an explanation that take further analyses. One that was not worked out is None."""

    advice: str | None = None
    trials: pd.DataFrame | None = None
    step_trials: pd.DataFrame | None = None


class Saved(NamedTuple):
    """What was worked out from a schedule before the result went to a file."""

    mapping: dict[str, Any] | None = None
    advice: Advice = Advice()


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The cost of one step of a workload on an accelerator.

    >>> import tilegrad as tg
    >>> result = tg.analyze(tg.load_workload("mlp"), tg.load_accelerator("edge_npu"))
    >>> result.summary["latency_cycles"] >= result.summary["lower_bound_cycles"]
    True
    """

    workload: str
    accelerator: str
    summary: Mapping[str, Any]
    operators: pd.DataFrame
    tasks: pd.DataFrame
    dependencies: pd.DataFrame
    transfers: pd.DataFrame
    buffers: pd.DataFrame
    memories: pd.DataFrame
    channels: pd.DataFrame
    accesses: pd.DataFrame
    energy: pd.DataFrame
    notes: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()  # nodes whose results reach no output or state update
    # A result read from a file has neither of these.
    schedule: Schedule | None = None  # for `verify`; its contents may change in any release
    step: Graph | None = None  # the graph that was costed, with the recomputation chosen for a budget
    settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # dimensions, precision, options, version
    trust: str = field(default="", kw_only=True)  # whether this hardware was ever scored against measurements
    _request: Request | None = field(default=None, kw_only=True)
    _saved: Saved = field(default_factory=Saved, kw_only=True)
    _explanations: list[Explanation] = field(default_factory=list, init=False)  # at most one; `save` keeps its advice

    def breakdown(self, by: str = "operator", *, depth: int | None = None) -> pd.DataFrame:
        """The latency and the energy, shared by "operator", "module", "op_type" or "phase". The longest comes first.

        `time_s` and `energy_j` add up to the summary's, and `share` to 1. `depth` keeps that many parts of a module's
        path.

        >>> import tilegrad as tg
        >>> sorted(tg.analyze("mlp", "edge_npu").breakdown("phase").index)
        ['backward', 'forward', 'optimizer']
        """
        from tilegrad.analysis.breakdown import breakdown

        return breakdown(self, by, depth)

    def gantt(self, window: tuple[float, float] | None = None, *, by: str = "phase", find: str = "") -> Figure:
        """A lane for each core and used link. `window` is a range of cycles to show in more detail.

        Bars are coloured `by` "phase", "module" or "op_type". With `find`, those without that text in a name fade.
        """
        from tilegrad.plots.timeline import gantt

        return gantt(self, window, by, find)

    def module_plot(self, module: str = "", *, join_repeats: bool = True) -> Figure:
        """The time, energy and memory of each part of a module, or by default of the model.

        Numbered layers are summed as `layers.*`, unless `join_repeats` is false or `module` names one of them.
        """
        from tilegrad.plots.modules import module_plot

        return module_plot(self, module, join_repeats)

    def memory_plot(self, memory: str | None = None, window: tuple[float, float] | None = None) -> Figure:
        """Bytes live in one memory over time, stacked by role. The off-chip memory is the default."""
        from tilegrad.plots.memory import memory_plot

        return memory_plot(self, memory, window)

    def address_map(self, memory: str | None = None, window: tuple[float, float] | None = None) -> Figure:
        """Each buffer of one memory over its cycles and addresses, by role. The off-chip memory is the default."""
        from tilegrad.plots.addresses import address_map

        return address_map(self, memory, window)

    def live_at(self, cycle: float | None = None, memory: str | None = None) -> pd.DataFrame:
        """The buffers live at a cycle, largest first. The defaults are the off-chip memory and its fullest cycle."""
        from tilegrad.analysis.occupancy import live_at

        return live_at(self, cycle, memory)

    def explain(self) -> Explanation:
        """What bounds the step, its critical path, and the changes that would help most."""
        from tilegrad.analysis.explanation import Explanation

        if not self._explanations:
            self._explanations.append(Explanation(self, self._saved.advice))
        return self._explanations[0]

    def roofline(self) -> Figure:
        """A point for each group with MACs, under the roofs of compute and off-chip bandwidth."""
        from tilegrad.plots.rooflines import roofline

        return roofline(self)

    def energy_plot(self) -> Figure:
        """The energy of each core, memory and link."""
        from tilegrad.plots.energy import energy_plot

        return energy_plot(self)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML file that opens offline."""
        from tilegrad.plots.report import write_report

        return write_report(self, path)

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the tasks and transfers as a Chrome trace, for Perfetto."""
        from tilegrad.analysis.exports import write_trace

        return write_trace(self, path)

    def save_tables(self, folder: str | os.PathLike[str], format: str = "csv") -> list[Path]:
        """Write the summary and each table to a folder, as "csv" or "parquet"."""
        from tilegrad.analysis.exports import write_tables

        return write_tables(self, folder, format)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the summary, tables and mapping to one file, which `tilegrad.load_result` reads."""
        from tilegrad.analysis.storage import save_result

        return save_result(self, path)

    @property
    def mapping(self) -> dict[str, Any]:
        """The chosen cores, splits and groups. Edit it or save it, and pass it back as `analyze(mapping=...)`."""
        from tilegrad.search.mapping import exported

        if self.schedule is not None:
            return exported(self.schedule.tiling, self.step or self.schedule.tiling.graph)
        if self._saved.mapping is None:
            raise TilegradError(f"{self.title} has its tables but no mapping. Analyse the step again.")
        return deepcopy(self._saved.mapping)

    @property
    def title(self) -> str:
        return f"{self.workload} on {self.accelerator}"

    def headlines(self) -> list[tuple[str, str, str]]:
        """The summary for people: a label, a figure and its context."""
        has_static_power = bool(self.energy.energy_j[self.energy.kind == "static"].any())
        return headlines(self.summary, len(self.tasks), self.settings.get("micro_batches", 1), has_static_power)

    def __str__(self) -> str:
        lines = [self.title, *(f"  {label:<19}{figure:>17}  {context}" for label, figure, context in self.headlines())]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        return f"<Result {self.title}: {', '.join(figure for _, figure, _ in self.headlines()[:3])}>"

    def _repr_html_(self) -> str:
        from tilegrad.plots.summary import summary_html

        return summary_html(self)


def measured_advice(result: Result) -> Advice:
    """What is known of the advice. It takes several analyses, so this never works any out."""
    return result._explanations[0].measured() if result._explanations else result._saved.advice


def require_result(caller: str, result: object) -> None:
    if not isinstance(result, Result):
        raise TilegradError(f"{caller} takes what tilegrad.analyze returns, not a {type(result).__name__}.")
