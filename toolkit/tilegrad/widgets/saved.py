"""Keeps a copy of a view's headline and figures among its cell's outputs, since a widget dies with its kernel.

The copy is hidden while the widget shows. Without the widget, the copy shows and Jupyter's complaint is hidden.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import plotly.graph_objects as go
from IPython.core.getipython import get_ipython

from tilegrad.plots.notebook import figure_bundle, keep_plotly, publish

FIGURES_KEPT = 3  # outputs cannot be added once a cell has run
_DELAY_S = 0.7
_OUTPUT = ":is(.jp-OutputArea-child, .output_area)"
_REMARK = '<p style="opacity:.7;font-size:.85em">This is a saved view. Run its cell to use the controls.</p>'


class Content(NamedTuple):
    headline: str  # HTML
    figures: Sequence[go.Figure | None]


class SavedCopy:
    """Publish the widget, with `live_class`, and then make this."""

    def __init__(self, live_class: str, content: Callable[[], Content | None]) -> None:
        """`content` gives None once the view is closed."""
        self._live_class, self._content = live_class, content
        self._name = f"tilegrad-saved-{uuid.uuid4().hex}"
        self._published: dict[int, tuple[object, go.Figure | None]] = {}
        self.refresh()
        keep_plotly()
        with _LOCK:
            _COPIES.append(self)
        shell: Any = get_ipython()
        shell.events.register("post_run_cell", refresh_all)

    def refresh(self) -> bool:
        """Send what has changed, and say whether the view is still open."""
        if (content := self._content()) is None:
            return False
        figures = [figure for figure in content.figures if figure is not None]
        for slot, figure in zip_longest(range(FIGURES_KEPT + 1), [None, *figures]):
            identity = id(figure) if slot else content.headline
            if slot not in self._published or self._published[slot][0] != identity:
                bundle = figure_bundle(figure, self._name) if slot else self._headline_bundle(content.headline)
                publish(bundle, display_id=f"{self._name}-{slot}", update=slot in self._published)
                self._published[slot] = identity, figure  # holding the figure keeps its id from reuse
        return True

    def _headline_bundle(self, headline: str) -> dict[str, str]:
        live, saved = f":has(.{self._live_class})", f":has(.{self._name})"
        hidden = (
            f"{_OUTPUT}{live} ~ {_OUTPUT}{saved}",
            f"{_OUTPUT}:not({live}):has(+ {_OUTPUT} div.{self._name}.tilegrad-headline)",
        )
        style = f"<style>{', '.join(hidden)} {{display: none}}</style>"
        return {"text/html": f'{style}<div class="{self._name} tilegrad-headline">{headline}{_REMARK}</div>'}


_COPIES: list[SavedCopy] = []
_LOCK = threading.RLock()
_timer: threading.Timer | None = None


def refresh_all(_cell: object = None) -> None:
    with _LOCK:
        _COPIES[:] = [copy for copy in _COPIES if copy.refresh()]


def refresh_soon() -> None:
    """Once things are quiet, so that a run of changes costs one copy."""
    global _timer
    with _LOCK:
        if _timer is not None:
            _timer.cancel()
        if _COPIES:
            _timer = threading.Timer(_DELAY_S, refresh_all)
            _timer.daemon = True
            _timer.start()
