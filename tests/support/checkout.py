"""Paths and guards that tests share."""

import html
import os
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def unavailable(reason):
    """Skip for want of something outside the checkout, except in CI, which must have everything."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI may not skip")
    pytest.skip(reason)


def shared(relative):
    """A file or folder of the reference material beside the checkout. Call it inside a test, not at import."""
    if not SHARED.is_dir():
        unavailable("../shared is absent")
    return SHARED / relative


def table_rows(page):
    """The text of the cells of each row of HTML, by that of its first."""
    rows = (re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row) for row in re.findall(r"<tr\b.*?</tr>", page))
    return {html.unescape(first): list(map(html.unescape, rest)) for first, *rest in rows}


def chromium():
    """The browser's path."""
    return shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("chromium is not on PATH")
