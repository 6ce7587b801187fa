"""A result's headline figures and main tables as HTML, for a notebook cell, a widget or the report."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from tilegrad.analysis.result import Result
from tilegrad.formatting import format_bytes, format_joules
from tilegrad.plots.markup import VERBATIM, alert_html, table_html

_OPERATORS_SHOWN = 20
_CARD = "border:1px solid #8886;border-radius:6px;padding:8px 12px;flex-basis:min-content;line-height:1.45"


def summary_html(result: Result) -> str:
    """The headline figures, notes and removed nodes. It takes its colours from the page, light or dark."""
    cards = "".join(
        f'<div style="{_CARD};flex-grow:{len(context)}"><div style="opacity:.75;white-space:nowrap">{label}</div>'
        f'<div style="font-size:1.5em;white-space:nowrap">{figure}</div>'
        f'<div style="opacity:.75;font-size:.85em">{context}</div></div>'
        for label, figure, context in result.headlines()
    )
    warning = "" if result.summary["fits"] else alert_html("This step does not fit in off-chip memory.")
    return (
        f'<div class="tilegrad-summary {VERBATIM}"><h3>{escape(result.title)}</h3>{warning}'
        f'<div style="display:flex;flex-wrap:wrap;gap:8px;margin-bottom:8px">{cards}</div>'
        f"{_list_html('Notes', result.notes, expanded=len(result.notes) <= 5)}"
        f"{_list_html('Nodes removed because no output needs them', result.removed, expanded=False)}</div>"
    )


def operators_html(result: Result) -> str:
    slowest = result.operators.sort_values(["cycles", "node"], ascending=[False, True]).head(_OPERATORS_SHOWN)
    rows = (
        (row["node"], row["op_type"], row["phase"], f"{row['cycles']:,.0f}", f"{row['macs']:,}", format_joules(energy))
        for row, energy in zip(slowest.to_dict("records"), slowest.energy_j, strict=True)
    )
    return table_html(("Node", "Type", "Phase", "Cycles", "MACs", "Energy"), rows, text_columns=3)


def energy_html(result: Result) -> str:
    parts = result.energy.sort_values(["energy_j", "component"], ascending=[False, True])
    total_j = parts.energy_j.sum()
    rows = (
        (row["component"], row["kind"], format_joules(row["energy_j"]), f"{row['energy_j'] / total_j:.1%}")
        for row in parts[parts.energy_j > 0].to_dict("records")
    )
    return table_html(("Component", "Kind", "Energy", "Share"), rows, text_columns=2)


def memories_html(result: Result) -> str:
    rows = (
        (row["memory"], format_bytes(row["peak_bytes"]), format_bytes(row["capacity_bytes"]))
        for row in result.memories.to_dict("records")
    )
    return table_html(("Memory", "Peak", "Capacity"), rows, text_columns=1)


def _list_html(heading: str, items: Sequence[str], expanded: bool) -> str:
    if not items:
        return ""
    body = "".join(f"<li>{escape(item)}</li>" for item in items)
    return (
        f"<details{' open' if expanded else ''}><summary>{heading} ({len(items):,})</summary>"
        f'<ul style="margin:0;line-height:1.5">{body}</ul></details>'
    )
