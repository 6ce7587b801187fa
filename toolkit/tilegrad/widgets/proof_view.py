"""Runs a step for real: trains it for a few steps, or replays its schedule."""

from __future__ import annotations

from functools import partial

import ipywidgets as widgets

import tilegrad as tg
from tilegrad.analysis.result import Result
from tilegrad.checks.replay.samples import sample_batch
from tilegrad.formatting import format_bytes
from tilegrad.graph import Graph
from tilegrad.plots.markup import alert_html, text_html
from tilegrad.widgets.latest import Latest
from tilegrad.widgets.numerics_view import TRAINED_PRECISIONS, NumericsView
from tilegrad.widgets.saved import Content
from tilegrad.widgets.view import View, button, wrapping_row

MAX_TRAINED_BYTES = 1 << 30  # of a step's peak: past this the training would take many minutes
_STEPS = 20


class ProofView(View):
    """The step learns one seeded batch by heart, in the result's precision, and again whenever the result changes.

    >>> view = ProofView()
    >>> view.show(tg.analyze("mlp", "edge_npu"))
    >>> view.verify_button.click()
    >>> "match the untiled run" in view.status.value
    True
    """

    def __init__(self) -> None:
        self.training: NumericsView | None = None
        self.verify_button, self.train_button = button("Verify the schedule"), button(f"Train {_STEPS} steps")
        self.status, self._below = widgets.HTML(), widgets.VBox()
        self._verifying = Latest(self._report, lambda error: self._report(alert_html(str(error))))
        super().__init__([wrapping_row(self.verify_button, self.train_button), self.status, self._below])
        self.verify_button.on_click(lambda _button: self._verify())
        self.train_button.on_click(lambda _button: self._train())

    def show(self, result: Result, step: Graph | None = None) -> None:
        """`step` is the graph to train, before any change of precision."""
        self.stop()
        self.result, self._step = result, step or result.step
        self.status.value = text_html("Both run on seeded data, with the NumPy kernels.")
        if self.training is not None:
            self._train()

    def stop(self) -> None:
        if self._verifying.is_pending:
            self.status.value = text_html("Stopped.")
        self._verifying.cancel()
        if self.training is not None:
            self.training.stop()

    def content(self) -> Content:
        return self.training.content() if self._below.children and self.training else Content("", ())

    def close(self) -> None:
        self._verifying.cancel()
        if self.training is not None:  # it may be out of view
            self.training.close()
        super().close()

    def _verify(self) -> None:
        self.status.value = text_html("Verifying…")
        self._verifying.request(partial(_verdict_html, self.result))

    def _report(self, status: str) -> None:
        self.status.value = status

    def _train(self) -> None:
        assert self._step is not None and self.result.step is not None and self.result.schedule is not None
        precision, refusal = self.result.step.precision, self._refusal(self._step, self.result.step.precision)
        if refusal:
            self.status.value, self._below.children = alert_html(refusal), []
            return
        self.status.value = text_html(f"Training on one seeded batch, in {precision.upper()} as the result is.")
        batch = sample_batch(self._step, self.result.schedule.tiling)
        if self.training is None:
            self.training = NumericsView(self._step, batch, steps=_STEPS, start=False)
        self._below.children = [self.training]
        self.training.show(self._step, batch, precision, "dynamic" if precision == "fp16" else "none")

    def _refusal(self, step: Graph, precision: str) -> str | None:
        if step.loss is None:
            return f"{step.name} has no loss to train on. Choose one under Training."
        if precision not in TRAINED_PRECISIONS:
            return f"{precision.upper()} is only costed, so it cannot be trained. Choose another precision."
        if (peak := self.result.summary["peak_memory_bytes"]) > MAX_TRAINED_BYTES:
            return (
                f"This step needs {format_bytes(peak)}, and the limit for training here is "
                f"{format_bytes(MAX_TRAINED_BYTES)}. Use a smaller batch or model, or tilegrad.Trainer."
            )
        return None


def _verdict_html(result: Result) -> str:
    verdict = tg.verify(result)
    return text_html(verdict.message) if verdict.ok else alert_html(verdict.message)
