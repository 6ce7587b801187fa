"""A memory's addresses against time."""

from __future__ import annotations

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tilegrad.formatting import byte_unit, format_bytes
from tilegrad.plots.arguments import time_window
from tilegrad.plots.notebook import Figure
from tilegrad.plots.style import GREY, INK, ROLE_COLOURS, Window, in_palette_order, plain, time_frame
from tilegrad.plots.timeline import MAX_BARS
from tilegrad.results.occupancy import buffers_in, memory_record
from tilegrad.results.tables import Tables

_EDGES = ["start_cycle", "end_cycle", "offset_bytes", "top_bytes"]


def address_map(result: Tables, memory: str | None = None, window: Window | None = None) -> go.Figure:
    """Each buffer as a rectangle over its cycles and addresses, coloured by role. The rest is free.

    Merged blocks are paler where they are partly free.

    >>> import tilegrad as tg
    >>> "parameter" in [trace.name for trace in address_map(tg.analyze("mlp", "edge_npu")).data]
    True
    """
    window, clock_hz = time_window(result, window), result.summary["clock_hz"]
    record = memory_record(result, memory)
    peak_bytes, capacity_bytes = record["peak_bytes"], record["capacity_bytes"]
    unit_bytes, unit = byte_unit(peak_bytes)
    blocks = address_blocks(result, memory, window)
    roles = in_palette_order(buffers_in(result, memory).role.unique(), ROLE_COLOURS)
    traces = [_trace(role, blocks[blocks.role == role], window, peak_bytes, clock_hz) for role in roles]

    title = f"Addresses in {plain(record['memory'], 40)}: peak {format_bytes(peak_bytes)}"
    title += f", capacity {format_bytes(capacity_bytes)}"
    layout = time_frame(title, window, clock_hz, height=420)
    if (blocks["count"] > 1).any():
        merged = f"{blocks['count'].sum():,} buffers merged into {len(blocks):,} blocks"
        layout["title"]["subtitle"] = {"text": merged, "font": {"size": 11}}
        layout["margin"]["t"] = 60
    layout |= {"barmode": "overlay", "hovermode": "closest"}
    layout["xaxis"]["showgrid"] = False
    top = 1.04 * max(peak_bytes, 1) / unit_bytes
    layout["yaxis"] = {"title": {"text": f"address ({unit})"}, "range": [0, top], "showgrid": False, "ticks": "outside"}
    if capacity_bytes < peak_bytes:
        level = capacity_bytes / unit_bytes
        across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level}
        layout["shapes"] = [across | {"line": {"color": INK, "width": 1.5, "dash": "dash"}}]
        label = {"xref": "paper", "x": 1, "y": level, "yanchor": "bottom", "showarrow": False, "bgcolor": "white"}
        layout["annotations"] = [label | {"text": f"capacity, exceeded by {format_bytes(peak_bytes - capacity_bytes)}"}]
    return Figure(traces, layout)


def address_blocks(
    result: Tables, memory: str | None = None, window: Window | None = None, max_blocks: int = MAX_BARS
) -> pd.DataFrame:
    """The rectangles in a window: at most `max_blocks`, or one a role if there are more roles than that.

    A block spans `start_cycle` to `end_cycle` and `offset_bytes` to `top_bytes`. It stands for `count` buffers of one
    role, which cover `filled_share` of it. Its other columns are those of the buffer that covers the most.

    >>> import tilegrad as tg
    >>> len(address_blocks(tg.analyze("mlp", "edge_npu"), "sram", max_blocks=20)) <= 20
    True
    """
    start, end = time_window(result, window)
    buffers = buffers_in(result, memory)
    buffers = buffers[(buffers.start_cycle < end) & (buffers.end_cycle > start)].reset_index(drop=True)
    blocks = buffers.assign(top_bytes=buffers.offset_bytes + buffers.size_bytes, count=1, filled_share=1.0)
    return blocks if len(blocks) <= max_blocks else _merged(blocks, (start, end), max_blocks)


def _merged(blocks: pd.DataFrame, window: Window, max_blocks: int) -> pd.DataFrame:
    """Join the buffers of a role whose corners share cells of a grid, so that no edge moves by more than a cell."""
    area = _area(blocks)
    times = (blocks[_EDGES[:2]].to_numpy(float).clip(*window) - window[0]) / (window[1] - window[0])
    addresses = blocks[_EDGES[2:]].to_numpy(float) / max(blocks.top_bytes.max(), 1)
    corners = np.hstack([times, addresses]).clip(max=1 - 1e-9)
    roles = pd.factorize(blocks.role)[0]
    # The largest in view stay whole: they are the ones that people look for.
    whole_count = max(max_blocks - roles.max() - 1, 0) // 10
    whole = np.argsort(-np.diff(times)[:, 0] * np.diff(addresses)[:, 0], kind="stable")[:whole_count]
    whole = whole[np.diff(times)[whole, 0] >= 1 / 1000]  # one thinner than a pixel would be drawn too wide
    cells = 512
    while True:
        grid = np.array([2 * cells - 1, 2 * cells - 1, cells, cells])  # the plot is about twice as wide as high
        keys = np.ravel_multi_index((roles, *(corners * grid).astype(int).T), (roles.max() + 1, *grid))
        keys[whole] = -1 - whole
        if cells == 1 or len(pd.unique(keys)) <= max_blocks:
            break
        cells = cells * 4 // 5
    groups = blocks.groupby(keys)
    spans = groups.agg(dict(zip([*_EDGES, "count"], ["min", "max", "min", "max", "sum"], strict=True)))
    largest = blocks.loc[area.groupby(keys).idxmax()].set_index(spans.index).drop(columns=spans.columns)
    merged = largest.join(spans).assign(filled_share=area.groupby(keys).sum() / _area(spans).clip(lower=1))
    return merged.sort_values(["start_cycle", "offset_bytes", "buffer"], ignore_index=True)


def _area(blocks: pd.DataFrame) -> pd.Series[float]:
    return (blocks.end_cycle - blocks.start_cycle).astype(float) * (blocks.top_bytes - blocks.offset_bytes)


def _trace(role: str, blocks: pd.DataFrame, window: Window, peak_bytes: int, clock_hz: float) -> go.Bar:
    unit_bytes, _ = byte_unit(peak_bytes)
    start, end, bottom, top = blocks[_EDGES].to_numpy(float).T
    # An outline parts neighbours, but it would hide a block of only a few pixels.
    roomy = (end - start > (window[1] - window[0]) / 200) & (top - bottom > peak_bytes / 120)
    return go.Bar(
        name=plain(role),
        orientation="h",
        base=(start / clock_hz).tolist(),
        x=((end - start) / clock_hz).tolist(),
        y=((bottom + top) / 2 / unit_bytes).tolist(),
        width=((top - bottom) / unit_bytes).tolist(),
        marker={
            "color": ROLE_COLOURS.get(role, GREY),
            "opacity": (0.2 + 0.8 * blocks.filled_share.clip(upper=1)).tolist(),
            "line": {"color": "white", "width": np.where(roomy & (blocks["count"] == 1), 0.5, 0).tolist()},
        },
        customdata=blocks.buffer.tolist(),
        hovertext=_hover_texts(blocks),
        hoverinfo="text",
    )


def _hover_texts(blocks: pd.DataFrame) -> list[str]:
    texts = []
    for block in blocks.to_dict("records"):
        tensor = f"<b>{plain(block['tensor'])}</b> ({plain(block['role'])}, {format_bytes(block['size_bytes'])})"
        lines = [tensor, f"region: {plain(block['region'])}"]
        if block["count"] > 1:
            lines = [f"<b>{block['count']:,} buffers</b>, {block['filled_share']:.0%} filled", f"largest: {tensor}"]
        lines.append(f"bytes {block['offset_bytes']:,} to {block['top_bytes']:,}")
        lines.append(f"cycles {block['start_cycle']:,} to {block['end_cycle']:,}")
        texts.append("<br>".join(lines))
    return texts
