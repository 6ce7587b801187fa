"""Finds the file that a name or a path means."""

from __future__ import annotations

import os
import unicodedata
from pathlib import Path

from tilegrad.errors import TilegradError, nearest
from tilegrad.files.names import Spellings

MAX_PATH_CHARACTERS = 4096


def locate(written: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """A path from `folder`, with `~` expanded. It need not exist.

    Windows and macOS ignore letter case, and macOS the two Unicode forms of an accent. A path that was written there
    is found here too, if just one file suits it.

    >>> locate("absent.yaml", Path("chips")).as_posix()
    'chips/absent.yaml'
    """
    text = os.fsdecode(written)
    if "\0" in text or len(text) > MAX_PATH_CHARACTERS:
        raise TilegradError(f"{text[:60]!r} is not a path. Give the path of a file, not its content.")
    path = folder / os.path.expanduser(text)
    if os.path.exists(path):
        return path
    found = Path()
    for part in path.parts:
        found = found / part if os.path.exists(found / part) else found / _entry_like(part, found)
    return found if os.path.exists(found) else path


def locate_reference(written: str, folder: Path) -> Path:
    """A path that stands in a file in `folder`, perhaps with Windows' backslashes."""
    return locate(written.strip().replace("\\", "/"), folder)


def locate_or_bundled(source: str | os.PathLike[str], bundled_folder: Path, kind: str) -> Path:
    """A bundled file by its name, or the user's by its path. `./gpt2` is a path, and `gpt2` the bundled name."""
    bundled = {path.stem: path for path in bundled_folder.glob("*.yaml")}
    if source in bundled:
        return bundled[str(source)]
    written, path = os.fsdecode(source), locate(source)
    if not os.path.exists(written) and (name := Spellings(bundled).meant_by(written)) in bundled:
        return bundled[name]
    if written and (os.path.exists(path) or path.suffix or len(path.parts) > 1):
        return path  # if it is absent, reading it says so
    raise TilegradError(f"'{written[:200]}' is neither a file nor a bundled {kind}. {nearest(written[:200], bundled)}")


def _entry_like(name: str, folder: Path) -> str:
    try:
        entries = os.listdir(folder)
    except (OSError, UnicodeError):
        return name
    wanted = _plain(name)
    alike = [entry for entry in entries if _plain(entry).casefold() == wanted.casefold()]
    closest = [entry for entry in alike if _plain(entry) == wanted] or alike
    return closest[0] if len(closest) == 1 else name


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()
