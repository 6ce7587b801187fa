"""What bounds the step, and on request what would help. The trials run in the background."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeAlias

import ipywidgets as widgets

from tilegrad.analysis.explanation import LEAST_SPEEDUP, Explanation
from tilegrad.analysis.result import Result
from tilegrad.cancelling import stop_if_cancelled
from tilegrad.errors import TilegradError
from tilegrad.formatting import format_bytes, format_seconds
from tilegrad.plots.markup import alert_html, text_html
from tilegrad.widgets.latest import Latest
from tilegrad.widgets.view import View, button, set_shown, wrapping_row

Trial: TypeAlias = Mapping[Hashable, Any]  # a row of `trials` or of `step_trials`


class AdviceView(View):
    """With `apply`, each piece of advice has a button, which `buttons` holds by its change."""

    def __init__(self) -> None:
        self.apply: Callable[[Trial], None] | None = None
        self.buttons: dict[str, widgets.Button] = {}
        self.finding, self.status = widgets.HTML(layout={"flex": "1 1 300px"}), widgets.HTML()
        self.button, self.cancel_button = button("What should I change?"), button("Cancel")
        self.progress = widgets.IntProgress(layout={"width": "160px"})
        self._running, self._rows = wrapping_row(self.progress, self.cancel_button), View([])
        self._latest = Latest(self._deliver, self._fail)
        super().__init__([wrapping_row(self.finding, self.button, self._running), self.status, self._rows])
        self.button.on_click(lambda _button: self._start())
        self.cancel_button.on_click(lambda _button: self.cancel())

    def show(self, result: Result) -> None:
        self.explanation: Explanation = result.explain()
        self.finding.value, self.button.disabled = text_html(self.explanation.sentence), False
        self.cancel()

    def cancel(self) -> None:
        """Stop the trials, or take their advice away."""
        self._latest.cancel()
        self.status.value = ""
        self._set_running(False)
        self._list([])

    def close(self) -> None:
        self._latest.cancel()
        super().close()

    def _set_running(self, is_running: bool) -> None:
        set_shown(self._running, is_running)
        set_shown(self.button, not is_running)

    def _start(self) -> None:
        self.progress.value = 0
        self._set_running(True)
        self._latest.request(partial(self.explanation.measure, self._report))

    def _report(self, done: int, count: int, change: str) -> None:
        stop_if_cancelled()
        self.progress.max, self.progress.value = count, done
        self.status.value = text_html(f"Trial {done + 1} of {count}: {change}…")

    def _fail(self, error: TilegradError) -> None:
        self._set_running(False)
        self.status.value = alert_html(str(error))

    def _deliver(self, advice: list[str]) -> None:
        self._set_running(False)
        why, clock_hz = self.explanation, self.explanation.result.summary["clock_hz"]
        self.finding.value, self.status.value = text_html(why.sentence), text_html(advice[0])
        hardware = [
            (trial, f"Doubling {trial['change']}: {_gain(trial, trial['latency_cycles'] / clock_hz)}")
            for trial in why.trials[why.trials.speedup >= LEAST_SPEEDUP].to_dict("records")
        ]
        step = [
            (trial, f"{trial['change'][0].upper()}{trial['change'][1:]}: {_gain(trial, trial['latency_s'])}")
            for trial in why.step_trials.dropna(subset="speedup").to_dict("records")
        ]
        self._list([*hardware, *step])

    def _list(self, pieces: list[tuple[Trial, str]]) -> None:
        old, self.buttons = View(list(self._rows.children)), {}
        rows = []
        for trial, text in pieces:
            row = [widgets.HTML(text_html(text))]
            if self.apply:
                self.buttons[trial["change"]] = applying = button("Apply")
                applying.on_click(lambda _button, apply=self.apply, trial=trial: apply(trial))
                row.insert(0, applying)
            rows.append(widgets.HBox(row))
        self._rows.children = rows
        old.close()


def _gain(trial: Trial, latency_s: float) -> str:
    text = f"{format_seconds(latency_s)} a step, {trial['speedup']:.2f} times the throughput"
    if "peak_memory_bytes" in trial:
        text += (
            f", a peak of {format_bytes(trial['peak_memory_bytes'])}{'' if trial['fits'] else ', which does not fit'}"
        )
    return text
