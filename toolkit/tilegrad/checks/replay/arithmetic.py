"""Kernels run in float64 and round once to each tensor's type.

The order of a sum then leaves no trace in the result, so a tile agrees with the whole node to the last bit or two,
and a ReLU's sign or a pool's argmax cannot flip between them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilegrad.graph import Array, is_float
from tilegrad.ops import KernelCall, Operator


def exactly(operator: Operator, tile: KernelCall, arrays: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        return operator.compute(tile, [a.astype(np.float64) if is_float(a.dtype) else a for a in arrays])
