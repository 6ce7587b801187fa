"""Look inside a memory: where each buffer lies, and what is live at a cycle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import ipywidgets as widgets
import pandas as pd

from tilegrad.analysis.result import Result
from tilegrad.formatting import format_bytes, format_seconds
from tilegrad.plots.markup import table_html
from tilegrad.plots.memory import cursor
from tilegrad.plots.summary import saved_summary_html
from tilegrad.plots.tradeoffs import peak_plot
from tilegrad.results.occupancy import fullest_cycle
from tilegrad.widgets.choosing import ResultChoice
from tilegrad.widgets.figures import FigureView, window_of
from tilegrad.widgets.saved import Content
from tilegrad.widgets.view import LABEL_STYLE, View, button, wrapping_row

_BUFFERS_SHOWN = 10


class MemoryView(View):
    """The address map of a result, refined on zoom, and the table `live` of what is live at a cycle.

    Given several results by label, it compares their peaks too, and `choice` picks the one to look inside.

    >>> import tilegrad as tg
    >>> view = MemoryView(tg.analyze("mlp", "edge_npu"))
    >>> view.cycle.value = 0
    >>> "activation" in set(view.live.role)
    False
    """

    def __init__(self, results: Result | Mapping[str, Result]) -> None:
        self._choices = ResultChoice("MemoryView", self._show_memory, self._show_memory)
        self._choices.offer(results)
        self.choice, self.memory_choice = self._choices.step, self._choices.memory
        self.cycle = widgets.IntSlider(
            description="Cycle", continuous_update=False, readout_format=",d", style=LABEL_STYLE, layout={"flex": "1"}
        )
        self.button = button("Go to the peak")
        self.peaks, self.map, self.table = FigureView(), FigureView(), widgets.HTML()
        choices, slider = wrapping_row(self.choice, self.memory_choice), widgets.HBox([self.cycle, self.button])
        super().__init__([self.peaks, choices, self.map, slider, self.table])
        self.show(results)
        self.map.on_zoom = self._refine
        self.cycle.observe(self._show_cycle, "value")
        self.button.on_click(self._go_to_peak)

    @property
    def results(self) -> dict[str, Result]:
        return self._choices.results

    @property
    def result(self) -> Result:
        return self._choices.result

    def show(self, results: Result | Mapping[str, Result]) -> None:
        """Show other results in the same figures."""
        self._choices.offer(results)
        self.peaks.show(peak_plot(self.results) if len(self.results) > 1 else None)
        self._show_memory()

    def content(self) -> Content:
        return Content(saved_summary_html(self.result), (self.peaks.figure, self.map.figure))

    def _show_memory(self) -> None:
        self._refine(None)
        self.cycle.max = max(self.result.summary["latency_cycles"] - 1, 0)
        self._go_to_peak()
        self._show_cycle()

    def _go_to_peak(self, _button: object = None) -> None:
        self.cycle.value = fullest_cycle(self.result, self.memory_choice.value)

    def _show_cycle(self, _change: object = None) -> None:
        self.live = self.result.live_at(self.cycle.value, self.memory_choice.value)
        self.table.value = _live_html(self.live, self.result.summary["clock_hz"])
        self.map.mark([cursor(self.result, self.cycle.value)])

    def _refine(self, seconds: Sequence[float] | None) -> None:
        window = window_of(seconds, self.result.summary["clock_hz"])
        self.map.show(self.result.address_map(self.memory_choice.value, window))


def _live_html(live: pd.DataFrame, clock_hz: float) -> str:
    rows = [
        (row["tensor"], row["role"], format_bytes(row["size_bytes"]), f"{row['share']:.1%}", f"{row['offset_bytes']:,}")
        for row in live.head(_BUFFERS_SHOWN).to_dict("records")
    ]
    if len(rest := live.iloc[_BUFFERS_SHOWN:]):
        rows.append((f"{len(rest):,} more", "", format_bytes(rest.size_bytes.sum()), f"{rest.share.sum():.1%}", ""))
    when = f"{format_seconds(live.attrs['cycle'] / clock_hz)} (cycle {live.attrs['cycle']:,})"
    heading = f"<b>{format_bytes(live.size_bytes.sum())}</b> live at {when}"
    return heading + table_html(("Tensor", "Role", "Size", "Share", "Offset"), rows, text_columns=2)
