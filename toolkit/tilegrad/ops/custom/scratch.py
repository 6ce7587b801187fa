"""The layer-scope tensors of a user's operator. Each is given by its axes, in the letters of the signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilegrad.errors import TilegradError, listing
from tilegrad.graph import DType, Phase, Shape, Tensor
from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.map_reduce import Elementwise
from tilegrad.ops.core.operator import define
from tilegrad.ops.core.scratch import Lifetime, declare_scratch
from tilegrad.ops.custom.signature import signature_indexing, signature_terms
from tilegrad.ops.elementwise.arithmetic import no_gradient

define(Elementwise("workspace", np.zeros_like, no_gradient))
define(Elementwise("gradient_workspace", np.zeros_like, no_gradient))
declare_scratch("workspace", "declared workspace", Lifetime.FORWARD)
declare_scratch("gradient_workspace", "declared workspace", Lifetime.BACKWARD)


class UserScratch(NamedTuple):
    saved: Sequence[str]
    workspace: Sequence[str]
    gradient_workspace: Sequence[str]


def checked_scratch(given: UserScratch, signature: str | None, has_shape_rule: bool, reduced: str) -> UserScratch:
    letters = set("".join(signature_terms(signature or "->")[0])) - {"."}
    for argument, terms in given._asdict().items():
        if not isinstance(terms, tuple | list) or not all(isinstance(term, str) for term in terms):
            raise TilegradError(f"{argument}={terms!r} must list the axes of each tensor, as in ['...'] or ['ij'].")
        if terms and has_shape_rule and not signature:
            raise TilegradError(f"{argument} is given in the letters of a signature. Add a signature=.")
        for term in terms:
            if not _is_term(term) or not letters.issuperset(term.replace(".", "")):
                raise TilegradError(
                    f"{argument} has {term!r}. Write '...' or letters of the inputs, [{listing(sorted(letters))}], "
                    "with no letter twice."
                )
    if given.saved and reduced:
        raise TilegradError("Saved values cannot be added up from partial results. Leave out reduced= or saved=.")
    return UserScratch(*map(tuple, given))


def _is_term(term: str) -> bool:
    try:
        return signature_terms(f"->{term}")[1] == [term]
    except TilegradError:
        return False


def term_shapes(input_terms: Sequence[str], shapes: Sequence[Shape], terms: Sequence[str]) -> list[Shape]:
    left = ",".join(input_terms)
    return [signature_indexing(f"{left}->{term}", shapes, None, "", "").output_shapes[0] for term in terms]


def reserve(builder: Builder, shape: Shape, dtype: DType) -> Tensor:
    """A cleared tensor for one node to read, so that it is placed and freed like any other operand."""
    zero = builder.constant(0, dtype)
    builder.foldable.discard(zero.name)  # a folded constant would take its room for the whole step
    op = "gradient_workspace" if builder.phase is Phase.BACKWARD else "workspace"
    return builder.add(op, builder.expand(zero, shape))
