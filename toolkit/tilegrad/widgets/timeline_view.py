"""The Gantt chart and memory over time on one time axis, with details on a click."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from html import escape
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from tilegrad.analysis.result import Result, require_result
from tilegrad.analysis.waiting import Waits
from tilegrad.errors import require_choice
from tilegrad.formatting import format_bytes, format_joules
from tilegrad.plots.markup import VERBATIM, table_html
from tilegrad.plots.memory import memory_plot, used_memories
from tilegrad.plots.style import Window
from tilegrad.plots.timeline import gantt
from tilegrad.widgets.figures import figure_widget, refill
from tilegrad.widgets.view import LABEL_STYLE, View

_BUFFERS_SHOWN = 12
_HINT = "Drag to zoom. Click a bar for its task, or the memory plot for what is live."


class TimelineView(View):
    """A zoom in either figure draws both again, with as much detail as can be seen.

    >>> import tilegrad as tg
    >>> view = TimelineView(tg.analyze("mlp", "edge_npu"))
    >>> view.zoom((0, 1000))
    >>> view.memory.layout.xaxis.range
    (0.0, 1000.0)
    """

    def __init__(self, result: Result, memory: str | None = None) -> None:
        require_result("TimelineView", result)
        self.result, names = result, used_memories(result)
        if memory is not None:
            require_choice("memory", memory, names)
        self.window: Window | None = None
        self.memory_choice = widgets.Dropdown(
            description="Memory", options=names, value=memory or names[0], style=LABEL_STYLE
        )
        self.button = widgets.Button(description="Whole step")
        self.details, self._figures = widgets.HTML(_HINT), widgets.VBox()
        self.details.add_class("tilegrad-details")
        super().__init__([self._figures, widgets.HBox([self.memory_choice, self.button]), self.details])
        self._is_drawing = False
        self.gantt = self._linked(gantt(result), self._bar_clicked)
        self._show_memory()
        self.memory_choice.observe(self._show_memory, "value")
        self.button.on_click(lambda _button: self.zoom(None))

    def zoom(self, window: Window | None) -> None:
        """Show a range of cycles, or with None the whole step."""
        figures = gantt(self.result, window), memory_plot(self.result, self.memory_choice.value, window)
        self.window, self._is_drawing = window, True
        try:
            for widget, figure in zip((self.gantt, self.memory), figures, strict=True):
                refill(widget, figure)
        finally:
            self._is_drawing = False

    def _show_memory(self, _change: object = None) -> None:
        old = self._figures.children[1:]
        self.memory = self._linked(memory_plot(self.result, self.memory_choice.value), self._memory_clicked)
        self._figures.children = [self.gantt, self.memory]
        for figure in old:
            figure.close()
        if self.window is not None:
            self.zoom(self.window)

    def _linked(self, figure: go.Figure, clicked: Callable[[Any, Any, Any], None]) -> go.FigureWidget:
        widget = figure_widget(figure)
        widget.layout.on_change(self._range_changed, "xaxis.range", "xaxis.autorange")
        for trace in widget.data:
            trace.on_click(clicked)
        return widget

    def _show_task(self, row: int) -> None:
        task = self.result.tasks.iloc[row]
        self._show(
            f"{task.node} ({task.op_type}), {task.phase}",
            [
                ("Task", f"{task.task} on {task.core}, cycles {task.start_cycle:,} to {task.end_cycle:,}"),
                ("Runs", task.fused),
                ("Tile", f"{task.tile or 'whole'}, in {task.sub_tiles:,} sub-tiles"),
                ("Loop nest", task.loop_nest),
                ("Work", f"{task.macs:,} MACs, {format_joules(task.energy_j)}"),
                ("Waited for", self._waits.of_task(int(task.task)).text),
            ],
        )

    def _show_transfer(self, row: int) -> None:
        each = self.result.transfers.iloc[row]
        self._show(
            f"{each.tensor} ({each.kind})",
            [
                ("Route", f"{each.source} to {each.target}, over {each.link}"),
                ("Burst", f"{format_bytes(each.size_bytes)}, cycles {each.start_cycle:,} to {each.end_cycle:,}"),
                ("Timing", f"streamed for task {each.task}" if each.streamed else "on its own"),
            ],
        )

    def _show_live(self, cycle: float) -> None:
        cycle = min(max(cycle, 0), max(self.result.summary["latency_cycles"] - 1, 0))
        live, memory = self.result.live_at(cycle, self.memory_choice.value), self.memory_choice.value
        largest = live.nlargest(_BUFFERS_SHOWN, "size_bytes")
        rows = zip(largest.tensor, largest.role, map(format_bytes, largest.size_bytes), strict=True)
        title = (
            f"Live in {memory} at cycle {cycle:,.0f}: {format_bytes(live.size_bytes.sum())} in {len(live):,} buffers"
        )
        self.details.value = _heading(title) + table_html(["Largest", "Role", "Size"], rows, 2)

    @cached_property
    def _waits(self) -> Waits:
        return Waits(self.result)

    def _show(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        self.details.value = _heading(title) + table_html(["", ""], rows, 2)

    def _range_changed(self, _layout: object, bounds: Sequence[float] | None, autorange: bool | None) -> None:
        if self._is_drawing:
            return
        window = None if autorange or not bounds else (float(bounds[0]), float(bounds[1]))
        whole = (0, max(self.result.summary["latency_cycles"], 1))
        if (window or whole) != (self.window or whole) and (window is None or window[0] < window[1]):
            self.zoom(window)

    def _bar_clicked(self, trace: go.Bar, points: Any, _state: object) -> None:
        if points.point_inds:
            table, row = trace.customdata[points.point_inds[0]]
            (self._show_task if table == "tasks" else self._show_transfer)(int(row))

    def _memory_clicked(self, _trace: object, points: Any, _state: object) -> None:
        if points.xs:
            self._show_live(float(points.xs[0]))


def _heading(text: str) -> str:
    return f'<b class="{VERBATIM}">{escape(text)}</b>'
