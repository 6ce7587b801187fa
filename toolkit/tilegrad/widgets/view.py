"""What the views share."""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets

LABEL_STYLE = {"description_width": "90px"}


class View(widgets.VBox):  # type: ignore[misc]
    """A column of widgets that owns them."""

    def close(self) -> None:
        """Close all that is inside too. The kernel and the browser would otherwise keep the figures."""
        pending = list(self.children)
        while pending:
            widget = pending.pop()
            pending += getattr(widget, "children", ())
            widget.close()
        super().close()


def wrapping_row(*children: Any) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap"})
