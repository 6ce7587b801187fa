"""Figures as outputs of a cell that outlive the kernel.

An output has two forms. Its script draws in a trusted notebook and in an export, and follows the page's theme. Where
scripts do not run, as in a notebook that is not trusted, Plotly's own extension draws its JSON.
"""

from __future__ import annotations

import base64
import json
import os
from typing import Any

import plotly.graph_objects as go
import plotly.io as pio
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo
from IPython.display import display

from tilegrad.plots.scripts import RUNTIME, packed_figure, packed_plotly

_SCRIPT_TYPE = "application/javascript"
_HOVER_CHARACTERS = 100_000  # a figure with more keeps its hover texts only in the packed form


class Figure(go.Figure):  # type: ignore[misc]
    """A Plotly figure whose output in a Jupyter notebook can be saved and exported."""

    def show(self, *arguments: Any, **options: Any) -> None:
        if arguments or options or not is_jupyter():
            super().show(*arguments, **options)
        else:
            keep_plotly()
            publish(figure_bundle(self))

    def _ipython_display_(self) -> None:
        if is_jupyter():
            self.show()
        else:
            super()._ipython_display_()


def is_jupyter() -> bool:
    """Not Colab, VS Code or a terminal, nor where the user chose a renderer: there Plotly knows best."""
    return hasattr(_shell(), "kernel") and pio.renderers.default == "plotly_mimetype"


def can_be_saved() -> bool:
    return is_jupyter() and "VOILA_REQUEST_URL" not in os.environ


def publish(bundle: dict[str, Any], **options: Any) -> None:
    display(bundle, raw=True, **options)  # type: ignore[no-untyped-call]


def figure_bundle(figure: go.Figure | None, saved_class: str = "") -> dict[str, Any]:
    """With no figure, an output that shows nothing."""
    packed = "" if figure is None else base64.b64encode(packed_figure(figure)).decode()
    script = f'{RUNTIME}tilegradRuntime1.output(element, "{packed}", "{saved_class}");'
    if figure is None:
        return {_SCRIPT_TYPE: script, "text/plain": ""}
    plain = json.loads(figure.to_json())
    if sum(len(text) for trace in plain["data"] for text in trace.get("hovertext", ())) > _HOVER_CHARACTERS:
        plain["data"] = [trace | {"hovertext": None, "customdata": None} for trace in plain["data"]]
    text = f"<Figure: {figure.layout.title.text}>"
    return {_SCRIPT_TYPE: script, "application/vnd.plotly.v1+json": plain, "text/plain": text}


class _Carrier:
    """One output of the notebook holds Plotly's script, for exports. It goes when its cell is run again or deleted."""

    def __init__(self) -> None:
        self.is_present = False
        self.cell: str | None = None

    def publish(self) -> None:
        if not self.is_present and can_be_saved():
            script = f'{RUNTIME}tilegradRuntime1.offer("{base64.b64encode(packed_plotly()).decode()}");'
            publish({_SCRIPT_TYPE: script, "text/plain": ""})
            self.is_present, self.cell = True, _request_metadata().get("cellId")
            _shell().events.register("pre_run_cell", self._check)

    def _check(self, cell: ExecutionInfo) -> None:
        if self.cell is not None and self.cell in (cell.cell_id, *_request_metadata().get("deletedCells", ())):
            self.is_present = False


keep_plotly = _Carrier().publish


def _shell() -> Any:
    return get_ipython()


def _request_metadata() -> dict[str, Any]:
    return dict(_shell().get_parent().get("metadata", {}))
