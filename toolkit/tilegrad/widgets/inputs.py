"""The controls that say what to analyse. Each has a `value` to read, set and observe."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import ipywidgets as widgets
import traitlets

from tilegrad.widgets.upload import Upload
from tilegrad.widgets.view import LABEL_STYLE

_FROM_PATH = "from a path"


class SourcePicker(widgets.VBox):  # type: ignore[misc]
    """A bundled name, a path or an upload.

    >>> SourcePicker("Workload", ["mlp"], "model.onnx", "an .onnx file").path.value
    'model.onnx'
    """

    value = traitlets.Unicode()

    def __init__(self, label: str, bundled: Iterable[str], value: str, hint: str) -> None:
        self._bundled = list(bundled)
        options = [*((name, name) for name in self._bundled), (_FROM_PATH, "")]
        self.choice = widgets.Dropdown(description=label, options=options, value="", style=LABEL_STYLE)
        placeholder = f"or the path of {hint}"
        self.path = widgets.Text(placeholder=placeholder, tooltip=placeholder, continuous_update=False)
        self.path.layout.flex, self.path.layout.min_width = "1 1 0", "0"
        self.upload = Upload()
        super().__init__([self.choice, widgets.HBox([self.path, self.upload])])
        self.upload.observe(self._take, "path")
        self.value = value
        self.choice.observe(self._take, "value")
        self.path.observe(self._take, "value")
        self._show()
        self.observe(self._show, "value")

    def _take(self, change: Mapping[str, Any]) -> None:
        if entered := change["new"].strip():
            self.value = entered

    def _show(self, _change: object = None) -> None:
        is_bundled = self.value in self._bundled
        self.choice.value = self.value if is_bundled else ""
        self.path.value = "" if is_bundled else self.value


class DimensionFields(widgets.VBox):  # type: ignore[misc]
    """A field for each symbolic dimension.

    >>> DimensionFields({"batch": 8}).fields["batch"].value
    8
    """

    value = traitlets.Dict()

    def __init__(self, dims: Mapping[str, int]) -> None:
        super().__init__()
        self.fields: dict[str, widgets.IntText] = {}
        self.observe(self._show, "value")
        self.value = dict(dims)

    def _take(self, change: Mapping[str, Any]) -> None:
        self.value = {**self.value, change["owner"].description: change["new"]}

    def _show(self, _change: object) -> None:
        for name in [name for name in self.fields if name not in self.value]:
            self.fields.pop(name).close()
        for name, size in self.value.items():
            if name not in self.fields:
                field = widgets.IntText(size, description=name, style=LABEL_STYLE)
                field.observe(self._take, "value")
                self.fields[name] = field
            self.fields[name].value = size
        self.children = list(self.fields.values())
