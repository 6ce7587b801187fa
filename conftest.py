"""Sets the stage for the examples in docstrings."""

import pytest

from checkout import chromium


@pytest.fixture(autouse=True)
def _stage_for_examples(request):
    """Each example runs in an empty folder."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        if request.node.name.endswith(".save_figure"):
            chromium()
