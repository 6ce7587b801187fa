"""Text files, in the encodings and with the line ends that editors and spreadsheets write."""

from __future__ import annotations

import codecs
import os
import re
import stat
import unicodedata

from tilegrad.errors import TilegradError
from tilegrad.files.paths import locate

MAX_TEXT_BYTES = 32 * 2**20
LFS_POINTER_START = b"version https://git-lfs"

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    """A file in UTF-8, UTF-16, UTF-32 or Windows-1252, with its line ends as `\\n`."""
    raw = _read_bytes(path)
    if raw.startswith(LFS_POINTER_START):
        raise TilegradError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if raw.startswith(b"PK\x03\x04"):
        raise TilegradError(f"{path} is an archive or a workbook, not text. Unpack it, or save the sheet as CSV.")
    for encoding in _likely_encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return _tidied(text)
    raise TilegradError(f"{path} is not text, or is cut short. Save it as UTF-8.")


def _tidied(text: str) -> str:
    # A mark stands in the middle where files were joined, and old tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    # Text pasted from a page has no-break spaces, and may still have its code fence.
    return unicodedata.normalize("NFC", re.sub(r"(?m)^```\w* *$", "", text.replace("\xa0", " ")))


def _read_bytes(path: str | os.PathLike[str]) -> bytes:
    found = locate(path)
    try:
        status = found.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait, and a device may never end
            raise TilegradError(f"{path} is a folder, a pipe or a device. Give the path of a file.")
        with found.open("rb") as stream:
            raw = stream.read(min(status.st_size, MAX_TEXT_BYTES) + 1)  # `read` allocates all that it is asked for
    except (OSError, UnicodeError) as error:
        raise TilegradError(f"{path} cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(raw) > MAX_TEXT_BYTES:
        raise TilegradError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file. Check the path.")
    return raw


def _likely_encodings(raw: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return (encoding,)
    # In UTF-16, one byte of each Latin letter, digit and line end is zero.
    start = raw[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if 8 * max(even, odd) > len(start):
        return ("utf-16-be" if even > odd else "utf-16-le",)
    return ("utf-8", "cp1252")
