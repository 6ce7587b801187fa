"""The breakdown of a step: as a table, and as a plot of modules that can be opened."""

from __future__ import annotations

import ipywidgets as widgets

from tilegrad.analysis.result import Result
from tilegrad.plots.modules import module_plot
from tilegrad.plots.summary import BREAKDOWN_LABELS, breakdown_html
from tilegrad.widgets.figures import FigureView
from tilegrad.widgets.saved import Content
from tilegrad.widgets.view import LABEL_STYLE, View, button, wrapping_row


class BreakdownView(View):
    def __init__(self) -> None:
        options = [(label.lower(), by) for by, label in BREAKDOWN_LABELS.items()]
        self.by = widgets.Dropdown(description="Share by", options=options, style=LABEL_STYLE)
        self.table = widgets.HTML()
        super().__init__([self.by, self.table])
        self.by.observe(lambda _change: self.show(self._result), "value")

    def show(self, result: Result) -> None:
        self._result: Result = result
        self.table.value = breakdown_html(result, self.by.value)


class ModulesView(View):
    """`trail` holds the modules that were opened, the one on show last.

    >>> import tilegrad as tg
    >>> view = ModulesView()
    >>> view.show(tg.analyze("mlp", "edge_npu"))
    >>> view.enter("fc1")
    >>> view.plot.figure.layout.title.text
    'fc1, by module'
    """

    def __init__(self) -> None:
        self.trail: list[str] = []
        self._known_modules: set[str] = set()
        self.back_button = button("Back")
        self.join = widgets.Checkbox(True, description="Sum repeated layers", indent=False, layout={"width": "auto"})
        self.plot = FigureView()
        hint = widgets.HTML('<span style="opacity:.7">Click a bar to open its module.</span>')
        super().__init__([wrapping_row(self.back_button, self.join, hint), self.plot])
        self.plot.on_click = lambda _x, module: self.enter(module)
        self.back_button.on_click(lambda _button: self._draw(self.trail[:-1]))
        self.join.observe(lambda _change: self._draw([]), "value")

    def show(self, result: Result) -> None:
        """The same module stays open while the model's modules are the same."""
        self._result, modules = result, set(result.breakdown("module").index)
        trail, self._known_modules = self.trail if modules == self._known_modules else [], modules
        self._draw(trail)

    def enter(self, module: str) -> None:
        if module and module not in self.trail:
            self._draw([*self.trail, module])

    def content(self) -> Content:
        return Content("", (self.plot.figure,))

    def _draw(self, trail: list[str]) -> None:
        self.plot.show(module_plot(self._result, trail[-1] if trail else "", self.join.value))
        self.trail, self.back_button.disabled = trail, not trail
