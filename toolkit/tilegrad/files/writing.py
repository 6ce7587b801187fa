"""Writes files so that a failure or an interrupt leaves the old one whole."""

from __future__ import annotations

import io
import os
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from tilegrad.errors import TilegradError


def checked_path(path: object) -> Path:
    """What a user gave as a path, with `~` expanded."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TilegradError(f"A path is text or a pathlib.Path, not a {type(path).__name__}.")
    try:
        is_valid = bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        is_valid = False
    if not is_valid:
        raise TilegradError(f"{text!r} cannot be a path. Give the name of a file or folder.")
    return Path(os.path.expanduser(text))


def made_folder(path: str | os.PathLike[str]) -> Path:
    """A folder to write to, made with its parents if need be."""
    folder = checked_path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TilegradError(f"{folder} cannot be a folder: {error.strerror}. Choose another.") from None
    return folder


def write_atomically(path: str | os.PathLike[str], content: bytes | Callable[[IO[bytes]], object]) -> Path:
    """Replace a file in one move, so that a reader sees the old content or the new and never a part.

    `content` is the bytes, or a function that writes them to an open file. An existing file keeps its permissions.
    """
    asked = checked_path(path)
    try:
        target = Path(os.path.realpath(asked))  # writes through a symbolic link
        old = _status(target)
        if os.fspath(path).endswith(("/", os.sep)) or (old and not stat.S_ISREG(old.st_mode)):
            raise TilegradError(f"Cannot write {asked}: it is a folder or a device. Give the path of a file.")
        if old and not os.access(target, os.W_OK):  # a move would replace it all the same
            raise TilegradError(f"Cannot write {asked}: it is read-only. Change its permissions, or choose another.")
        _replace(target, old, content)
    except OSError as error:
        raise TilegradError(
            f"Cannot write {asked}: {error.strerror}. Choose a folder that exists, has room and may be written to."
        ) from error
    return asked


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _replace(target: Path, old: os.stat_result | None, content: bytes | Callable[[IO[bytes]], object]) -> None:
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if old:  # before the content, which may be private
                _copy_access(old, draft)
            if callable(content):
                content(file)
            else:
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _copy_access(old: os.stat_result, draft: Path) -> None:
    """Only root may give a file away, and some file systems have neither owners nor modes."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(draft, owner, group)
    with suppress(OSError):
        draft.chmod(stat.S_IMODE(old.st_mode))


class _Representer(SafeRepresenter):
    def represent_str(self, data: Any) -> Any:
        """Readers disagree on which text may go unquoted in a list, so all but plain words is quoted."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isidentifier() else '"')


_Representer.add_representer(str, _Representer.represent_str)


def write_yaml(data: Any, path: str | os.PathLike[str]) -> Path:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, None, 4096
    yaml.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(data, text)
    return write_atomically(path, text.getvalue().encode())
