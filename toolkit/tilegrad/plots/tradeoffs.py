"""Peak memory compared: over budgets, and between steps."""

from __future__ import annotations

import math
from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from tilegrad.analysis.result import Result
from tilegrad.errors import TilegradError, listing
from tilegrad.formatting import byte_unit, format_bytes, format_seconds
from tilegrad.plots.arguments import results_by_label
from tilegrad.plots.notebook import Figure
from tilegrad.plots.style import GREY, INK, PHASE_COLOURS, ROLE_COLOURS, frame, in_palette_order, label_rows, plain
from tilegrad.results.occupancy import live_at

_NEEDED = ("budget_bytes", "peak_memory_bytes", "latency_s", "added_time_share")
_DASHED = {"type": "line", "line": {"color": INK, "width": 1.2, "dash": "dash"}}
_GAPS = "gaps"


def budget_plot(curve: pd.DataFrame) -> go.Figure:
    """Peak memory against step time, from the table that `budget_curve` gives.

    >>> import tilegrad as tg
    >>> len(budget_plot(tg.budget_curve("mlp", "edge_npu", ["1 GiB"])).data[0].x)
    1
    """
    if missing := [name for name in _NEEDED if not isinstance(curve, pd.DataFrame) or name not in curve]:
        raise TilegradError(f"budget_plot needs a table with {listing(missing)}. Give what budget_curve returns.")
    met = curve.dropna(subset="peak_memory_bytes").sort_values(["peak_memory_bytes", "budget_bytes"])
    if met.empty:
        raise TilegradError("No budget of this curve was met, so there is nothing to draw. See its column 'error'.")
    title = "Peak memory against step time"
    if len(met) < len(curve):
        title += f" ({len(curve) - len(met)} of {len(curve)} budgets cannot be met)"
    points = met.drop_duplicates(["peak_memory_bytes", "latency_s"])
    top_bytes = points.peak_memory_bytes.max()
    unit_bytes, unit = byte_unit(top_bytes)
    unit_s, time_unit = next(
        ((size, name) for size, name in ((1, "s"), (1e-3, "ms")) if points.latency_s.max() >= size), (1e-6, "µs")
    )
    trace = go.Scatter(
        x=(points.latency_s / unit_s).tolist(),
        y=(points.peak_memory_bytes / unit_bytes).tolist(),
        mode="lines+markers+text",
        line={"color": PHASE_COLOURS["recompute"]},
        marker={"size": 9},
        text=[f"{share:+.1%}" for share in points.added_time_share],
        textposition="top right",
        cliponaxis=False,
        hovertext=[
            f"<b>budget {format_bytes(row['budget_bytes'])}</b><br>peak {format_bytes(row['peak_memory_bytes'])}<br>"
            f"{format_seconds(row['latency_s'])}, {row['added_time_share']:+.1%} against no budget"
            for row in points.to_dict("records")
        ],
        hoverinfo="text",
    )
    layout = frame(title, None, height=380)
    layout["showlegend"] = False
    layout["margin"] |= {"r": 48}
    layout["xaxis"]["title"] = {"text": f"step time ({time_unit})"}
    layout["yaxis"] = {"title": {"text": f"peak memory ({unit})"}, "range": [0, 1.15 * top_bytes / unit_bytes]}
    if (capacity_bytes := curve.attrs.get("offchip_capacity_bytes", math.inf)) <= 1.1 * top_bytes:
        level = capacity_bytes / unit_bytes
        layout["shapes"] = [_DASHED | {"xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level}]
        label = {"xref": "paper", "x": 1, "y": level, "yanchor": "bottom", "showarrow": False}
        layout["annotations"] = [label | {"text": f"capacity {format_bytes(capacity_bytes)}"}]
    return Figure([trace], layout)


def peak_plot(results: Result | Mapping[str, Result]) -> go.Figure:
    """A bar for each result's off-chip peak, split by the roles that are live at its fullest cycle.

    >>> import tilegrad as tg
    >>> peak_plot({"FP32": tg.analyze("mlp", "edge_npu")}).layout.yaxis.ticktext
    ('FP32',)
    """
    labelled = results_by_label(results, "peak_plot")
    summaries = [result.summary for result in labelled.values()]
    peaks = pd.Series([summary["peak_memory_bytes"] for summary in summaries])
    sizes = pd.DataFrame([live_at(result).groupby("role").size_bytes.sum().to_dict() for result in labelled.values()])
    sizes = sizes.reindex(peaks.index).fillna(0)[in_palette_order(sizes.columns, ROLE_COLOURS)]
    sizes[_GAPS] = peaks - sizes.sum(axis=1)
    unit_bytes, unit = byte_unit(peaks.max())
    traces = [
        go.Bar(
            name=plain(role),
            orientation="h",
            x=(sizes[role] / unit_bytes).tolist(),
            y=sizes.index.tolist(),
            marker={"color": ROLE_COLOURS.get(role, GREY)},
            hovertext=[f"{plain(role)}: {format_bytes(size)}" for size in sizes[role]],
            hoverinfo="text",
        )
        for role in sizes.columns
    ]
    right = 1.02 * max(peaks.max(), 1) / unit_bytes
    layout = frame("What is live at the peak", (0, right), height=152 + 34 * max(len(labelled), 2))
    layout["barmode"] = "stack"
    layout["margin"]["r"] = 140
    layout["xaxis"]["title"] = {"text": unit}
    label_rows(layout, [plain(label, 26) for label in labelled])
    beside = {"xref": "paper", "x": 1, "xanchor": "left", "showarrow": False}
    layout["annotations"] = [
        beside | {"y": row, "text": f"{format_bytes(each['peak_memory_bytes'])}, {format_seconds(each['latency_s'])}"}
        for row, each in enumerate(summaries)
    ]
    levels = [summary["offchip_capacity_bytes"] / unit_bytes for summary in summaries]
    marks = [(row, level) for row, level in enumerate(levels) if level <= right]
    layout["shapes"] = [_DASHED | {"x0": level, "x1": level, "y0": row - 0.5, "y1": row + 0.5} for row, level in marks]
    if marks:
        layout["xaxis"]["title"]["text"] += " (the dashed line is the capacity)"
    return Figure(traces, layout)
