"""One result on show: its headlines, and a tab for each way to look at it."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

from tilegrad.analysis.result import Result, require_result
from tilegrad.errors import require_choice
from tilegrad.graph import Graph
from tilegrad.plots.markup import text_html
from tilegrad.plots.structure import graph_plot, topology_plot
from tilegrad.plots.summary import operators_html, summary_html
from tilegrad.training.arguments import require_graph
from tilegrad.widgets.figures import figure_widget
from tilegrad.widgets.memory_view import MemoryView
from tilegrad.widgets.proof_view import ProofView
from tilegrad.widgets.timeline_view import TimelineView
from tilegrad.widgets.view import View


class ResultView(View):
    """A tab is drawn when it is first opened. `step` is the FP32 graph for the numerics tab to train.

    >>> import tilegrad as tg
    >>> ResultView(tg.analyze("mlp", "edge_npu")).page("Gantt").gantt.data[0].name
    'forward'
    """

    def __init__(self, result: Result, *, tab: str = "Gantt", step: Graph | None = None) -> None:
        require_result("ResultView", result)
        if step is not None:
            require_graph("ResultView", step)
        self.result = result
        self._makers: dict[str, Callable[[], widgets.Widget]] = {
            "Gantt": lambda: TimelineView(result),
            "Memory": lambda: MemoryView(result),
            "Roofline": lambda: figure_widget(result.roofline()),
            "Energy": lambda: figure_widget(result.energy_plot()),
            "Operators": lambda: widgets.HTML(operators_html(result)),
        }
        if result.schedule is not None and (graph := step or result.step) is not None:  # a loaded result has neither
            chip = result.schedule.tiling.accelerator
            self._makers["Graph"] = lambda: figure_widget(graph_plot(graph))
            self._makers["Topology"] = lambda: figure_widget(topology_plot(chip))
            self._makers["Numerics"] = lambda: ProofView(result, graph)
        titles = list(self._makers)
        require_choice("tab", tab, titles)
        self.tabs = widgets.Tab([widgets.VBox() for _ in titles], titles=titles)
        self.tabs.selected_index = titles.index(tab)
        self._explanation = result.explain()
        self.finding = widgets.HTML(text_html(self._explanation.sentence))
        self.advice_button = widgets.Button(description="What should I change?", layout={"min_width": "170px"})
        finding = widgets.HBox([self.advice_button, self.finding])
        super().__init__([widgets.HTML(summary_html(result)), finding, self.tabs])
        self.page(self.tab)
        self.tabs.observe(lambda _change: self.page(self.tab), "selected_index")
        self.advice_button.on_click(self._advise)

    @property
    def tab(self) -> str:
        return str(self.tabs.titles[self.tabs.selected_index or 0])

    def page(self, title: str) -> widgets.Widget:
        """What a tab holds."""
        require_choice("title", title, self.tabs.titles)
        box = self.tabs.children[self.tabs.titles.index(title)]
        if not box.children:
            box.children = [self._makers[title]()]
        return box.children[0]

    def _advise(self, _button: object) -> None:
        self.finding.value = text_html(f"{self._explanation.sentence} Trying hardware changes…")
        self.finding.value = text_html(f"{self._explanation.sentence} {self._explanation.advice}")
