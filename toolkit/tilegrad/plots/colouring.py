"""What colours each task and transfer in the Gantt chart, and which of them a search finds."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tilegrad.errors import TilegradError, require_choice
from tilegrad.plots.modules import joined_repeats
from tilegrad.plots.style import CATEGORY_COLOURS, GREY, PHASE_COLOURS
from tilegrad.results.breakdown import operator_modules, transfer_owners
from tilegrad.results.tables import Tables

COLOURINGS = ("phase", "module", "op_type")
OTHER = "other"
_LARGEST_SHARE = 0.6  # modules are cut finer until none has more of the tasks' time


def categories(result: Tables, by: str) -> tuple[list[str], dict[str, str]]:
    """The category of each task and then of each transfer, and the categories' colours. A transfer follows its task."""
    require_choice("by", by, COLOURINGS)
    tasks = result.tasks.reset_index(drop=True)
    if by == "phase" or tasks.empty:
        return [*tasks.phase, *result.transfers.phase], PHASE_COLOURS
    cycles = tasks.end_cycle - tasks.start_cycle
    names = tasks.op_type if by == "op_type" else _modules(result, tasks, cycles)
    colours = dict(
        zip(cycles.groupby(names).sum().nlargest(len(CATEGORY_COLOURS)).index, CATEGORY_COLOURS, strict=False)
    )
    kept = names.where(names.isin(colours), OTHER).to_numpy()
    return [*kept, *kept[transfer_owners(result)]], {**colours, OTHER: GREY}


def _modules(result: Tables, tasks: pd.DataFrame, cycles: pd.Series[int]) -> pd.Series[str]:
    paths = dict(zip(result.operators.node, joined_repeats(operator_modules(result)).str.split("."), strict=True))
    for depth in range(1, max(map(len, paths.values())) + 1):
        names = tasks.node.map({node: ".".join(path[:depth]) for node, path in paths.items()})
        if cycles.groupby(names).sum().max() <= _LARGEST_SHARE * cycles.sum():
            break
    return names


def matches(result: Tables, text: str) -> NDArray[np.bool_]:
    """For each task and transfer, whether a name, type or module holds the text. A transfer follows its task."""
    if not isinstance(text, str):
        raise TilegradError(f"find={text!r} is not text. Give a part of a name, such as 'layer1'.")

    def holds(names: pd.Series[str]) -> NDArray[np.bool_]:
        return names.astype(str).str.contains(text.strip(), case=False, regex=False).to_numpy(bool)

    modules = result.tasks.node.map(dict(zip(result.operators.node, operator_modules(result), strict=True)))
    tasks = holds(result.tasks.fused) | holds(result.tasks.op_type) | holds(modules)
    served = tasks[transfer_owners(result)] if len(tasks) else False
    return np.concatenate([tasks, holds(result.transfers.tensor) | served])
