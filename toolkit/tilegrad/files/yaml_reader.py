"""YAML or JSON text as a `Document`. Nothing in a file is ever evaluated."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import (
    AliasEvent,
    CollectionEndEvent,
    DocumentStartEvent,
    MappingStartEvent,
    ScalarEvent,
    SequenceStartEvent,
)

from tilegrad.errors import TilegradError
from tilegrad.files.document import Document, Where
from tilegrad.files.names import fold
from tilegrad.files.paths import locate
from tilegrad.files.quantities import NUMBER, ambiguous_comma
from tilegrad.files.text import read_text

MAX_NESTING = 32
MAX_VALUES = 1_000_000  # with every alias expanded
MAX_ALIASED_VALUES = 200_000  # those that aliases stand for

_CHARACTERS_PER_VALUE = 256  # a long text counts as several values, since an alias repeats all of it
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,39}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,32}")
_JSON_TEXT_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|(?<![^\s,])//.*')
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS_FOR_REALS = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}
_STANDARD_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "map", "seq")}
# What the C parser says of valid YAML 1.2: a colon in a word inside brackets, and JSON's surrogate pairs.
_BEYOND_THE_C_PARSER = ("found unexpected ':'", "found invalid Unicode character escape code")
_QUOTE_THE_STAR = "a value that starts with * is read as an alias. Put a pattern in quotes, as in '*.bias'."


def read_yaml(path: str | os.PathLike[str]) -> Document:
    """A YAML or JSON file whose top level is a mapping or a list."""
    return replace(parse_yaml(read_text(path), os.fsdecode(path)), path=locate(path))


def parse_yaml(text: str, name: str = "the text") -> Document:
    """YAML 1.2, with merge keys and with underscores in numbers.

    >>> parse_yaml("steps: 1_000\\nrate: 1e-3").data
    {'steps': 1000, 'rate': 0.001}
    """
    text = _tidied(text)
    try:
        document = _parse(text, name)
    except YAMLError as error:
        raise _syntax_error(error, text, name) from None
    if not isinstance(document.data, dict | list):
        found = "is empty" if document.data is None else "holds a single value"
        raise TilegradError(f"{name} {found}. It should have lines of the form `key: value`.")
    return document


def _tidied(text: str) -> str:
    """The same lines, without what is plain to a reader and an error to a parser."""
    if re.match(r"\s*(?:[{\[]|//)", text):
        text = _JSON_TEXT_OR_COMMENT.sub(lambda found: found[1] or "", text)
    return "\n".join(map(_without_inner_tabs, text.split("\n"))) if "\t" in text else text


def _without_inner_tabs(line: str) -> str:
    """A tab is ambiguous only in the indentation of a key or a value."""
    content = line.lstrip(" \t")
    indentation = line.removesuffix(content) if content[:1] not in ("", "#") else ""
    return indentation + line.removeprefix(indentation).replace("\t", " ")


def _parse(text: str, name: str) -> Document:
    try:
        return _Composer(name, _events(text, name, pure=False)).document()
    except MarkedYAMLError as error:
        if error.problem not in _BEYOND_THE_C_PARSER:
            raise
    return _Composer(name, _events(text, name, pure=True)).document()


def _events(text: str, name: str, pure: bool) -> Iterator[Any]:
    try:
        yield from YAML(typ="safe", pure=pure).parse(text)
    except (ValueError, OverflowError, AssertionError) as error:  # how the parsers meet some escapes and directives
        raise TilegradError(f"{name} is not valid YAML: {error}. Check its backslashes and % lines.") from None


def _syntax_error(error: YAMLError, text: str, name: str) -> TilegradError:
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        control = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        place = f"{name}, line {text.count(chr(10), 0, control.start()) + 1}" if control else name
        return TilegradError(f"{place}: there is a character that YAML does not allow. Remove it.")
    line = error.problem_mark.line + 1
    if any(re.match(r" *\t", written) for written in text.split("\n")[line - 1 : line]):
        return TilegradError(f"{name}, line {line}: a tab is used for indentation. Indent with spaces.")
    if error.context == "while scanning an alias":
        return TilegradError(f"{name}, line {line}: {_QUOTE_THE_STAR}")
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return TilegradError(
        f"{name}, line {line}: this is not valid YAML: {error.problem}{context}. "
        "Check the indentation, brackets and quotes, and that the file is complete."
    )


def _text(event: Any) -> str:
    text: str = event.value.strip()
    # JSON writes a character beyond 16 bits as two halves.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _scalar(event: Any) -> Any:
    text = _text(event)
    if event.style or str(event.tag).endswith(":str"):
        return text
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if NUMBER.fullmatch(text) or text.lower() in _WORDS_FOR_REALS:
        return float(_WORDS_FOR_REALS.get(text.lower(), text.replace("_", "")))
    return _WORDS.get(text.lower(), text)


def _joined_by_comma(left: Any, right: Any) -> str | None:
    """The text of two values in brackets that only a comma between two digits parts, such as `0,5 pJ`."""
    if not all(isinstance(event, ScalarEvent) and not event.style for event in (left, right)):
        return None
    touch = right.start_mark.index == left.end_mark.index + 1
    return f"{left.value},{right.value}" if touch and left.value[-1:].isdigit() and right.value[:1].isdigit() else None


def _merged(bases: list[dict[Any, Any]], own: dict[Any, Any]) -> dict[Any, Any]:
    """A mapping's own keys win, and then those of the first base, however each is spelled."""
    spellings = {fold(key): key for key in own}
    entries: dict[Any, Any] = {}
    for base in bases:
        for key, value in base.items():
            entries.setdefault(spellings.get(fold(key), key), value)
        for key in base:
            spellings.setdefault(fold(key), key)
    return entries | own


class _Composer:
    """Builds data from the parser's events, so that a limit stops the work before the memory is spent."""

    def __init__(self, name: str, events: Iterator[Any]) -> None:
        self.name, self.events = name, events
        self.lines: dict[Where, int] = {}
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # the value, how many values it holds, how deep it is
        self.anchor_places: dict[str, Where] = {}
        self.lenders: set[str] = set()
        self.values = self.aliased_values = self.deepest = 0

    def document(self) -> Document:
        data = None
        for event in self.events:
            if isinstance(event, DocumentStartEvent):
                found = self._value(next(self.events), ())
                if data is not None and found is not None:
                    raise self._error(event, "a second document starts here. Keep one document in a file.")
                data = data if found is None else found
        return Document(data, self.name, None, self.lines, lenders=frozenset(self.lenders))

    def _error(self, event: Any, message: str) -> TilegradError:
        return TilegradError(f"{self.name}, line {event.start_mark.line + 1}: {message}")

    def _count(self, event: Any, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_NESTING:
            raise self._error(event, f"nesting is over the limit of {MAX_NESTING} levels. Flatten the file.")
        if self.values > MAX_VALUES:
            raise self._error(event, f"the file is over the limit of {MAX_VALUES:,} values. Check the path.")

    def _value(self, event: Any, where: Where) -> Any:
        if isinstance(event, AliasEvent):
            return self._alias(event, where)
        if event.tag is not None and str(event.tag) not in _STANDARD_TAGS:
            raise self._error(event, f"the tag {event.tag} is not supported. Write a plain value.")
        values_before, deepest_before, self.deepest = self.values, self.deepest, 0
        characters = len(event.value) if isinstance(event, ScalarEvent) else 0
        self._count(event, 1 + characters // _CHARACTERS_PER_VALUE, len(where))
        if isinstance(event, MappingStartEvent):
            value: Any = self._mapping(where, in_brackets=bool(event.flow_style))
        elif isinstance(event, SequenceStartEvent):
            value = self._sequence(where)
        else:
            value = _scalar(event)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.values - values_before, self.deepest - len(where))
            self.anchor_places[event.anchor] = where
        self.deepest = max(self.deepest, deepest_before)
        return value

    def _alias(self, event: Any, where: Where) -> Any:
        if event.anchor not in self.anchors:
            raise self._error(event, f"*{event.anchor} has no complete anchor above it: {_QUOTE_THE_STAR}")
        value, values, height = self.anchors[event.anchor]
        if (top := self.anchor_places[event.anchor][:1]) != where[:1]:
            self.lenders.update(map(str, top))
        self.aliased_values += values
        if self.aliased_values > MAX_ALIASED_VALUES:
            message = f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values. Repeat less."
            raise self._error(event, message)
        self._count(event, values, len(where) + height)
        return value

    def _sequence(self, where: Where) -> list[Any]:
        items: list[Any] = []
        previous = None
        while not isinstance(event := next(self.events), CollectionEndEvent):
            # [256,128] is two numbers, but nobody means 1 and 24 by [1,024].
            padded = isinstance(event, ScalarEvent) and re.match(r"0\d\d", event.value)
            if padded and (number := _joined_by_comma(previous, event)):
                raise self._error(event, ambiguous_comma(number))
            inner = (*where, str(len(items)))
            self.lines[inner] = event.start_mark.line + 1
            items.append(self._value(event, inner))
            previous = event
        return items

    def _mapping(self, where: Where, in_brackets: bool) -> dict[Any, Any]:
        entries: dict[Any, Any] = {}
        first_lines: dict[str, int] = {}
        bases: list[Any] = []
        value_event = None
        while not isinstance(event := next(self.events), CollectionEndEvent):
            if not isinstance(event, ScalarEvent):
                raise self._error(event, "a key must be a word or a number.")
            key = _scalar(event) if _INTEGER.fullmatch(event.value.strip()) else _text(event)
            previous, value_event = value_event, next(self.events)
            if in_brackets and isinstance(value_event, ScalarEvent) and not value_event.value:
                self._check_lone_key(previous, event)
            if str(key) in first_lines:
                message = f"duplicate key '{key}', first given on line {first_lines[str(key)]}. Keep one."
                raise self._error(event, message)
            inner = (*where, fold(key))
            self.lines[inner] = first_lines[str(key)] = event.start_mark.line + 1
            value = self._value(value_event, inner)
            if key != "<<":
                entries[key] = value
                continue
            bases = value if isinstance(value, list) else [value]
            if not all(isinstance(base, dict) for base in bases):
                raise self._error(event, "`<<` merges mappings only. Give it the alias of a mapping.")
        return _merged(bases, entries) if bases else entries

    def _check_lone_key(self, previous: Any, event: Any) -> None:
        """In braces, a key with no value is most often the rest of the entry before it, or a whole entry."""
        if number := _joined_by_comma(previous, event):
            raise self._error(event, ambiguous_comma(number))
        if not event.style and ":" in event.value:
            raise self._error(event, f"'{event.value[:60]}' is read as one word. Put a space after the colon.")
