"""Pick a workload and an accelerator, change either, and see what a step costs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from html import escape

import ipywidgets as widgets

import tilegrad as tg
from tilegrad.accelerator import bundled_accelerators
from tilegrad.analysis import bundled_workloads
from tilegrad.analysis.result import Result
from tilegrad.arguments import checked_integer
from tilegrad.errors import TilegradError, listing
from tilegrad.formatting import format_bytes, format_joules, format_seconds
from tilegrad.parser import UnboundDimensionsError
from tilegrad.plots.markup import VERBATIM, alert_html, table_html
from tilegrad.training.objective import LOSS_TYPES
from tilegrad.training.precision import PRECISIONS
from tilegrad.widgets.hardware_controls import HardwareControls
from tilegrad.widgets.inputs import DimensionFields, SourcePicker
from tilegrad.widgets.latest import Latest
from tilegrad.widgets.result_view import ResultView
from tilegrad.widgets.study import OPTIMIZERS, Outcome, Study
from tilegrad.widgets.view import LABEL_STYLE, View, wrapping_row

_COMPARED = (
    ("Latency", "latency_s", format_seconds),
    ("Energy", "energy_j", format_joules),
    ("Peak memory", "peak_memory_bytes", format_bytes),
    ("Off-chip traffic", "offchip_bytes", format_bytes),
)
_NARROW = {"width": "270px"}


class Explorer(View):
    """Analyses again whenever a control changes. `result` is the last good result, and `error` the current fault.

    >>> explorer = Explorer("mlp", "edge_npu")
    >>> explorer.accelerator.value = "systolic_quad"
    >>> explorer.result.accelerator
    'systolic_quad'
    """

    def __init__(
        self,
        workload: str | os.PathLike[str] = "mlp",
        accelerator: str | os.PathLike[str] = "edge_npu",
        dims: Mapping[str, int] | None = None,
    ) -> None:
        self.view: ResultView | None = None
        self.baseline: Result | None = None
        self._outcome: Outcome | None = None
        self._error: str | None = None
        self._is_quiet, self._latest = False, Latest(self._deliver)
        self.workload = SourcePicker(
            "Workload", bundled_workloads(), _source(workload), "an .onnx file, a recipe or an ONNX Runtime folder"
        )
        self.accelerator = SourcePicker(
            "Accelerator", bundled_accelerators(), _source(accelerator), "a tilegrad, Stream or ZigZag YAML file"
        )
        self.dims, self.hardware = DimensionFields(_sizes(dims)), HardwareControls()
        self.loss = _choice("Loss", LOSS_TYPES, "none: inference")
        self.optimizer = _choice("Optimizer", OPTIMIZERS, "none", "AdamW")
        self.lora = widgets.BoundedIntText(
            0, min=0, max=4096, description="LoRA rank", style=LABEL_STYLE, layout=_NARROW
        )
        self.precision = _choice("Precision", PRECISIONS, "as it is")
        self.fusion = widgets.Dropdown(description="Fusion", options=["auto", "off"], style=LABEL_STYLE, layout=_NARROW)
        self.budget = widgets.Text(
            description="Budget",
            placeholder="memory, such as 2 GiB",
            continuous_update=False,
            style=LABEL_STYLE,
            layout=_NARROW,
        )
        self.button = widgets.Button(description="Analyse", button_style="primary", tooltip="Read the files again")
        self.pin_button = widgets.Button(description="Pin as baseline")
        self.code_button = widgets.ToggleButton(description="Show the code")
        self.status, self.comparison, self._code = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._progress, self._display = widgets.HTML(), widgets.VBox()
        self._training = wrapping_row(self.loss, self.optimizer, self.lora)
        self._training.layout.display = "none"
        options = wrapping_row(self.dims, self.precision, self.fusion, self.budget)
        actions = wrapping_row(self.button, self.pin_button, self.code_button, self._progress)
        controls = [self.workload, self.accelerator, self._training, options, self.hardware, actions]
        super().__init__([*controls, self.status, self._code, self.comparison, self._display])
        self._connect()
        self._change_accelerator(None)
        self._latest.flush()

    @property
    def result(self) -> Result | None:
        """Waits for a change that is under way."""
        self._latest.flush()
        return self._outcome.result if self._outcome else None

    @property
    def error(self) -> str | None:
        self._latest.flush()
        return self._error

    @property
    def code(self) -> str:
        """Python that gives `result` again."""
        self._latest.flush()
        return (self._outcome.study if self._outcome else self._study()).code()

    def refresh(self) -> None:
        """Read the files and analyse them. A fault is shown in the widget, above the last good result."""
        if not self._is_quiet:
            self._progress.value = '<progress style="vertical-align:middle"></progress> Analysing…'
            self._latest.request(self._study().run)

    def pin(self) -> None:
        """Show later results against the present one."""
        self.baseline = self.result
        self._show_extras()

    def close(self) -> None:
        if hasattr(self, "_latest"):  # an explorer whose arguments were refused is closed too
            self._latest.cancel()
        super().close()

    def _connect(self) -> None:
        self.workload.observe(self._change_workload, "value")
        self.accelerator.observe(self._change_accelerator, "value")
        plain = (
            self.dims,
            self.loss,
            self.optimizer,
            self.lora,
            self.precision,
            self.fusion,
            self.budget,
            self.hardware,
        )
        for control in plain:
            control.observe(lambda _change: self.refresh(), "value")
        for picker in (self.workload, self.accelerator):
            picker.upload.observe(self._refuse_upload, "error")
        self.button.on_click(lambda _button: self.refresh())
        self.pin_button.on_click(lambda _button: self.pin())
        self.code_button.observe(lambda _change: self._show_extras(), "value")

    def _study(self) -> Study:
        return Study(
            self.workload.value,
            self.accelerator.value,
            dict(self.dims.value),
            self.loss.value or None,
            self.optimizer.value or None,
            self.lora.value,
            self.precision.value or None,
            self.hardware.value,
            self.fusion.value,
            self.budget.value.strip() or None,
        )

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Controls that are set in here start no analysis."""
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    def _change_workload(self, _change: object) -> None:
        with self._quietly():  # these were the old workload's
            self.dims.value, self.loss.value, self.lora.value, self.budget.value = {}, "", 0, ""
        self.refresh()

    def _change_accelerator(self, _change: object) -> None:
        with self._quietly():
            self.hardware.show(None)
            with suppress(TilegradError):  # the analysis reports it
                self.hardware.show(tg.load_accelerator(self.accelerator.value))
        self.refresh()

    def _refuse_upload(self, change: Mapping[str, str]) -> None:
        if change["new"]:
            self._fail(change["new"])

    def _deliver(self, finished: Future[Outcome]) -> None:
        try:
            self._show(finished.result())
        except UnboundDimensionsError as error:
            with self._quietly():
                self.dims.value = {**dict.fromkeys(error.names, 1), **self.dims.value}
            self._fail(f"Set {listing(error.names)} above, then press Analyse.")
        except TilegradError as error:
            self._fail(str(error))
        except Exception as error:
            # A notebook sends a callback's traceback to its log, where few look.
            self._fail(f"A fault in tilegrad itself: {type(error).__name__}: {error}")
            raise
        finally:
            self._progress.value = ""

    def _show(self, outcome: Outcome) -> None:
        old = self.view
        self.view = ResultView(outcome.result, tab=old.tab if old else "Gantt", step=outcome.step)
        self._outcome, self._error, self.status.value = outcome, None, ""
        with self._quietly():
            self.dims.value = dict(outcome.loaded.dims)
        is_forward_only = all(node.phase == "forward" for node in outcome.loaded.nodes)
        self._training.layout.display = None if is_forward_only else "none"
        self._display.children = [self.view]
        self._show_extras()
        if old is not None:
            old.close()

    def _show_extras(self) -> None:
        outcome = self._outcome
        code = escape(outcome.study.code()) if outcome and self.code_button.value else ""
        self._code.value = code and f'<pre class="{VERBATIM}" style="line-height:1.4;white-space:pre-wrap">{code}</pre>'
        if outcome and self.baseline:
            self.comparison.value = _comparison_html(self.baseline, outcome.result)

    def _fail(self, message: str) -> None:
        self._error = message
        self.status.value = alert_html(message + ("\nBelow is the last good result." if self._outcome else ""))


def _comparison_html(baseline: Result, current: Result) -> str:
    pairs = [(baseline.summary[key], current.summary[key], text) for _, key, text in _COMPARED]
    rows = [
        [f"Baseline: {baseline.title}", *(text(old) for old, _, text in pairs)],
        ["Now", *(text(new) for _, new, text in pairs)],
        ["Change", *(f"{new / old - 1:+.1%}" if old else "" for old, new, _ in pairs)],
    ]
    return table_html(["", *(label for label, _, _ in _COMPARED)], rows, 1)


def _choice(label: str, words: Iterable[str], nothing: str, value: str = "") -> widgets.Dropdown:
    options = [(nothing, ""), *((word, word) for word in words)]
    return widgets.Dropdown(description=label, options=options, value=value, style=LABEL_STYLE, layout=_NARROW)


def _sizes(dims: object) -> dict[str, int]:
    if not isinstance(dims, Mapping | None):
        raise TilegradError(f"dims={dims!r} is not a dictionary. Give sizes by name, such as {{'batch': 8}}.")
    return {str(name): checked_integer(f"dims[{name!r}]", size, least=1) for name, size in (dims or {}).items()}


def _source(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise TilegradError(
            f"Explorer takes bundled names or paths, not a {type(source).__name__}. "
            "For objects in memory, show tilegrad.widgets.ResultView(tilegrad.analyze(graph, chip))."
        )
    return str(os.fspath(source))
