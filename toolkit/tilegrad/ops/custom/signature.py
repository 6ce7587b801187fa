"""From a user's index signature or shape rule to loops, and the loop that each axis of each operand follows."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilegrad.errors import TilegradError
from tilegrad.graph import Shape
from tilegrad.ops.core.map_reduce import broadcast_shape

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# For each axis of an operand, its loop. None stands for an axis that every tile sees whole.
Axes: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Indexing:
    sizes: Shape  # of the loops
    unsplittable: frozenset[int]
    inputs: tuple[Axes, ...]
    outputs: tuple[Axes, ...]
    output_shapes: tuple[Shape, ...]


def signature_terms(signature: str) -> tuple[list[str], list[str]]:
    """The terms of the inputs and of the outputs."""
    left, arrow, right = str(signature).replace(" ", "").partition("->")
    inputs, outputs = left.split(","), right.split(",")
    for term in (*inputs, *outputs):
        letters = term.replace(".", "")
        if not arrow or not _TERM.fullmatch(term) or len(set(letters)) < len(letters):
            raise TilegradError(
                f"signature={signature!r} is malformed. Write it as '...ij,j->...i', with no letter twice in a term."
            )
    return inputs, outputs


def opaque_indexing(inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Indexing:
    """One tile, whose work is in proportion to the largest operand."""
    shapes = [*inputs, *outputs]
    largest = max(range(len(shapes)), key=lambda position: math.prod(shapes[position]))
    loops = range(len(shapes[largest]))
    axes: list[Axes] = [(None,) * len(shape) for shape in shapes]
    axes[largest] = tuple(loops)
    count = len(inputs)
    return Indexing(shapes[largest], frozenset(loops), tuple(axes[:count]), tuple(axes[count:]), tuple(outputs))


def signature_indexing(
    signature: str, shapes: Sequence[Shape], ruled: Sequence[Shape] | None, whole: str, reduced: str
) -> Indexing:
    """`ruled` holds the outputs' shapes by the shape rule, which sizes the letters that no input has."""
    input_terms, output_terms = signature_terms(signature)
    misfit = TilegradError(
        f"the signature '{signature}' does not suit inputs of {[list(shape) for shape in shapes]}"
        + (f" and outputs of {[list(shape) for shape in ruled]}" if ruled else "")
        + ". Correct the model or register the operator again."
    )
    if len(input_terms) != len(shapes):
        raise misfit
    hidden = [len(shape) - len(term.replace(".", "")) for term, shape in zip(input_terms, shapes, strict=True)]
    if any(count < 0 or (count and "." not in term) for count, term in zip(hidden, input_terms, strict=True)):
        raise misfit
    inputs = [_keys(term, count) for term, count in zip(input_terms, hidden, strict=True)]
    outputs = [_keys(term, max(hidden)) for term in output_terms]

    sizes: dict[str, int] = {}
    for keys, shape in zip(inputs, shapes, strict=True):
        for key, size in zip(keys, shape, strict=True):
            if key.isalpha() and sizes.get(key, size) != size:  # only the axes of an ellipsis broadcast
                raise misfit
            (sizes[key],) = broadcast_shape((sizes.get(key, 1),), (size,))
    if ruled is None:
        ruled = [tuple(sizes[key] for key in keys) for keys in outputs]
    if list(map(len, ruled)) != list(map(len, outputs)) or any(
        sizes.get(key, size) != size
        for keys, shape in zip(outputs, ruled, strict=True)
        for key, size in zip(keys, shape, strict=True)
    ):
        raise misfit

    loops = [key for key in dict.fromkeys([*outputs[0], *sizes]) if key in sizes]
    splittable = {key for key in loops if key in reduced or all(key in keys for keys in outputs)} - set(whole)

    def axes(keys: list[str], shape: Shape) -> Axes:
        return tuple(
            loops.index(key) if sizes.get(key) == size else None for key, size in zip(keys, shape, strict=True)
        )

    return Indexing(
        tuple(sizes[key] for key in loops),
        frozenset(position for position, key in enumerate(loops) if key not in splittable),
        tuple(map(axes, inputs, shapes)),
        tuple(map(axes, outputs, ruled)),
        tuple(ruled),
    )


def _keys(term: str, hidden: int) -> list[str]:
    """A key for each axis. Those of an ellipsis are numbered from the right, as broadcasting aligns them."""
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, range(-hidden if ellipsis else 0, 0)), *after]
