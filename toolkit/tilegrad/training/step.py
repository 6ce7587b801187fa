"""`make_training`: loss, backward pass and optimizer, in that order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilegrad.errors import TilegradError, listing
from tilegrad.graph import Graph, Role, Tensor, descendants, is_float, prune
from tilegrad.ops import Builder
from tilegrad.ops.scratch import with_scratch_roles
from tilegrad.training import cleanup
from tilegrad.training.arguments import (
    Patterns,
    checked_flag,
    checked_integer,
    checked_number,
    checked_patterns,
    refuse,
    require_forward,
)
from tilegrad.training.autodiff import differentiate
from tilegrad.training.edits import origin_after, rename, set_role
from tilegrad.training.objective import with_loss
from tilegrad.training.optimizers import AdamW, Optimizer, add_updates
from tilegrad.training.selection import choose_trainable, model_parameters, stored_floats

_DEFAULT_OPTIMIZER = AdamW()


def make_training(
    graph: Graph,
    loss: str | None = "cross_entropy",
    optimizer: Optimizer | None = _DEFAULT_OPTIMIZER,
    trainable: Patterns = None,
    clip_norm: float | None = None,
    *,
    frozen: Patterns = None,
    accumulate: int = 1,
    class_axis: int = 1,
    ignore_index: int | None = None,
    output: str | None = None,
    simplify: bool = True,
) -> Graph:
    """One training step of a forward model.

    `loss` is "cross_entropy", "mse", "l1" or "bce_with_logits" on `output`; None or an output's name takes the model's
    own scalar loss. `optimizer=None` stops at the gradients. `trainable` and `frozen` take names or glob patterns.
    `clip_norm` bounds the gradients' global norm, and `accumulate` is the number of micro-batches in the step.

    >>> import tilegrad as tg
    >>> model = tg.load_workload("mlp").model
    >>> step = tg.make_training(model, "mse", tg.SGD(lr=0.1), trainable="*.bias")
    >>> step.inputs[-1], step.outputs
    ('target', ('loss',))
    """
    require_forward("make_training", graph)
    simplify = checked_flag("simplify", simplify)
    _check_optimizer(optimizer, clip_norm)
    trainable, frozen = checked_patterns("trainable", trainable), checked_patterns("frozen", frozen)
    clip_norm = None if clip_norm is None else checked_number("clip_norm", clip_norm, positive=True)
    accumulate, class_axis = checked_integer("accumulate", accumulate, 1), checked_integer("class_axis", class_axis)
    ignore_index = None if ignore_index is None else checked_integer("ignore_index", ignore_index)
    again = partial(
        make_training,
        loss=loss,
        optimizer=optimizer,
        trainable=trainable,
        clip_norm=clip_norm,
        frozen=frozen,
        accumulate=accumulate,
        class_axis=class_axis,
        ignore_index=ignore_index,
        output=output,
        simplify=simplify,
    )

    graph = graph if simplify else cleanup.unsimplified(graph)
    chosen = choose_trainable(graph, trainable, frozen)
    forward = _with_parameters(graph, chosen)
    forward = with_loss(cleanup.simplify(forward) if simplify else forward, loss, output, class_axis, ignore_index)
    builder = Builder(forward)
    gradients = _add_backward(builder, forward, chosen)
    builder.notes += _notes(graph, chosen, gradients) + _quantisation_notes(forward, chosen)
    learning_rate = add_updates(builder, optimizer, gradients, clip_norm) if optimizer else None
    names = {parameter: gradient.name for parameter, gradient in gradients.items()}
    step = builder.finish(
        outputs=forward.outputs if optimizer else (*forward.outputs, *names.values()),
        trainable=tuple(names),
        gradients=names,
        learning_rate=learning_rate,
        micro_batches=accumulate,
        model=graph,
        origin=origin_after(graph, again),
    )
    return with_scratch_roles(prune(step))


def _check_optimizer(optimizer: object, clip_norm: float | None) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        refuse("optimizer", optimizer, "Pass tg.SGD(), tg.Adam(), tg.AdamW(), tg.LAMB() or None")
    if optimizer is None and clip_norm is not None:
        raise TilegradError("clip_norm acts on the update, and optimizer=None has none. Leave one of the two out.")


def _with_parameters(graph: Graph, chosen: Sequence[str]) -> Graph:
    """A constant that the user trains becomes a parameter before the clean-ups, which would build its value in."""
    parameters = tuple(dict.fromkeys((*model_parameters(graph), *chosen)))
    trained = {name: replace(graph.tensors[name], role=Role.PARAMETER) for name in chosen}
    return replace(graph, parameters=parameters, tensors={**graph.tensors, **trained})


def _add_backward(builder: Builder, forward: Graph, chosen: Sequence[str]) -> dict[str, Tensor]:
    loss = forward.tensors[forward.outputs[0]]
    name = f"{loss.name}_grad"
    if name in builder.tensors and name not in (*forward.inputs, *forward.parameters):
        rename(builder, {name: builder.fresh_name(name)})
    seed = builder.declare(name, loss.shape, loss.dtype, Role.GRADIENT, np.ones(loss.shape, loss.dtype))
    gradients = differentiate(builder, loss, seed, chosen)
    if not gradients:
        raise TilegradError(
            f"The loss of {forward.name} has no gradient for any trainable parameter ({listing(chosen, 3)}). "
            "Train parameters that it depends on, or take it from another output."
        )
    for parameter in forward.parameters:
        set_role(builder, parameter, Role.PARAMETER if parameter in gradients else Role.FROZEN)
    return gradients


def _notes(graph: Graph, chosen: Sequence[str], gradients: Mapping[str, Tensor]) -> list[str]:
    tensors, parameters, wanted = graph.tensors, set(model_parameters(graph)), set(chosen)
    left = [name for name in stored_floats(graph) if name not in wanted and name not in graph.updates]
    findings = {
        "These float tensors are left frozen": [name for name in left if name in parameters],
        "These float tensors are taken as constants and left frozen, unless named in trainable": [
            name
            for name in left
            if name not in parameters and tensors[name].size > 1 and tensors[name].role is not Role.FROZEN
        ],
        "The loss has no gradient for these parameters, so they stay as they are": [
            name for name in chosen if name not in gradients
        ],
        "These scalars are trained only where nodes read them, not where loading folded them into constants": [
            name for name in gradients if name not in parameters and not tensors[name].rank
        ],
        "These weights are updated in 16 bits, which loses small changes": [
            name for name in gradients if tensors[name].dtype.itemsize == 2
        ],
    }
    return [
        f"{finding}: {listing(names, 6)} ({graph.count(tuple(names)):,} elements)."
        for finding, names in findings.items()
        if names
    ]


def _quantisation_notes(forward: Graph, chosen: Sequence[str]) -> list[str]:
    """The step of a quantised model lacks most of its backward pass, and would otherwise just look cheap."""
    sources: dict[str, None] = {}
    for node in descendants(forward.nodes, chosen):
        given, made = (forward.tensors[names[0]].dtype for names in (node.inputs, node.outputs))
        if is_float(given) and made.kind in "iu" and made.itemsize <= 2:
            sources[node.source] = None
    if not sources:
        return []
    return [
        f"No gradient passes through the integers of these nodes: {listing(sources, 3)}. For the whole backward "
        "pass, use the model from before it was quantised."
    ]
