"""A place for one Plotly figure after another. Plotly's own widget sends all of its script with every figure."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import traitlets

from tilegrad.plots.scripts import RUNTIME, packed_figure, packed_plotly
from tilegrad.widgets.saved import refresh_soon
from tilegrad.widgets.view import ScriptedWidget, source_text


class FigureView(ScriptedWidget):
    """`figure` is the one on show, and `marks` the shapes drawn over it.

    `on_click` gets a point's x and custom data, and `on_zoom` the range of the x axis, or None for all of it.

    >>> import tilegrad as tg
    >>> FigureView(tg.analyze("mlp", "edge_npu").gantt()).figure.data[0].name
    'forward'
    """

    _esm = RUNTIME + source_text("figure.js")
    _carriers = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, figure: go.Figure | None = None) -> None:
        self._packed, self._shapes = widgets.Image(), widgets.Label("[]")
        super().__init__(_carriers=[self._packed.model_id, self._shapes.model_id])
        self.add_class("tilegrad-figure")
        self.figure: go.Figure | None = None
        self.marks: Sequence[Mapping[str, Any]] = ()
        self.on_click: Callable[[float, Any], None] = lambda _x, _data: None
        self.on_zoom: Callable[[Sequence[float] | None], None] = lambda _range: None
        self._count = 0
        self.on_msg(self._receive)
        self.show(figure)

    def show(self, figure: go.Figure | None) -> None:
        self.layout.display = "none" if figure is None else None
        if figure is not None:
            # A figure equal to the last must be sent too: the browser may have zoomed away from it.
            self._count += 1
            self._packed.value = packed_figure(figure.update_layout(datarevision=self._count))
            self.layout.min_height = f"{figure.layout.height}px"
        self.figure = figure
        refresh_soon()

    def mark(self, shapes: Sequence[Mapping[str, Any]]) -> None:
        """Unlike a new figure, this does not draw the bars again."""
        self.marks, self._shapes.value = shapes, json.dumps(shapes)

    def close(self) -> None:
        self._packed.close()
        self._shapes.close()
        super().close()

    def _receive(self, _widget: object, message: Mapping[str, Any], _buffers: object) -> None:
        if "click" in message:
            self.on_click(message["click"].get("x"), message["click"].get("data"))
        elif "zoom" in message:
            self.on_zoom(message["zoom"])
        else:  # only the first figure of a page asks, and only if the page has no Plotly
            self._packed.send({}, [packed_plotly()])


def window_of(seconds: Sequence[float] | None, clock_hz: float) -> tuple[float, float] | None:
    """The cycles in a range of a time axis."""
    if not seconds or seconds[0] == seconds[1]:
        return None
    return min(seconds) * clock_hz, max(seconds) * clock_hz
