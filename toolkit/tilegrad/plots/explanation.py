"""An explanation as HTML."""

from __future__ import annotations

from html import escape

from tilegrad.analysis.explanation import Explanation
from tilegrad.plots.markup import VERBATIM, table_html

_ROWS_SHOWN = 6


def explanation_html(explanation: Explanation) -> str:
    """The sentences, the busiest resources and the longest steps of the critical path."""
    first, *rest = map(escape, explanation.sentences())
    busiest = explanation.utilisation.head(_ROWS_SHOWN).to_dict("records")
    longest = explanation.critical_path.sort_values("cycles", ascending=False, kind="stable").head(_ROWS_SHOWN)
    resources = [(row["resource"], row["kind"], f"{row['share']:.0%}") for row in busiest]
    steps = [
        (f"{row['kind']} {row['number']} ({row['name']})", row["waited_for"], f"{row['cycles']:,}")
        for row in longest.to_dict("records")
    ]
    return (
        f'<div class="{VERBATIM}"><p><b>{first}</b><br>{"<br>".join(rest)}</p>'
        f"{table_html(('Resource', 'Kind', 'Busy'), resources, 2)}<br>"
        f"{table_html(('Longest on the critical path', 'Waited for', 'Cycles'), steps, 2)}</div>"
    )
