"""Figures as PNG and SVG files."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

import plotly.graph_objects as go
import plotly.io as pio

from tilegrad.arguments import checked_integer
from tilegrad.errors import TilegradError, require_choice
from tilegrad.files.storage import checked_path, write_atomically


def save_figure(figure: go.Figure, path: str | os.PathLike[str], *, width: int = 1100) -> Path:
    """Write any figure as .png or .svg, offline. This needs the package `kaleido`, and Chrome or Chromium.

    >>> import tilegrad as tg
    >>> tg.save_figure(tg.analyze("mlp", "edge_npu").gantt(), "step.svg").name
    'step.svg'
    """
    if not isinstance(figure, go.Figure | go.FigureWidget):
        raise TilegradError(f"save_figure takes a figure, such as result.gantt(), not a {type(figure).__name__}.")
    width = checked_integer("width", width, least=10)  # Plotly's least
    suffix = checked_path(path).suffix.lower()
    require_choice("The file's ending", suffix, (".png", ".svg"))
    if importlib.util.find_spec("kaleido") is None:
        raise TilegradError("Kaleido, which draws images, is not installed. Install it with: pip install kaleido")
    before, pio.defaults.mathjax = pio.defaults.mathjax, False  # it would be fetched from the network
    try:
        image = pio.to_image(figure, format=suffix[1:], width=width, scale=2 if suffix == ".png" else 1)
    except RuntimeError as error:
        raise TilegradError(f"{path} cannot be drawn: {str(error).strip()}") from error
    finally:
        pio.defaults.mathjax = before
    return write_atomically(path, image)
