"""The roofline plot."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tilegrad.errors import TilegradError
from tilegrad.formatting import format_bytes, format_si
from tilegrad.plots.notebook import Figure
from tilegrad.plots.style import GREY, INK, PHASE_COLOURS, frame, in_palette_order, plain
from tilegrad.results.breakdown import transfer_owners
from tilegrad.results.tables import Tables


def roofline_points(result: Tables) -> pd.DataFrame:
    """A row for each group with MACs. Its `cycles` are those in which one of its tasks or off-chip transfers runs.

    >>> import tilegrad as tg
    >>> result = tg.analyze("mlp", "edge_npu")
    >>> int(roofline_points(result).macs.sum()) == result.summary["macs"]
    True
    """
    keys, spans = ["group_number", "node", "phase"], ["start_cycle", "end_cycle", "macs", "size_bytes"]
    owners = result.tasks[keys].iloc[transfer_owners(result)].set_axis(result.transfers.index)
    moved = result.transfers.assign(macs=0, **owners)[(result.transfers.hop == 0) & (result.transfers.kind != "move")]
    events = pd.concat([result.tasks.assign(size_bytes=0)[[*keys, *spans]], moved[[*keys, *spans]]])
    rows = []
    for (_, node, phase), group in events.sort_values("start_cycle").groupby(keys):
        if macs := int(group.macs.sum()):
            reach = np.maximum.accumulate(group.end_cycle.to_numpy())
            cycles = max(1, int((reach - np.maximum(group.start_cycle.to_numpy(), np.r_[0, reach[:-1]])).sum()))
            size = int(group.size_bytes.sum())
            rows.append((node, phase, macs, size, cycles, macs / size if size else math.inf, macs / cycles))
    return pd.DataFrame(
        rows, columns=["node", "phase", "macs", "offchip_bytes", "cycles", "macs_per_byte", "macs_per_cycle"]
    )


def roofline(result: Tables) -> go.Figure:
    """A point a group, under the roofs of compute and off-chip bandwidth. A larger point takes longer.

    >>> import tilegrad as tg
    >>> [trace.name.split(",")[0] for trace in roofline(tg.analyze("mlp", "edge_npu")).data[:2]]
    ['off-chip roof', 'compute roof']
    """
    if "peak_macs_per_cycle" not in result.summary:
        raise TilegradError(f"The summary of {result.title} lacks the chip's peak rates. Analyse the step again.")
    peak, bandwidth = result.summary["peak_macs_per_cycle"], result.summary["offchip_bytes_per_cycle"]
    points = roofline_points(result)
    ridge = peak / bandwidth if peak and bandwidth else 1
    finite = [ridge, *points.macs_per_byte[points.macs_per_byte < math.inf]]
    left, right = min(finite) / 4, max(finite) * 4
    roofs = (
        (f"off-chip roof, {bandwidth:,.5g} B/cycle", [left, ridge], [left * bandwidth, peak], "dash"),
        (f"compute roof, {peak:,.0f} MAC/cycle", [ridge, right], [peak, peak], "solid"),
    )
    traces = [
        go.Scatter(name=name, x=x, y=y, mode="lines", line={"color": INK, "dash": dash}, hoverinfo="skip")
        for name, x, y, dash in roofs
    ]
    for phase in in_palette_order(points.phase, PHASE_COLOURS):
        traces.append(_trace(phase, points[points.phase == phase], right / 1.25, points.cycles.max()))
    title = f"Roofline of {plain(result.title)}{'' if len(points) else ': the step has no MACs'}"
    layout = frame(title, (math.log10(left), math.log10(right)), height=460)
    layout["margin"]["l"] = 80
    scale = {"type": "log", "dtick": "D2", "minorloglabels": "complete", "exponentformat": "SI"}
    label = "MACs a byte of off-chip traffic" + (" (▶ has no traffic)" if (points.offchip_bytes == 0).any() else "")
    layout["xaxis"] |= {**scale, "title": {"text": label}}
    layout["yaxis"] = {**scale, "title": {"text": "MACs a cycle"}}
    return Figure(traces, layout)


def _trace(phase: str, points: pd.DataFrame, edge: float, most_cycles: int) -> go.Scatter:
    return go.Scatter(
        name=plain(phase),
        x=points.macs_per_byte.clip(upper=edge).tolist(),
        y=points.macs_per_cycle.tolist(),
        mode="markers",
        marker={
            "color": PHASE_COLOURS.get(phase, GREY),
            "size": (7 + 13 * np.sqrt(points.cycles / most_cycles)).tolist(),
            "symbol": ["circle" if size else "triangle-right" for size in points.offchip_bytes],
            "opacity": 0.7,
        },
        hovertext=[
            f"<b>{plain(row['node'])}</b><br>{format_si(row['macs'], 'MAC')} in {row['cycles']:,} cycles"
            f"<br>{format_bytes(row['offchip_bytes'])} off chip"
            for row in points.to_dict("records")
        ],
        hoverinfo="text",
    )
