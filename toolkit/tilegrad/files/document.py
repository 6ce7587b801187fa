"""Plain data that remembers its file and its lines, so that an error can name them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from tilegrad.errors import TilegradError
from tilegrad.files.names import fold

Where: TypeAlias = tuple[str | int, ...]  # keys and list positions, from the top of a file


@dataclass(frozen=True)
class Document:
    """Data, and where it came from. `Document(data, "the recipe")` wraps a dict that came from no file."""

    data: Any
    name: str
    path: Path | None = None
    lines: Mapping[Where, int] = field(default_factory=dict)  # by folded keys
    prefix: Where = ()  # the place of `data` in the file
    lenders: frozenset[str] = frozenset()  # folded top-level keys with an anchor that is used under another key

    @property
    def folder(self) -> Path:
        """Where the paths in it start from."""
        return self.path.parent if self.path else Path()

    def get(self, key: str) -> Any:
        """A top-level value, whatever the case of its key; None if absent."""
        return next((value for written, value in self.data.items() if fold(written) == key), None)

    def part(self, data: Any, *where: str | int) -> Document:
        """A nested value as a document of its own, whose errors still point into this file."""
        return replace(self, data=data, prefix=self.prefix + where)

    def error(self, where: Where, message: str) -> TilegradError:
        """An error that names the file, the line and the field."""
        where = self.prefix + where
        folded = tuple(fold(step) for step in where)
        known = (folded[:length] for length in range(len(folded), 0, -1) if folded[:length] in self.lines)
        line = self.lines.get(next(known, ()))
        place = self.name if line is None else f"{self.name}, line {line}"
        dotted = ".".join(str(step)[:60] for step in where)
        return TilegradError(f"{place}: {dotted}: {message}" if dotted else f"{place}: {message}")

    @contextmanager
    def blaming(self, *where: str | int) -> Iterator[None]:
        """Put the file, the line and this field before the message of an error."""
        try:
            yield
        except TilegradError as error:
            raise self.error(where, str(error)) from None
