"""The planners side by side on a result's off-chip buffers."""

from __future__ import annotations

import numpy as np
import pandas as pd

from tilegrad.analysis.result import Result
from tilegrad.graph import Array
from tilegrad.memory.packing import PLANNERS, pack
from tilegrad.memory.problem import in_sections
from tilegrad.results.tables import require_result


def compare_planners(result: Result, *, alignment: int = 1) -> pd.DataFrame:
    """The off-chip arena that each planner needs for a result, beside the most bytes live at once.

    Sizes are rounded up to `alignment`, and `excess` is a fraction of `max_live_bytes`.

    >>> import tilegrad as tg
    >>> tg.compare_planners(tg.analyze("mlp", "edge_npu")).planner.tolist()
    ['skyline', 'bump', 'first_fit', 'largest_first']
    """
    require_result("compare_planners", result)
    lower, upper, size = _offchip_lifetimes(result)
    offsets = [pack(lower, upper, size, alignment=alignment, planner=planner) for planner in PLANNERS]
    problem = in_sections(lower, upper, -(-size // alignment) * alignment)
    table = pd.DataFrame({"planner": PLANNERS, "arena_bytes": [problem.height(each) for each in offsets]})
    excess = (table.arena_bytes - problem.max_live) / max(problem.max_live, 1)
    return table.assign(max_live_bytes=problem.max_live, excess=excess)


def _offchip_lifetimes(result: Result) -> tuple[Array, Array, Array]:
    """A buffer that takes over another's bytes in the same cycle, as an update in place does, is one with it."""
    rows = result.buffers[result.buffers.memory.isin(result.memories.memory[result.memories.offchip])]
    columns = ["start_cycle", "end_cycle", "offset_bytes", "size_bytes"]
    began: dict[tuple[int, int, int], int] = {}
    for start, end, offset, size in sorted(rows[columns].to_numpy(np.int64).tolist()):
        if size and start < end:
            began[end, offset, size] = began.pop((start, offset, size), start)
    lifetimes = np.array([(start, end, size) for (end, _, size), start in began.items()], np.int64).reshape(-1, 3)
    return lifetimes[:, 0], lifetimes[:, 1], lifetimes[:, 2]
