"""Look inside a memory: where each buffer lies, and what is live at a cycle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import ipywidgets as widgets
import pandas as pd
import plotly.graph_objects as go

from tilegrad.analysis.occupancy import fullest_cycle
from tilegrad.analysis.result import Result
from tilegrad.formatting import format_bytes
from tilegrad.plots.arguments import results_by_label
from tilegrad.plots.markup import table_html
from tilegrad.plots.memory import used_memories
from tilegrad.plots.style import INK
from tilegrad.plots.tradeoffs import peak_plot
from tilegrad.widgets.figures import figure_widget
from tilegrad.widgets.view import LABEL_STYLE, View

_BUFFERS_SHOWN = 10
_CURSOR = {"type": "line", "name": "cursor", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": INK, "width": 1.5}}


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
        self.results = results_by_label(results, "MemoryView")
        self.choice = widgets.Dropdown(description="Step", options=list(self.results), style=LABEL_STYLE)
        self.memory_choice = widgets.Dropdown(description="Memory", style=LABEL_STYLE)
        self.cycle = widgets.IntSlider(
            description="Cycle", continuous_update=False, readout_format=",d", style=LABEL_STYLE, layout={"flex": "1"}
        )
        self.button = widgets.Button(description="Go to the peak")
        self.table, self._figure = widgets.HTML(), widgets.VBox()
        several = len(self.results) > 1
        peaks = [figure_widget(peak_plot(self.results))] if several else []
        choices = widgets.HBox([self.choice, self.memory_choice] if several else [self.memory_choice])
        super().__init__([*peaks, choices, self._figure, widgets.HBox([self.cycle, self.button]), self.table])

        self._is_drawing = False
        self._show_memory()
        self.choice.observe(self._show_memory, "value")
        self.memory_choice.observe(self._show_memory, "value")
        self.cycle.observe(self._show_cycle, "value")
        self.button.on_click(self._go_to_peak)

    @property
    def result(self) -> Result:
        return self.results[self.choice.value]

    def _show_memory(self, _change: object = None) -> None:
        if self._is_drawing:
            return
        self._is_drawing = True
        try:
            names, chosen = used_memories(self.result), self.memory_choice.value
            self.memory_choice.options = names
            self.memory_choice.value = chosen if chosen in names else names[0]
            self.cycle.max = max(self.result.summary["latency_cycles"] - 1, 0)
            self._go_to_peak()
        finally:
            self._is_drawing = False
        figure = self.result.address_map(self.memory_choice.value)
        figure.add_shape(_CURSOR, x0=self.cycle.value, x1=self.cycle.value)
        # A new widget: a front end can lose traces that are added after construction.
        self.map: go.FigureWidget = figure_widget(figure)
        self.map.layout.on_change(self._refine, "xaxis.range")
        old, self._figure.children = self._figure.children, [self.map]
        for each in old:
            each.close()
        self._show_cycle()

    def _go_to_peak(self, _button: object = None) -> None:
        self.cycle.value = fullest_cycle(self.result, self.memory_choice.value)

    def _show_cycle(self, _change: object = None) -> None:
        if not self._is_drawing:
            self.live = self.result.live_at(self.cycle.value, self.memory_choice.value)
            self.table.value = _live_html(self.live)
            self.map.update_shapes({"x0": self.cycle.value, "x1": self.cycle.value}, selector={"name": "cursor"})

    def _refine(self, _layout: object, cycles: Sequence[float] | None) -> None:
        # Autoscale fits the blocks that are drawn, so it has to bring back the whole step.
        window = (min(cycles), max(cycles)) if cycles and self.map.layout.xaxis.autorange is not True else None
        figure = self.result.address_map(self.memory_choice.value, window)
        with self.map.batch_update():
            for shown, new in zip(self.map.data, figure.data, strict=True):
                shown.update(new.to_plotly_json())
            self.map.layout.title.text = figure.layout.title.text


def _live_html(live: pd.DataFrame) -> str:
    rows = [
        (row["tensor"], row["role"], format_bytes(row["size_bytes"]), f"{row['share']:.1%}", f"{row['offset_bytes']:,}")
        for row in live.head(_BUFFERS_SHOWN).to_dict("records")
    ]
    if len(rest := live.iloc[_BUFFERS_SHOWN:]):
        rows.append((f"{len(rest):,} more", "", format_bytes(rest.size_bytes.sum()), f"{rest.share.sum():.1%}", ""))
    heading = f"<b>{format_bytes(live.size_bytes.sum())}</b> live at cycle {live.attrs['cycle']:,}"
    return heading + table_html(("Tensor", "Role", "Size", "Share", "Offset"), rows, text_columns=2)
