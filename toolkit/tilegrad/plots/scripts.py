"""What a browser is sent in order to draw: our runtime, Plotly's script, and figures."""

from __future__ import annotations

import gzip
from functools import cache
from importlib.resources import files

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

RUNTIME = files("tilegrad.plots").joinpath("runtime.js").read_text(encoding="utf-8")


def packed_figure(figure: go.Figure) -> bytes:
    return _packed(figure.to_json())


@cache
def packed_plotly() -> bytes:
    return _packed(get_plotlyjs())


def _packed(text: str) -> bytes:
    return gzip.compress(text.encode(errors="replace"), compresslevel=6, mtime=0)
