"""A result as one page that opens offline."""

from __future__ import annotations

import os
from html import escape
from pathlib import Path

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from tilegrad.analysis.result import Result
from tilegrad.files import write_atomically
from tilegrad.plots.memory import memory_plot, used_memories
from tilegrad.plots.summary import energy_html, memories_html, operators_html, summary_html
from tilegrad.plots.timeline import gantt

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>body {{font: 14px system-ui, sans-serif; color: #222; max-width: 1250px; margin: 24px auto; padding: 0 16px}}
h2 {{font-size: 17px; margin-top: 28px}}</style>
<script>{plotly}</script>
</head>
<body>
{summary}
<div id="gantt"></div>
<label>Memory <select id="memory-choice">{options}</select></label>
<div id="memory"></div>
{tables}
<script>
const config = {{responsive: true, displaylogo: false}};
const memories = [{memories}];
const choice = document.getElementById("memory-choice");
choice.onchange = () => Plotly.newPlot("memory", {{...memories[choice.selectedIndex], config}});
choice.onchange();
Plotly.newPlot("gantt", {{...{gantt}, config}});
</script>
</body>
</html>
"""


def write_report(result: Result, path: str | os.PathLike[str]) -> Path:
    """Write the summary, the figures and the main tables to one file that needs no network."""
    memories = used_memories(result)
    page = _PAGE.format(
        title=escape(result.title),
        plotly=get_plotlyjs(),
        summary=summary_html(result),
        gantt=_script_json(gantt(result)),
        options="".join(f"<option>{escape(name)}</option>" for name in memories),
        memories=",".join(_script_json(memory_plot(result, name)) for name in memories),
        tables=f"<h2>Slowest operators</h2>{operators_html(result)}<h2>Energy</h2>{energy_html(result)}"
        f"<h2>Memories</h2>{memories_html(result)}",
    )
    return write_atomically(path, page.encode())


def _script_json(figure: go.Figure) -> str:
    """JSON in which no name can close the script element."""
    return str(figure.to_json()).replace("<", "\\u003c")
