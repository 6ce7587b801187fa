"""The tree stays easy to find one's way in."""

import ast
from collections import Counter

from checkout import ROOT

SOURCES = sorted((ROOT / "toolkit").rglob("*.py"))


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in (*SOURCES, *(ROOT / "tests").rglob("*.py")))
    assert [folder for folder, count in counts.items() if count > 30] == []


def test_no_two_shared_classes_have_one_name():
    classes = (node for path in SOURCES for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef))
    counts = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []
