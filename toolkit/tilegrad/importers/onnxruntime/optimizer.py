"""Joins ONNX Runtime's optimizer graph, which works on sequences and names no parameter, to a training graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tilegrad.errors import TilegradError, listing
from tilegrad.graph import Phase, Role, Tensor
from tilegrad.importers.onnx.importer import make_call, require_all_asked
from tilegrad.importers.onnx.source import Source, SourceNode, blaming
from tilegrad.importers.onnx.weights import Filled
from tilegrad.importers.onnxruntime.checkpoint import Checkpoint
from tilegrad.ops import Builder, Call
from tilegrad.ops.training.optimizers import adam_update, clip_factor, sgd_update

DEFAULT_LEARNING_RATE = 1e-3
_ADAMW, _SGD, _CLIP = "AdamWOptimizer", "SGDOptimizerV2", "InplaceClipGradNorm"
_GRADIENTS_SLOT = {_ADAMW: 3, _SGD: 2}
_ADAM_MODES = {0: "adamw", 1: "onnxruntime"}
_Read = TypeVar("_Read")


@dataclass(frozen=True)
class ImportedOptimizer:
    """What an optimizer graph says."""

    node: SourceNode
    adam: AdamSettings | None  # None for SGD
    clip_node: SourceNode | None
    max_norm: float


@dataclass(frozen=True)
class AdamSettings:
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    mode: str
    correct_bias: bool


def is_optimizer_graph(source: Source) -> bool:
    return bool(source.sequences) and any(node.op_type in _GRADIENTS_SLOT for node in source.nodes)


def read_optimizer(source: Source) -> ImportedOptimizer:
    op_types = [node.op_type for node in source.nodes]
    if op_types not in ([_ADAMW], [_SGD], [_CLIP, _ADAMW], [_CLIP, _SGD]):
        raise TilegradError(
            f"its operators are [{listing(op_types)}], but an optimizer graph must be one {_ADAMW} or {_SGD}, with at "
            f"most one {_CLIP} before it. Generate it again with those."
        )
    node, clip_node = source.nodes[-1], source.nodes[0] if op_types[0] == _CLIP else None
    slot = _GRADIENTS_SLOT[node.op_type]
    if len(node.inputs) != (6 if node.op_type == _ADAMW else 3):
        raise TilegradError(f"{node} has {len(node.inputs)} inputs. Generate it again.")
    if clip_node and node.inputs[slot] not in (*clip_node.inputs, *clip_node.outputs):
        raise TilegradError(f"{clip_node} does not clip the gradients. Generate it again.")
    if stored := [name for name in node.inputs if name in source.stored]:
        raise TilegradError(f"{node} has fixed inputs: {listing(stored)}. Make them inputs.")
    adam = _settings(node, _adam_settings if node.op_type == _ADAMW else lambda call: None)
    return ImportedOptimizer(node, adam, clip_node, _settings(clip_node, _max_norm) if clip_node else 0.0)


def _settings(node: SourceNode, read: Callable[[Call], _Read]) -> _Read:
    with blaming(str(node)):
        call = make_call(Builder(), node)
        settings = read(call)
        require_all_asked(node.attributes, call.asked)
    return settings


def _adam_settings(call: Call) -> AdamSettings:
    if (mode := call.attr("adam_mode", 0)) not in _ADAM_MODES:
        raise TilegradError(f"adam_mode={mode} is not supported. Use 0 or 1.")
    defaults = {"alpha": 0.9, "beta": 0.999, "epsilon": 1e-8, "weight_decay": 1e-2}
    beta1, beta2, epsilon, decay = (float(call.attr(name, default)) for name, default in defaults.items())
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= epsilon < math.inf and 0 <= decay < math.inf):
        raise TilegradError(
            f"alpha={beta1:g} and beta={beta2:g} must be from 0 to below 1, and epsilon={epsilon:g} and "
            f"weight_decay={decay:g} at least 0. Generate it again."
        )
    return AdamSettings(beta1, beta2, epsilon, decay, _ADAM_MODES[mode], bool(call.attr("correct_bias", 1)))


def _max_norm(call: Call) -> float:
    if (norm_type := call.attr("norm_type", "fro")) != "fro":
        raise TilegradError(f"norm_type={norm_type!r} is not supported. Use 'fro'.")
    if not (max_norm := float(call.attr("max_norm", 1.0))) > 0:
        raise TilegradError(f"max_norm={max_norm:g} must be above 0. Generate it again.")
    return max_norm


def add_optimizer(
    builder: Builder, optimizer: ImportedOptimizer, gradients: Mapping[str, Tensor], saved: Checkpoint
) -> str:
    """Add one source node for each parameter. Returns the name of the learning rate."""
    rate = Filled((1,), np.dtype(np.float32), saved.learning_rate or DEFAULT_LEARNING_RATE)
    learning_rate = builder.declare(builder.fresh_name("learning_rate"), (1,), np.float32, Role.INPUT, rate)
    done = builder.declare(
        builder.fresh_name("step"), (1,), np.int64, Role.STATE, np.array([saved.steps_done], np.int64)
    )
    builder.begin(f"{optimizer.node.name}/step", "Add", Phase.OPTIMIZER)
    step = builder.add("add", done, builder.constant([1], np.int64))
    builder.updates[done.name] = step.name
    factor = None
    if optimizer.clip_node:
        builder.begin(optimizer.clip_node.name, _CLIP)
        factor = clip_factor(builder, list(gradients.values()), optimizer.max_norm)
    for name, gradient in gradients.items():
        builder.begin(f"{optimizer.node.name}/{name}", optimizer.node.op_type)
        weight = builder.tensors[name]
        if factor is not None:
            gradient = builder.add("mul", gradient, builder.cast(factor, gradient.dtype))
        if optimizer.adam is None:
            builder.updates[name] = sgd_update(builder, weight, gradient, learning_rate)[0].name
            continue
        first, second = (_moment(builder, weight, order, saved) for order in (0, 1))
        new = adam_update(builder, weight, gradient, first, second, learning_rate, step, **vars(optimizer.adam))
        builder.updates.update({old.name: value.name for old, value in zip((weight, first, second), new, strict=True)})
    return learning_rate.name


def _moment(builder: Builder, weight: Tensor, order: int, saved: Checkpoint) -> Tensor:
    name = builder.fresh_name(f"{weight.name}.{('first', 'second')[order]}_moment")
    if stored := saved.moments.get((weight.name, f"momentum{order}")):
        if (stored.shape, stored.dtype) != (weight.shape, weight.dtype):
            raise TilegradError(
                f"'{weight.name}' is {weight.dtype}{list(weight.shape)}, but its moment in the checkpoint is "
                f"{stored.dtype}{list(stored.shape)}. Use this model's checkpoint."
            )
        return builder.declare(name, stored.shape, stored.dtype, Role.STATE, stored.value)
    return builder.declare(name, weight.shape, weight.dtype, Role.STATE, Filled(weight.shape, weight.dtype))
