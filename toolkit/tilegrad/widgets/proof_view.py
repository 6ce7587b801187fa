"""Runs a step for real: trains it for a few steps, or replays its schedule."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

import tilegrad as tg
from tilegrad.analysis.result import Result
from tilegrad.errors import TilegradError
from tilegrad.formatting import format_bytes
from tilegrad.graph import Graph
from tilegrad.plots.markup import alert_html, text_html
from tilegrad.replay.samples import sample_batch
from tilegrad.widgets.numerics_view import NumericsView
from tilegrad.widgets.view import View

MAX_TRAINED_BYTES = 1 << 30  # of a step's peak: past this a click would tie the kernel up for many minutes
_STEPS = 20


class ProofView(View):
    """`step` is the graph to train, in FP32. It learns one seeded batch by heart.

    >>> result = tg.analyze("mlp", "edge_npu")
    >>> view = ProofView(result, result.step)
    >>> view.verify_button.click()
    >>> "match the untiled run" in view.status.value
    True
    """

    def __init__(self, result: Result, step: Graph) -> None:
        self.result, self._step = result, step
        self.training: NumericsView | None = None
        self.verify_button = widgets.Button(description="Verify the schedule", layout={"width": "auto"})
        self.train_button = widgets.Button(description=f"Train {_STEPS} steps", layout={"width": "auto"})
        self.status = widgets.HTML("Both run on seeded data, with the NumPy kernels.")
        self._below = widgets.VBox()
        super().__init__([widgets.HBox([self.verify_button, self.train_button]), self.status, self._below])
        self.verify_button.on_click(lambda _button: self._guarded(self._verify))
        self.train_button.on_click(lambda _button: self._guarded(self._train))

    def _guarded(self, action: Callable[[], str]) -> None:
        self.status.value = "Running…"
        try:
            self.status.value = action()
        except TilegradError as error:
            self.status.value = alert_html(str(error))

    def _verify(self) -> str:
        verdict = tg.verify(self.result)
        return text_html(verdict.message) if verdict.ok else alert_html(verdict.message)

    def _train(self) -> str:
        if self._step.loss is None or self.result.schedule is None:
            raise TilegradError(f"{self._step.name} has no loss to train on. Choose one above.")
        if (peak := self.result.summary["peak_memory_bytes"]) > MAX_TRAINED_BYTES:
            raise TilegradError(
                f"This step needs {format_bytes(peak)}, and the limit for training here is "
                f"{format_bytes(MAX_TRAINED_BYTES)}. Use a smaller batch or model, or tilegrad.Trainer."
            )
        if self.training is None:
            batch = sample_batch(self._step, self.result.schedule.tiling)
            self.training = NumericsView(self._step, batch, steps=_STEPS, scaling="dynamic", start=False)
            self._below.children = [self.training]
        self.training.train()
        return "" if self.training.error else "Trained on one seeded batch."
