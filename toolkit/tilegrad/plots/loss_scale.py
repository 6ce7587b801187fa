"""Loss and loss scale over the steps of one or more training runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import cycle
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tilegrad.backend import Trainer
from tilegrad.backend.numerics import gradient_format
from tilegrad.errors import TilegradError, listing
from tilegrad.plots.notebook import Figure
from tilegrad.plots.style import INK, RUN_COLOURS, frame, plain

Run: TypeAlias = Trainer | pd.DataFrame

_NEEDED = ("step", "loss", "scale", "skipped")
# Good runs lie on top of one another, so each is thinner than the one before it.
_WIDEST, _THINNEST = 6.0, 1.5
_MARKS = {"skipped": "x-thin", "retried": "circle-open"}


def loss_scale_plot(runs: Run | Mapping[str, Run]) -> go.Figure:
    """Loss above and log2 of the scale below, for trainers or their histories by label.

    A cross marks a skipped step and a ring a retried one. The traces depend only on the labels, not on the steps.

    >>> history = pd.DataFrame({"step": [0, 1], "loss": [2.0, 1.0], "scale": [8.0, 4.0], "skipped": [True, False]})
    >>> [list(trace.y) for trace in loss_scale_plot({"FP16": history}).data if trace.meta == "scale"]
    [[3.0, 2.0]]
    """
    histories = _histories(runs)
    traces = []
    widths = np.linspace(min(_WIDEST, 2 * len(histories)), _THINNEST, len(histories))
    for (label, history), colour, width in zip(histories.items(), cycle(RUN_COLOURS), widths.tolist()):
        traces += _traces(label, history, colour, width)
    marked = {kind for trace in traces if (kind := trace.meta) in _MARKS and len(trace.x)}
    for kind in _MARKS:
        key = {"x": [None], "y": [None], "mode": "markers", "marker": _marker(kind, INK)}
        traces.append(go.Scatter(**key, name=f"{kind} step", meta="key", showlegend=kind in marked))

    losses = np.concatenate([history.loss.to_numpy(float) for history in histories.values()])
    scales = np.concatenate([history.scale.to_numpy(float) for history in histories.values()])
    last_step = max([1, *(history.step.max() for history in histories.values() if len(history))])
    layout = frame("Loss and loss scale", (-0.01 * last_step, 1.01 * last_step), height=500)
    layout["xaxis"] |= {"title": {"text": "step"}, "anchor": "y2", "dtick": 1 if last_step < 10 else None}
    layout["yaxis"] = {"title": {"text": "loss"}, "domain": [0.42, 1], "exponentformat": "power", "zeroline": False}
    finite = losses[np.isfinite(losses)]
    if finite.size and 0 < 10 * finite.min() < finite.max():
        layout["yaxis"] |= {"type": "log", "dtick": math.ceil(math.log10(finite.max() / finite.min()) / 8)}
    low, high = np.log2([scales.min(), scales.max()]) if scales.size else (0, 0)
    margin = 1 + (high - low) / 12
    layout["yaxis2"] = {
        "title": {"text": "log<sub>2</sub> scale"},
        "domain": [0, 0.36],
        "range": [low - margin, high + margin],
        "zeroline": False,
    }
    return Figure(traces, layout)


def _histories(runs: object) -> dict[object, pd.DataFrame]:
    if isinstance(runs, Trainer | pd.DataFrame):
        runs = {gradient_format(runs.graph).upper() if isinstance(runs, Trainer) else "run": runs}
    if not isinstance(runs, Mapping) or not runs:
        given = "an empty dictionary" if isinstance(runs, Mapping) else f"a {type(runs).__name__}"
        raise TilegradError(f"loss_scale_plot was given {given}. Give runs by label, such as {{'FP16': trainer}}.")
    histories = {}
    for label, run in runs.items():
        history = run.history if isinstance(run, Trainer) else run
        if not isinstance(history, pd.DataFrame):
            raise TilegradError(f"The run {label!r} is a {type(run).__name__}. Give a tg.Trainer or its history.")
        if missing := [column for column in _NEEDED if column not in history]:
            raise TilegradError(f"The history of {label!r} lacks {listing(missing)}. Give all of trainer.history.")
        for column in _NEEDED:
            if not pd.api.types.is_numeric_dtype(history[column]):
                raise TilegradError(
                    f"In the history of {label!r}, {column} holds {history[column].dtype}. Give numbers."
                )
        if not history.scale.between(0, math.inf, inclusive="neither").all():
            raise TilegradError(f"The history of {label!r} has a scale with no log2. Give finite scales above 0.")
        histories[label] = history if "retries" in history else history.assign(retries=0)
    return histories


def _traces(label: object, history: pd.DataFrame, colour: str, width: float) -> list[go.Scatter]:
    texts = np.array([_hover_text(label, row) for row in history.to_dict("records")], dtype=object)
    exponents = np.log2(history.scale.to_numpy(float))

    def trace(kind: str, heights: Any, rows: Any = slice(None), **style: Any) -> go.Scatter:
        return go.Scatter(
            x=history.step.to_numpy()[rows].tolist(),
            y=heights[rows].tolist(),
            yaxis="y" if kind == "loss" else "y2",
            name=plain(label, 40),
            meta=kind,
            legendgroup=repr(label),
            showlegend=kind == "loss",
            hovertext=texts[rows].tolist(),
            hoverinfo="text",
            **style,
        )

    mode = "lines+markers" if len(history) == 1 else "lines"
    line = {"color": colour, "width": width}
    marks = {"skipped": history.skipped.to_numpy(bool), "retried": (history.retries > 0).to_numpy()}
    return [
        trace("loss", history.loss.to_numpy(float), mode=mode, line=line),
        trace("scale", exponents, mode=mode, line=line | {"shape": "hv"}),
        *(trace(kind, exponents, rows, mode="markers", marker=_marker(kind, colour)) for kind, rows in marks.items()),
    ]


def _marker(kind: str, colour: str) -> dict[str, Any]:
    return {"symbol": _MARKS[kind], "size": 8, "color": colour, "line": {"color": colour, "width": 1.5}}


def _hover_text(label: object, row: Mapping[Any, Any]) -> str:
    lines = [
        f"<b>{plain(label)}</b>, step {row['step']:,}{', skipped' if row['skipped'] else ''}",
        f"loss {row['loss']:.4g}, scale 2<sup>{math.log2(row['scale']):.4g}</sup>",
    ]
    if row["retries"] > 0:
        lines.append(f"retries: {row['retries']}")
    if isinstance(tensor := row.get("first_overflow"), str) and tensor:
        lines.append(f"first overflow: {plain(tensor)}")
    if pd.notna(norm := row.get("grad_norm")):
        lines.append(f"gradient norm {norm:.3g}")
    if pd.notna(share := row.get("flushed_share")):
        lines.append(f"{share:.1%} of gradient values flushed to zero")
    return "<br>".join(lines)
