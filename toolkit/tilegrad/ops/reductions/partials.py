"""The primitive that merges the partial results of a reduction split across cores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilegrad.graph import Array, Attrs, Tensor
from tilegrad.ops.core.nest import Loop, LoopKind, Nest, at, axis_loops
from tilegrad.ops.core.operator import OPERATORS, Family, KernelCall, Operator, Signature, primitive


@primitive
class MergePartials(Operator):
    """Combines the slabs along axis 0 as the operator `of` combines them, and stores the result as `dtype`."""

    name = "merge_partials"
    family = Family.ELEMENTWISE

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        return [(inputs[0].shape[1:], np.dtype(attrs["dtype"]))]

    def nest(self, attrs: Attrs, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Nest:
        rank = outputs[0].rank
        loops = (*axis_loops(outputs[0].shape), Loop(inputs[0].shape[0], LoopKind.WHOLE, "C"))
        result = tuple(map(at, range(rank)))
        return Nest(loops, ((at(rank), *result),), (result,))

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        return np.asarray(OPERATORS[tile.attrs["of"]].combine.reduce(arrays[0], axis=0))
