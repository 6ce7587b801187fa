"""The choice among several labelled results, which the timeline and the memory view share."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import ipywidgets as widgets

from tilegrad.analysis.result import Result
from tilegrad.plots.arguments import results_by_label
from tilegrad.plots.memory import used_memories
from tilegrad.widgets.view import LABEL_STYLE, Quiet, set_shown


class ResultChoice:
    """Two drop-down lists: `step`, hidden if there is one result, and `memory`, of the chosen result."""

    def __init__(self, caller: str, on_step: Callable[[], None], on_memory: Callable[[], None]) -> None:
        self._caller, self._quiet = caller, Quiet()
        self.results: dict[str, Result] = {}
        self.step = widgets.Dropdown(description="Step", style=LABEL_STYLE)
        self.memory = widgets.Dropdown(description="Memory", style=LABEL_STYLE, layout={"width": "220px"})
        self._on_step, self._on_memory = on_step, on_memory
        self.step.observe(self._change_step, "value")
        self.memory.observe(self._change_memory, "value")

    def offer(self, results: Result | Mapping[str, Result], memory: str | None = None) -> None:
        """This calls neither handler."""
        self.results = results_by_label(results, self._caller)
        with self._quiet:
            self.step.options = list(self.results)
            self.step.index = 0
        self.result = self.results[self.step.value]
        set_shown(self.step, len(self.results) > 1)
        self._list_memories(memory)

    def _change_step(self, _change: object) -> None:
        if not self._quiet:
            self.result = self.results[self.step.value]
            self._list_memories()
            self._on_step()

    def _change_memory(self, _change: object) -> None:
        if not self._quiet:
            self._on_memory()

    def _list_memories(self, wanted: str | None = None) -> None:
        names, chosen = used_memories(self.result), wanted or self.memory.value
        with self._quiet:
            self.memory.options = names
            self.memory.value = chosen if chosen in names else names[0]
