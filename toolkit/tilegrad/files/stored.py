"""What the formats that only tilegrad writes have in common: a JSON record that names its format and version."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from tilegrad.errors import TilegradError

StoredWhole: TypeAlias = Annotated[int, Field(ge=0, lt=2**62)]


class DamagedError(TilegradError):
    """A file is not what its format prescribes."""


class Record(BaseModel):
    """A part of a stored record. Nothing is converted, and unknown keys are passed over."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class Header(Record):
    tilegrad_version: str  # the release that wrote it


Model = TypeVar("Model", bound=Header)


@cache
def this_release() -> str:
    return metadata.version("tilegrad")


@dataclass(frozen=True)
class Format:
    """`version` is the one written, and rises only if a reader of the last one would misread the file."""

    name: str
    version: int
    writer: str  # the call that writes it, for messages

    def encoded(self, fields: Mapping[str, Any]) -> bytes:
        header = {"format": self.name, "format_version": self.version, "tilegrad_version": this_release()}
        text = json.dumps({**header, **fields}, ensure_ascii=False, separators=(",", ":"), default=plain_number)
        return text.encode(errors="replace")  # a name taken from a path may not be Unicode

    def decoded(self, content: bytes, model: type[Model], path: os.PathLike[str]) -> Model:
        """The version is checked first, as a newer record may differ in every other way."""
        try:
            record = from_json(content)
        except ValueError as error:
            raise self.damaged(path, f"its JSON cannot be read: {error}") from None
        name, version = map(record.get, ("format", "format_version")) if isinstance(record, dict) else (None, None)
        if name not in (self.name, None):
            raise DamagedError(f"{path} is a {str(name)[:40]!r}, not a {self.name}. Give what {self.writer} wrote.")
        if type(version) is not int or version < 1:
            raise self.damaged(path, "it states no format version")
        if version > self.version:
            raise TilegradError(
                f"{path} is a {self.name} of format version {version}, and tilegrad {this_release()} reads up to "
                f"version {self.version}. Upgrade tilegrad."
            )
        try:
            return model.model_validate(record)
        except ValidationError as error:
            raise self.damaged(path, _worded(error)) from None

    def damaged(self, path: os.PathLike[str], fault: str) -> DamagedError:
        return DamagedError(
            f"{path} is damaged, or is not a {self.name} ({fault}). Copy it again, or write it with {self.writer}."
        )


def first_fault(model: type[Record], fields: object) -> str | None:
    """Why a reader would refuse these fields, if it would."""
    try:
        model.model_validate(fields)
    except ValidationError as error:
        return _worded(error)
    return None


def _worded(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}"


def plain_number(value: object) -> object:
    """The `default` hook that lets `json` write NumPy scalars."""
    if isinstance(value, np.generic):
        return value.item()
    raise TilegradError(f"A {type(value).__name__} cannot be saved. Use numbers and text.")
