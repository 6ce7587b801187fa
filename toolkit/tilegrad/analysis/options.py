"""Checks the arguments of `analyze` that are not a plain choice of words."""

from __future__ import annotations

from numbers import Real

from tilegrad.errors import TilegradError, require_choice
from tilegrad.files.units import MAX_SIZE_BYTES, parse_size
from tilegrad.graph import Graph, Node, Phase


def size_bytes(argument: str, size: float | str) -> int:
    """An argument that is a number of bytes, or text with a unit."""
    if isinstance(size, str):
        try:
            return int(parse_size(size))
        except TilegradError as error:
            raise TilegradError(f"{argument}={size!r}: {error}") from None
    if isinstance(size, bool) or not isinstance(size, Real) or not 1 <= size <= MAX_SIZE_BYTES:
        raise TilegradError(f"{argument}={size!r} is not a size. Give bytes from 1 to 2^62, or text like '2 GiB'.")
    return int(size)


def updates_early(step: Graph, updates: str) -> bool:
    """Whether each weight is to be updated as soon as it can be."""
    require_choice("updates", updates, ("auto", "early", "late"))
    if updates == "early" and (node := _joins_gradients(step)):
        raise TilegradError(
            f"No weight of {step.name} can be updated before the backward pass ends: {node.source} ({node.op_type}) "
            "reads every gradient, and the updates wait for it. Clipping by global norm needs the whole norm, and "
            "loss scaling needs to know that no gradient overflowed. Leave those out, or use updates='auto'."
        )
    return updates != "late"


def _joins_gradients(step: Graph) -> Node | None:
    """The first optimizer node that depends on the gradients of two parameters."""
    owner = {gradient: parameter for parameter, gradient in step.gradients.items()}
    for node in step.nodes:
        if node.phase is Phase.OPTIMIZER and (owners := {owner[name] for name in node.inputs if name in owner}):
            if len(owners) > 1:
                return node
            owner.update(dict.fromkeys(node.outputs, owners.pop()))
    return None
