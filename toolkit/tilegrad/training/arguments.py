"""Checks of the arguments that the transformations share."""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tilegrad.errors import TilegradError, listing, nearest
from tilegrad.graph import Graph, Phase

Patterns: TypeAlias = str | Iterable[str] | None
_LARGEST_NUMBER = float(np.finfo(np.float32).max)
_LARGEST_INTEGER = int(np.iinfo(np.int64).max)


def refuse(argument: str, value: object, remedy: str) -> NoReturn:
    """The value is cut short, because it may be a whole model."""
    raise TilegradError(f"{argument}={reprlib.repr(value)} is not allowed. {remedy}.")


def checked_number(argument: str, value: object, *, positive: bool = False, below: float = math.inf) -> float:
    """A finite number that is at least 0, as a plain float."""
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= number < below or (positive and not number):
        limits = ("above 0" if positive else "of at least 0") + (f" and below {below:g}" if below < math.inf else "")
        refuse(argument, value, f"Give a finite number {limits}")
    if int(number) > _LARGEST_NUMBER:
        refuse(argument, value, f"Give at most {_LARGEST_NUMBER:.2g}, which is what float32 holds")
    return float(number)


def checked_integer(argument: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or (least is not None and int(value) < least):
        refuse(argument, value, "Give a whole number" + ("" if least is None else f" of at least {least}"))
    if abs(int(value)) > _LARGEST_INTEGER:
        refuse(argument, value, "Give a whole number that fits in 64 bits")
    return int(value)


def checked_flag(argument: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        refuse(argument, value, "Give True or False")
    return bool(value)


def checked_names(argument: str, names: object, kinds: str = "a name") -> tuple[str, ...]:
    """One string, or any number of them."""
    listed = names.tolist() if isinstance(names, np.ndarray) else names
    items = tuple(listed) if isinstance(listed, Iterable) and not isinstance(listed, str | bytes) else (listed,)
    if not all(isinstance(item, str) for item in items):
        refuse(argument, names, f"Give {kinds} or a list of them")
    return tuple(map(str, items))


def checked_patterns(argument: str, patterns: Patterns) -> tuple[str, ...] | None:
    return None if patterns is None else checked_names(argument, patterns, "a name, a glob pattern")


def matches(argument: str, pattern: str, *choices: Mapping[str, Sequence[str]], kind: str) -> list[str]:
    """What a pattern stands for. Each of `choices` maps names to their meanings, and the first with a match decides.

    An exact name comes first, because names such as `blocks[0].weight` hold glob characters.
    """
    for names in choices:
        if pattern in names:
            return list(names[pattern])
    for cased in (str, str.casefold):  # letter case counts only if some name has it
        for names in choices:
            if found := [each for name in names if fnmatchcase(cased(name), cased(pattern)) for each in names[name]]:
                return found
    valid = {name for names in choices for name in names}
    raise TilegradError(f"{argument}: '{pattern}' matches no {kind}. {nearest(pattern, valid)}")


def require_graph(function: str, graph: object) -> None:
    if not isinstance(graph, Graph):
        remedy = "Pass what load_workload returns"
        if isinstance(graph, str | os.PathLike):
            remedy = f"Pass load_workload({os.fspath(graph)!r})"
        elif isinstance(getattr(graph, "step", None), Graph):
            remedy = "Pass its `step`"
        raise TilegradError(f"{function} takes a graph, not a {type(graph).__name__}. {remedy}.")
    if graph.static_inputs:
        raise TilegradError(
            f"The shapes in {graph.name} depend on the values of {listing(graph.static_inputs)}, so {function} cannot "
            "work on it. Export the model with those as constants."
        )


def is_step(graph: Graph) -> bool:
    return bool(graph.gradients) or any(node.phase is not Phase.FORWARD for node in graph.nodes)


def require_forward(function: str, graph: Graph) -> None:
    require_graph(function, graph)
    if is_step(graph):
        way_back = "its `model`" if graph.model else "the forward export"
        raise TilegradError(
            f"{graph.name} already is a training step, but {function} takes a forward model. Pass {way_back}."
        )
    if graph.precision != "fp32":
        raise TilegradError(
            f"{graph.name} is already in {graph.precision}. Call {function} first, and with_precision on its result."
        )
