"""Starts JupyterLab and Voila on the bundled notebooks. They run in this process, so that Ctrl-C reaches them."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilegrad.bundled import bundled_folder
from tilegrad.errors import TilegradError

# Voila's own page, less its links to an icon font on another host.
_TEMPLATE = """{%- extends "voila/templates/lab/index.html.j2" -%}
{%- block notebook_css -%}{{ super() | replace("https://", "data:text/css,") }}{%- endblock notebook_css -%}
"""
# A busy page can miss pings for minutes. The server would then hang up, and lose what the user has just clicked.
_PATIENT = {"websocket_ping_timeout": 0}


def open_lab(folder: Path, options: Sequence[str]) -> None:
    """Serve the notebooks from `folder` until stopped, with the quick start open."""
    quick_start = copy_notebooks(folder.expanduser())[0]
    from jupyterlab.labapp import LabApp

    LabApp.serverapp_config.update(_PATIENT)
    LabApp.launch_instance([str(quick_start.absolute()), *options])  # type: ignore[no-untyped-call]


def serve_explorer(options: Sequence[str]) -> None:
    """Serve the explorer as a page until stopped."""
    from voila.app import Voila

    notebook = json.loads((bundled_folder("notebooks") / "explorer.ipynb").read_bytes())
    # A kernel starts beside its notebook, but a path typed into the page should mean what it means in this shell.
    notebook["cells"][0]["source"].insert(0, f"import os; os.chdir({os.getcwd()!r})\n")
    with tempfile.TemporaryDirectory(prefix="tilegrad-") as folder:
        page = Path(folder, "explorer.ipynb")
        page.write_text(json.dumps(notebook), encoding="utf-8")
        _install_template(Path(folder))
        Voila.launch_instance([str(page), "--template=tilegrad", *options], tornado_settings=_PATIENT)


def _install_template(folder: Path) -> None:
    template = folder / "voila/templates/tilegrad"
    template.mkdir(parents=True)
    (template / "conf.json").write_text('{"base_template": "lab"}', encoding="utf-8")
    (template / "index.html.j2").write_text(_TEMPLATE, encoding="utf-8")
    os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, (str(folder), os.environ.get("JUPYTER_PATH"))))


def copy_notebooks(folder: Path) -> list[Path]:
    """Put the bundled notebooks in a folder, never over a file that is there, and give their paths."""
    from tilegrad.files.storage import write_atomically

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TilegradError(f"Cannot make the folder {folder}: {error.strerror}. Try another --folder.") from error
    copies = {folder / notebook.name: notebook for notebook in sorted(bundled_folder("notebooks").glob("*.ipynb"))}
    for copy, notebook in copies.items():
        if not os.path.lexists(copy):
            write_atomically(copy, notebook.read_bytes())
    return list(copies)
