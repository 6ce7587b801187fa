"""What an analysis gives back: a summary and tables. Times are whole cycles and intervals are half-open."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from tilegrad.errors import TilegradError
from tilegrad.formatting import format_bytes, format_joules, format_seconds, format_si

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tilegrad.analysis.explanation import Explanation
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
_TEXT = "node op_type phase group core fused tile loop_nest tensor link source target kind role memory region component"
_FRACTIONS = "cycles energy_j compute_cycles peak_macs_per_cycle bytes_per_cycle stall_cycles read_cycles write_cycles"
_FLAGS = "streamed offchip writes single_port"
_DTYPES = {
    column: dtype
    for dtype, columns in (("str", _TEXT), ("float64", _FRACTIONS), ("bool", _FLAGS))
    for column in columns.split()
}


def column_dtype(column: str) -> str:
    """A column's name decides its type, in any table."""
    return _DTYPES.get(column, "int64")


class Saved(NamedTuple):
    """What was worked out from a schedule before the result went to a file."""

    mapping: dict[str, Any] | None = None
    advice: tuple[str, pd.DataFrame] | None = None  # with the trials that it rests on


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
    _saved: Saved = field(default_factory=Saved, kw_only=True)
    _explanations: list[Explanation] = field(default_factory=list, init=False)  # the last, whose advice `save` keeps

    def gantt(self, window: tuple[float, float] | None = None) -> Figure:
        """A lane for each core and used link. `window` is a range of cycles to show in more detail."""
        from tilegrad.plots.timeline import gantt

        return gantt(self, window)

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
        """What bounds the step, its critical path, and the hardware change that would help most."""
        from tilegrad.analysis.explanation import Explanation

        explanation = Explanation(self)
        if measured := measured_advice(self):
            explanation.advice, explanation.trials = measured
        self._explanations[:] = [explanation]
        return explanation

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
        from tilegrad.analysis.mapping import exported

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
        summary = self.summary
        cycles = f"{summary['latency_cycles']:,} cycles at {format_si(summary['clock_hz'], 'Hz')}"
        capacity = f"{format_bytes(summary['offchip_capacity_bytes'])} off chip"
        excess = format_bytes(summary["peak_memory_bytes"] - summary["offchip_capacity_bytes"])
        return [
            ("Latency", format_seconds(summary["latency_s"]), f"{cycles}; bound {summary['lower_bound_cycles']:,}"),
            ("Energy", format_joules(summary["energy_j"]), "one step"),
            (
                "Peak memory",
                format_bytes(summary["peak_memory_bytes"]),
                f"of {capacity}" if summary["fits"] else f"DOES NOT FIT: {excess} more than the {capacity}",
            ),
            ("Saved for backward", format_bytes(summary["saved_for_backward_bytes"]), "parameters aside"),
            ("Off-chip traffic", format_bytes(summary["offchip_bytes"]), "read and written"),
            ("Work", format_si(summary["macs"], "MAC"), f"in {len(self.tasks):,} tasks"),
            ("Parameters", f"{summary['parameters']:,}", f"{summary['trainable_parameters']:,} trainable"),
        ]

    def __str__(self) -> str:
        lines = [self.title, *(f"  {label:<19}{figure:>13}  {context}" for label, figure, context in self.headlines())]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        return f"<Result {self.title}: {', '.join(figure for _, figure, _ in self.headlines()[:3])}>"

    def _repr_html_(self) -> str:
        from tilegrad.plots.summary import summary_html

        return summary_html(self)


def measured_advice(result: Result) -> tuple[str, pd.DataFrame] | None:
    """The advice and its trials, if they are known. They take several analyses, so this never works them out."""
    for explanation in result._explanations if result.schedule is not None else ():
        if "trials" in vars(explanation):
            return explanation.advice, explanation.trials
    return result._saved.advice


def require_result(caller: str, result: object) -> None:
    if not isinstance(result, Result):
        raise TilegradError(f"{caller} takes what tilegrad.analyze returns, not a {type(result).__name__}.")
