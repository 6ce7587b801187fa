"""A file upload that checks the size in the browser. Past the server's message limit, a stock one fails silently."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import traitlets

from tilegrad.errors import TilegradError
from tilegrad.files.storage import made_folder, write_atomically
from tilegrad.formatting import format_bytes
from tilegrad.widgets.view import ScriptedWidget

MAX_UPLOAD_BYTES = 9 << 20  # Jupyter's messages stop at 10 MiB
FOLDER = "tilegrad-uploads"  # in the working folder

_SCRIPT = """
export default { render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = Object.assign(document.createElement("button"), {
    textContent: "Upload", title: model.get("label"), className: "jupyter-widgets jupyter-button widget-button",
  });
  button.style.width = "auto";
  button.onclick = () => input.click();
  input.onchange = async () => {
    const file = input.files[0];
    if (!file) return;
    const content = file.size <= model.get("max_bytes") ? [await file.arrayBuffer()] : [];
    model.send({ name: file.name, size: file.size }, undefined, content);
    input.value = "";
  };
  el.append(input, button);
} };
"""


class Upload(ScriptedWidget):
    """`path` is where the last upload is kept, so that code can load it later. `error` says why one was refused."""

    _esm = _SCRIPT
    label = traitlets.Unicode(f"One file of up to {format_bytes(MAX_UPLOAD_BYTES)}, kept in {FOLDER}/").tag(sync=True)
    max_bytes = traitlets.Int(MAX_UPLOAD_BYTES).tag(sync=True)
    path = traitlets.Unicode()
    error = traitlets.Unicode()

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(self._receive)

    def _receive(self, _widget: object, message: Mapping[str, Any], content: Sequence[bytes]) -> None:
        name, self.error = str(message["name"]), ""
        if message["size"] > self.max_bytes:
            self.error = (
                f"{name} is {format_bytes(message['size'])}, and the limit for an upload is "
                f"{format_bytes(self.max_bytes)}. Give its path instead."
            )
            return
        data = b"".join(content)
        try:
            # A folder for each content keeps earlier uploads of the same name, which shown code may name.
            folder = made_folder(Path(FOLDER, hashlib.sha256(data).hexdigest()[:8]).absolute())
            target = write_atomically(folder / (re.sub(r"[^\w. -]|^\.+", "_", name)[-120:] or "upload"), data)
        except TilegradError as error:
            self.error = f"{name} could not be kept: {error} Or give its path instead."
            return
        self.path = ""  # the same file again is a change too
        self.path = str(target)
