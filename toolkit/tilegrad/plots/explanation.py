"""An explanation as HTML."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from tilegrad.analysis.explanation import Explanation
from tilegrad.formatting import format_seconds
from tilegrad.plots.markup import VERBATIM, table_html
from tilegrad.results.bottleneck import cause_text

_ROWS_SHOWN = 6


def explanation_html(explanation: Explanation, sentences: Sequence[str]) -> str:
    """The sentences, what the critical path is spent on, and its longest steps."""
    first, *rest = map(escape, sentences)
    clock_hz = explanation.result.summary["clock_hz"]
    longest = explanation.critical_path.sort_values("cycles", ascending=False, kind="stable").head(_ROWS_SHOWN)
    causes = [
        (cause_text(row), f"{row['share']:.0%}", f"{row['estimated_speedup']:.2f}")
        for row in explanation.causes[explanation.causes.share >= 0.005].to_dict("records")
    ]
    steps = [
        (f"{row['kind']} {row['number']} ({row['name']})", row["waited_for"], format_seconds(row["cycles"] / clock_hz))
        for row in longest.to_dict("records")
    ]
    return (
        f'<div class="{VERBATIM}"><p><b>{first}</b><br>{"<br>".join(rest)}</p>'
        f"{table_html(('The critical path is spent on', 'Share', 'Speed-up if doubled (estimate)'), causes, 1)}<br>"
        f"{table_html(('Longest on the critical path', 'Started after', 'Takes'), steps, 2)}</div>"
    )
