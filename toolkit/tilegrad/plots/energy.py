"""Energy by component."""

from __future__ import annotations

import plotly.graph_objects as go

from tilegrad.formatting import format_joules
from tilegrad.plots.notebook import Figure
from tilegrad.plots.style import BLUE, GREEN, GREY, ORANGE, frame, in_palette_order, label_rows, plain
from tilegrad.results.tables import Tables

_COMPONENTS_SHOWN = 16
_COLOURS = {"compute": BLUE, "memory": ORANGE, "link": GREEN, "static": GREY}


def energy_plot(result: Tables) -> go.Figure:
    """A bar a component, largest first. Past the first 16, the components of each kind share a bar.

    >>> import tilegrad as tg
    >>> energy_plot(tg.analyze("mlp", "edge_npu")).data[0].name
    'compute'
    """
    used = result.energy[result.energy.energy_j > 0].sort_values(["energy_j", "component"], ascending=[False, True])
    bars = used.head(_COMPONENTS_SHOWN)[["component", "kind", "energy_j"]].to_numpy().tolist()
    for kind, rest in used.iloc[_COMPONENTS_SHOWN:].groupby("kind"):
        bars.append([f"{len(rest)} more ({kind})", kind, rest.energy_j.sum()])
    total_j = float(used.energy_j.sum())
    traces = []
    for name in in_palette_order(used.kind, _COLOURS):
        joules = {lane: energy_j for lane, (_, kind, energy_j) in enumerate(bars) if kind == name}
        traces.append(
            go.Bar(
                name=plain(name),
                orientation="h",
                width=0.76,
                y=list(joules),
                x=list(joules.values()),
                text=[f"{format_joules(each)} ({each / total_j:.1%})" for each in joules.values()],
                textposition="outside",
                hovertext=[plain(bars[lane][0]) for lane in joules],
                hoverinfo="text",
                marker={"color": _COLOURS.get(name, GREY)},
            )
        )
    title = f"Energy of {plain(result.title)}: {format_joules(total_j)}"
    layout = frame(title, (0, 1.35 * max((bar[2] for bar in bars), default=1)), 132 + 26 * max(len(bars), 2))
    layout["barmode"] = "overlay"
    layout["xaxis"] |= {"title": {"text": "energy a step"}, "ticksuffix": "J", "minexponent": 0}
    label_rows(layout, [plain(bar[0], 26) for bar in bars], showgrid=False)
    return Figure(traces, layout)
