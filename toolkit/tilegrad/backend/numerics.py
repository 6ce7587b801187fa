"""What a half format does to a step's numbers, as tables. The FP32 step at the same weights is the reference."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pandas as pd

from tilegrad.backend import LossScale, Trainer
from tilegrad.backend.feeding import Batch, bind, require_runnable
from tilegrad.errors import TilegradError, require_choice
from tilegrad.graph import Array, Graph, Node, Phase, Role, is_float
from tilegrad.ops import OPERATORS
from tilegrad.ops.core.operator import Family
from tilegrad.training.precision.conversion import with_precision

FORMATS = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
FATES = ("flushed", "subnormal", "normal", "overflow")
_ERROR_COLUMNS = ("relative_error", "max_error", "max_value", "flushed_share", "overflow_share")


@dataclass(frozen=True)
class FormatRange:
    """The magnitudes at which rounding to nearest, ties to even, changes a value's fate.

    >>> FormatRange.of("fp16") == FormatRange(2.0**-25, 2.0**-14, 65520.0)
    True
    """

    flushed_up_to: float
    normal_from: float
    overflow_from: float

    @classmethod
    def of(cls, precision: str) -> FormatRange:
        require_choice("precision", precision, FORMATS)
        limits = ml_dtypes.finfo(FORMATS[precision])  # type: ignore[no-untyped-call]
        half_last_place = 2.0 ** (limits.maxexp - limits.nmant - 2)
        smallest = 2.0 ** (limits.minexp - limits.nmant)
        return cls(smallest / 2, 2.0**limits.minexp, float(limits.max) + half_last_place)

    def fates(self, magnitudes: Array) -> Array:
        """Positions in `FATES`."""
        edges = [math.nextafter(self.flushed_up_to, math.inf), self.normal_from, self.overflow_from]
        return np.searchsorted(edges, magnitudes, side="right")


def gradient_exponents(trainer: Trainer, batch: Batch, precision: str | None = None) -> pd.DataFrame:
    """Counts the non-zero gradient values by `layer`, `exponent` (the floor of log2) and `fate` in the format.

    The values are FP32's at the trainer's present weights, times its scale, so those that the format would lose are
    there too. `precision` defaults to the trainer's. Layers come in the order of the backward pass.

    >>> import tilegrad as tg
    >>> step = tg.with_precision(tg.load_workload("mlp"), "fp16")
    >>> batch = {"input": np.ones((2, 784), np.float32), "labels": [3, 5]}
    >>> set(gradient_exponents(tg.Trainer(step, loss_scale=2.0**-40), batch).fate)
    {'flushed'}
    """
    reference = _in_fp32(trainer)
    own = gradient_format(trainer.graph)
    limits = FormatRange.of(own if precision is None else precision)
    # What a half step keeps in float32 is not subject to the half format's range.
    wide = {name for name, tensor in trainer.graph.tensors.items() if own != "fp32" and tensor.dtype == np.float32}
    values = reference.trace(batch)
    graph, _ = bind(reference.graph, batch)
    counts: dict[str, Counter[int]] = {}
    for node, name in _made(graph, values):
        # A view holds no values of its own, and would count its source's twice.
        if not _is_scaled(node, graph.tensors[name].role) or OPERATORS[node.op].family is Family.VIEW:
            continue
        magnitudes = np.abs(values[name][values[name] != 0], dtype=np.float64) * trainer.scale
        if not np.isfinite(magnitudes).all():
            raise TilegradError(
                f"'{name}' is not finite even in FP32, so it has no exponents. Check the batch and the weights."
            )
        fates = (FormatRange.of("fp32") if name in wide else limits).fates(magnitudes)
        keys = (np.frexp(magnitudes)[1] - 1) * len(FATES) + fates
        found, sizes = np.unique(keys, return_counts=True)
        layer = counts.setdefault(node.source.removesuffix("/grad"), Counter())
        layer.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
    rows = [
        (name, key // len(FATES), FATES[key % len(FATES)], count)
        for name, layer in counts.items()
        for key, count in sorted(layer.items())
    ]
    table = pd.DataFrame(rows, columns=["layer", "exponent", "fate", "count"])
    return table.astype({"exponent": "int64", "count": "int64"})


def precision_errors(
    step: Graph, batch: Batch, precision: str = "fp16", loss_scale: float | LossScale | None = None
) -> pd.DataFrame:
    """A row for each forward and backward tensor, in the order computed, with its error against the FP32 run.

    Gradients are compared after unscaling. `relative_error` is the norm of the difference over FP32's norm, and is
    infinite where the tensor overflowed. `max_value` is FP32's largest magnitude. `flushed_share` is the share of
    FP32's non-zero values that became zero, and `overflow_share` that of all values that stopped being finite.

    >>> import tilegrad as tg
    >>> batch = {"input": np.ones((2, 784), np.float32), "labels": [3, 5]}
    >>> errors = tg.precision_errors(tg.load_workload("mlp"), batch, "fp16", loss_scale=1024)
    >>> bool(errors.set_index("tensor").relative_error["logits"] < 0.01)
    True
    """
    require_runnable("precision_errors", step)
    require_choice("precision", precision, FORMATS)
    return trainer_errors(Trainer(at_precision(step, precision), loss_scale=loss_scale), batch)


def trainer_errors(trainer: Trainer, batch: Batch) -> pd.DataFrame:
    """The table of `precision_errors`, at a trainer's present weights and scale."""
    reference = _in_fp32(trainer)
    expected, found = reference.trace(batch), trainer.trace(batch)
    graph, _ = bind(trainer.graph, batch)
    rows = []
    for node, name in _made(graph, found):
        if name in expected:  # casts have no twin in FP32
            tensor = graph.tensors[name]
            scale = trainer.scale if _is_scaled(node, tensor.role) else 1.0
            errors = _errors(found[name].astype(np.float64) / scale, expected[name].astype(np.float64))
            rows.append((name, node.source, str(node.phase), tensor.dtype.name, *errors))
    return pd.DataFrame(rows, columns=["tensor", "node", "phase", "dtype", *_ERROR_COLUMNS])


def at_precision(step: Graph, precision: str) -> Graph:
    """The step in this format. One that is in it already keeps its own policy."""
    # A model exported in FP16 has had no precision given to it, so its `precision` reads "fp32".
    return step if step.precision == precision != "fp32" else with_precision(step, precision)


def gradient_format(step: Graph) -> str:
    """The narrowest of `FORMATS` that holds one of the step's gradients."""
    dtypes = {tensor.dtype for tensor in step.tensors.values() if tensor.role is Role.GRADIENT}
    return next((name for name in ("fp16", "bf16") if FORMATS[name] in dtypes), "fp32")


def _is_scaled(node: Node, role: Role) -> bool:
    return role is Role.GRADIENT or (role is Role.SCRATCH and node.phase is Phase.BACKWARD)


def _in_fp32(trainer: Trainer) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise TilegradError(f"This takes a tg.Trainer, not a {type(trainer).__name__}. Make one with tg.Trainer(step).")
    step = at_precision(trainer.graph, "fp32")
    values = {
        name: array.astype(step.tensors[name].dtype, copy=False)
        for name, array in trainer.parameters.items()
        if name in step.values
    }
    reference = Trainer(replace(step, values={**step.values, **values}), loss_scale=None)
    # The count of micro-batches seeds the dropout masks, and both runs must drop the same values.
    reference._state = replace(reference._state, micro_batches=trainer._state.micro_batches)
    return reference


def _made(graph: Graph, traced: dict[str, Array]) -> Iterator[tuple[Node, str]]:
    for node in graph.nodes:
        for name in node.outputs:
            if node.phase is not Phase.OPTIMIZER and name in traced and is_float(graph.tensors[name].dtype):
                yield node, name


def _errors(found: Array, expected: Array) -> tuple[float, ...]:
    """The values of `_ERROR_COLUMNS`."""
    finite = np.isfinite(expected)
    # An infinity that both runs have, such as an attention mask's, is no error.
    with np.errstate(invalid="ignore"):
        difference = np.where(found == expected, 0, np.abs(found - expected))
    difference = np.where(np.isnan(difference), np.inf, difference)
    error, size = float(np.linalg.norm(difference)), float(np.linalg.norm(expected[finite]))
    non_zero = expected != 0
    return (
        error / size if size else (math.inf if error else 0.0),
        float(difference.max(initial=0)),
        float(np.abs(expected[finite]).max(initial=0)),
        int((non_zero & (found == 0)).sum()) / max(int(non_zero.sum()), 1),
        int((finite & ~np.isfinite(found)).sum()) / max(expected.size, 1),
    )
