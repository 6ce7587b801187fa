"""Pydantic schemas for hand-written files, and their errors as one `TilegradError`."""

from __future__ import annotations

import difflib
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tilegrad.errors import TilegradError, nearest
from tilegrad.files.document import Document
from tilegrad.files.names import Spellings, fold, squeeze
from tilegrad.files.quantities import MAX_COUNT, MAX_QUANTITY, MIN_QUANTITY, parse_number

Item = TypeVar("Item")
Key = TypeVar("Key")
Model = TypeVar("Model", bound=BaseModel)


class KeyProblem(ValueError):
    """For a validator of a mapping or a list to raise, so that the error has the line of one entry."""

    def __init__(self, key: object, message: str) -> None:
        super().__init__(message)
        self.key = str(key)


def checked(parse: Callable[[Any], Any]) -> BeforeValidator:
    """A parser that raises `TilegradError`, as a field's validator: `Annotated[int, checked(parse_size)]`."""

    def run(value: Any) -> Any:
        try:
            return parse(value)
        except TilegradError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(run)


def choice(words: Iterable[str]) -> BeforeValidator:
    """One of a few words, in any letter case: `Annotated[str, choice(["link", "bus"])]`."""
    known = list(words)
    spellings = Spellings(known)

    def pick(value: Any) -> str:
        if (word := spellings.meant_by(value)) not in known:
            raise ValueError(f"'{word[:60]}' is not known. {nearest(word[:60], known)}")
        return word

    return BeforeValidator(pick)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise TilegradError(f"should be a number, not {str(value).lower()}.")
    if isinstance(value, Integral):
        return int(value)
    return parse_number(value) if isinstance(value, str) else value


def _distinct_keys(data: Any) -> Any:
    seen: dict[str, Any] = {}
    for key in data if isinstance(data, Mapping) else ():
        if (first := seen.setdefault(squeeze(key), key)) != key:
            raise KeyProblem(key, f"duplicate key, first given as '{first}'. Keep one.")
    return data


def _text(value: Any) -> Any:
    return str(value).strip() if isinstance(value, str | int | float) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Integer: TypeAlias = Annotated[int, Field(ge=-MAX_COUNT, le=MAX_COUNT), checked(_number)]
Whole: TypeAlias = Annotated[int, Field(ge=0, le=MAX_COUNT), checked(_number)]
Count: TypeAlias = Annotated[int, Field(gt=0, le=MAX_COUNT), checked(_number)]
Positive: TypeAlias = Annotated[float, Field(ge=MIN_QUANTITY, le=MAX_QUANTITY, allow_inf_nan=False), checked(_number)]
NonNegative: TypeAlias = Annotated[float, Field(ge=0, le=MAX_QUANTITY, allow_inf_nan=False), checked(_number)]
Keyed: TypeAlias = Annotated[dict[Key, Item], BeforeValidator(_distinct_keys)]  # two spellings are one key
Text: TypeAlias = Annotated[str, BeforeValidator(_text)]
Listed: TypeAlias = Annotated[list[Item], BeforeValidator(_listed)]  # a lone item stands for a list of one


class Schema(BaseModel):
    """A mapping whose keys may be in any case. An unknown key is refused; a key with no value counts as absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        tidy: dict[str, Any] = {}
        for written, value in data.items():
            key = fold(written)
            if key not in cls.model_fields:
                raise KeyProblem(written, f"unknown key. {nearest(key[:60], cls.model_fields)}")
            if key in tidy:
                raise KeyProblem(written, "duplicate key, in another spelling. Keep one.")
            tidy[key] = value
        return {key: value for key, value in tidy.items() if value is not None}


class Versioned(Schema):
    """The top level of one of our formats."""

    NEWEST: ClassVar[int] = 1

    format_version: Count = 1


def without_templates(document: Document, schema: type[BaseModel]) -> Document:
    """Drop the top-level keys, such as `defaults`, that are there only to hold anchors.

    A key that looks like a missing one of the schema's stays, to be refused: it may be that key misspelled.
    """
    if document.prefix or not document.lenders or not isinstance(document.data, Mapping):
        return document
    missing = schema.model_fields.keys() - map(fold, document.data)
    unknown = document.lenders.difference(schema.model_fields)
    templates = {key for key in unknown if not difflib.get_close_matches(key[:60], missing, cutoff=0.75)}
    return document.part({key: value for key, value in document.data.items() if fold(key) not in templates})


def validate(document: Document, schema: type[Model]) -> Model:
    """Check a document against a schema.

    >>> class Run(Schema):
    ...     steps: Count
    >>> validate(Document({"Steps": 1e3}, "the run"), Run)
    Run(steps=1000)
    """
    # A newer file has keys that we do not know, and its version is the better thing to report.
    if issubclass(schema, Versioned) and isinstance(document.data, Mapping):
        version = re.match(r"[vV]?([0-9]{1,20})", str(document.get("format_version")))
        if version and int(version[1]) > schema.NEWEST:
            message = f"version {version[1]} is newer than this release reads ({schema.NEWEST}). Upgrade tilegrad."
            raise document.error(("format_version",), message)
    try:
        return schema.model_validate(without_templates(document, schema).data)
    except ValidationError as failure:
        problem = failure.errors(include_url=False)[0]
    where = tuple(step for step in problem["loc"] if step != "[key]")
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        raise document.error((*where, cause.key), str(cause))
    raise document.error(where, str(cause) if isinstance(cause, Exception) else _worded(problem))


def _worded(problem: Mapping[str, Any]) -> str:
    kind, context, value = problem["type"], problem.get("ctx", {}), problem["input"]
    if kind == "missing":
        return "this key is required. Add it, with a value."
    if kind == "too_long":
        return f"{len(value):,} entries are over the limit of {context['max_length']:,}. Give fewer."
    if kind == "too_short" and not value:
        return "is empty. Give at least one entry."
    found = "nothing" if value is None else reprlib.repr(value)
    if kind == "less_than_equal":
        limit = context["le"]
        return f"{found} is over the limit of {limit:{',' if isinstance(limit, int) else 'g'}}. Give a smaller number."
    if kind in ("model_type", "dict_type"):
        wanted = "should be a mapping of `key: value` entries"
    elif kind == "greater_than_equal" and context["ge"] == MIN_QUANTITY:
        wanted = "should be greater than 0"
    else:
        wanted = problem["msg"].removeprefix("Input ").replace(" after validation", "")
    return f"{wanted}; found {found}."
