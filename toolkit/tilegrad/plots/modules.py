"""Time, energy and memory by module."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from tilegrad.arguments import checked_flag
from tilegrad.errors import require_choice
from tilegrad.formatting import format_bytes, format_joules, format_seconds
from tilegrad.plots.notebook import Figure
from tilegrad.plots.style import GREY, PHASE_COLOURS, frame, in_palette_order, label_rows, plain
from tilegrad.results.breakdown import operator_shares
from tilegrad.results.modules import UNNAMED
from tilegrad.results.occupancy import buffers_in, fullest_cycle
from tilegrad.results.tables import Tables

_NUMBERED = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a path that is all digits
_ROWS_SHOWN = 24
_OPENED_SHARE = 0.6  # a part with more of the time says little, so its own parts are shown in its place
_MEASURES = (
    ("time_s", "Time", format_seconds),
    ("energy_j", "Energy", format_joules),
    ("size_bytes", "Peak memory", format_bytes),
)


def joined_repeats(modules: pd.Series[str]) -> pd.Series[str]:
    """`layers.0.mlp` and `layers.1.mlp` both become `layers.*.mlp`."""
    return modules.map({name: _NUMBERED.sub("*", name) for name in modules.unique()})


def module_parts(result: Tables, module: str = "", join_repeats: bool = True) -> pd.DataFrame:
    """Each operator and each buffer that is live at the peak, within `module`.

    `part` is the row that it is shown in, and `opens` the module behind that row, or "" for an operator or a tensor.
    """
    buffers, cycle = buffers_in(result, None), fullest_cycle(result)
    live = buffers[(buffers.start_cycle <= cycle) & (cycle < buffers.end_cycle)]
    tensors = live[["role", "size_bytes"]].assign(module=live.get("module", UNNAMED), leaf=live.role + " tensors")
    operators = operator_shares(result)
    items = pd.concat([operators.assign(leaf=operators.op_type), tensors], ignore_index=True)
    items = items.fillna({key: 0 for key, _, _ in _MEASURES}).astype({"module": str})
    if checked_flag("join_repeats", join_repeats) and not _NUMBERED.search(str(module)):
        items["module"] = joined_repeats(items.module)
    paths = [name.split(".") for name in items.module.unique()]
    if module != "":
        require_choice("module", module, {".".join(path[: end + 1]) for path in paths for end in range(len(path))})
    prefix = f"{module}." if module else ""
    items = items[(items.module + ".").str.startswith(prefix)]
    items = items.assign(opens=_children(items.module, prefix))
    while len(opened := _dominant(items)):
        items.loc[opened.index, "opens"] = _children(opened.module, f"{opened.opens.iloc[0]}.")
    return items.assign(part=items.opens.str.removeprefix(prefix).where(items.opens != "", items.leaf))


def _children(modules: pd.Series[str], prefix: str) -> pd.Series[str]:
    def child(name: str) -> str:
        return prefix + name[len(prefix) :].partition(".")[0] if len(name) >= len(prefix) else ""

    return modules.map(child).astype(str)


def _dominant(items: pd.DataFrame) -> pd.DataFrame:
    """What lies deeper inside a part that takes most of the time, or that has only one part itself."""
    for name, inside in items[(items.opens != "") & (items.opens != items.module)].groupby("opens"):
        is_chain = _children(items.module[items.opens == name], f"{name}.").nunique() == 1
        if is_chain or inside.time_s.sum() > _OPENED_SHARE * items.time_s.sum():
            return inside
    return items[:0]


def module_plot(result: Tables, module: str = "", join_repeats: bool = True) -> go.Figure:
    """A row for each part of a module. A bar's `customdata` is the module that its row opens.

    >>> import tilegrad as tg
    >>> module_plot(tg.analyze("mlp", "edge_npu")).layout.yaxis.ticktext[0]
    'fc1'
    """
    items = module_parts(result, module, join_repeats)
    totals = items.groupby("part")[[key for key, _, _ in _MEASURES]].sum().astype(float)
    totals = totals[totals.any(axis=1)]
    weights = (totals / totals.sum()).fillna(0).max(axis=1)
    kept = totals.loc[weights.nlargest(_ROWS_SHOWN).index].sort_values("time_s", ascending=False, kind="stable")
    labels = list(kept.index)
    opens = [items.opens[items.part == label].iloc[0] for label in labels]
    if len(totals) > len(kept):
        labels, opens = [*labels, f"{len(totals) - len(kept):,} more"], [*opens, ""]
    items = items[items.part.isin(totals.index)]
    items = items.assign(row=items.part.map({label: row for row, label in enumerate(kept.index)}).fillna(len(kept)))

    layout = frame(f"{plain(module or result.workload, 60)}, by module", None, 130 + 24 * max(len(labels), 2))
    layout["margin"] |= {"r": 8, "t": 64, "b": 36}
    layout |= {"barmode": "stack", "hovermode": "closest", "annotations": []}
    label_rows(layout, [plain(label, 34) for label in labels], showgrid=False, fixedrange=True)
    traces = []
    for column, (key, title, text) in enumerate(_MEASURES):
        axis, sums = ("", "2", "3")[column], items.groupby("row")[key].sum()
        place = {"domain": [column / 3, (column + 0.97) / 3], "range": [0, 1.7 * sums.max() if sums.any() else 1]}
        layout[f"xaxis{axis}"] = place | {"visible": False, "fixedrange": True}
        note = {"xref": f"x{axis}", "xanchor": "left", "showarrow": False}
        heading = f"<b>{title}</b><br>{text(sums.sum())}"
        layout["annotations"] += [
            note | {"x": 0, "yref": "paper", "y": 1, "yanchor": "bottom", "align": "left", "text": heading},
            *(note | {"x": total, "y": row, "text": text(total), "font": {"size": 11}} for row, total in sums.items()),
        ]
        traces += [trace.update(xaxis=f"x{axis}") for trace in _bars(items, key, text, labels, opens)]
    return Figure(traces, layout)


def _bars(items: pd.DataFrame, key: str, text: Any, labels: list[str], opens: list[str]) -> list[go.Bar]:
    """Time and energy are stacked by phase."""
    kinds, bars = items.phase if key != "size_bytes" else pd.Series("live", items.index), []
    for name in in_palette_order(kinds.dropna(), PHASE_COLOURS):
        sums = items[kinds == name].groupby("row")[key].sum()
        rows = [int(row) for row in sums.index]
        hovers = [
            f"<b>{plain(labels[row])}</b><br>{plain(name)}: {text(value)}, {value / (items[key].sum() or 1):.1%}"
            for row, value in zip(rows, sums, strict=True)
        ]
        bar = go.Bar(name=plain(name), orientation="h", y=rows, x=sums.tolist(), width=0.72, hovertext=hovers)
        style = {"color": PHASE_COLOURS.get(name, GREY), "line": {"color": "white", "width": 0.5}}
        bar.update(marker=style, legendgroup=name, showlegend=key == "time_s", hoverinfo="text")
        bars.append(bar.update(customdata=[opens[row] for row in rows]))
    return bars
