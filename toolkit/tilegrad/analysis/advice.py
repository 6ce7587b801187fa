"""Measures what doubling each part of the hardware would gain."""

from __future__ import annotations

import pandas as pd

from tilegrad.accelerator.edit import accelerator_fields, with_changes
from tilegrad.accelerator.records import Accelerator
from tilegrad.analysis.search import Search
from tilegrad.errors import TilegradError
from tilegrad.tiler import Tiling

TRIAL_COLUMNS = ["change", "latency_cycles", "speedup", "fields", "error"]


def doubling_trials(tiling: Tiling) -> pd.DataFrame:
    """A row a change, best first. The unchanged chip is searched again too, so only the hardware differs."""

    def latency_cycles(chip: Accelerator) -> int:
        search = Search(tiling.graph, chip, tiling.strategy, "latency")
        search.quick()
        return max(search.best.latency_cycles, 1)

    before = latency_cycles(tiling.accelerator)
    rows: list[tuple[object, ...]] = []
    for change, values in _doublings(tiling.accelerator).items():
        try:
            after = latency_cycles(with_changes(tiling.accelerator, values))
            rows.append((change, after, before / after, values, None))
        except TilegradError as error:
            rows.append((change, None, float("nan"), values, str(error)))
    trials = pd.DataFrame(rows, columns=TRIAL_COLUMNS)
    return trials.sort_values("speedup", ascending=False, kind="stable", ignore_index=True)


def _doublings(chip: Accelerator) -> dict[str, dict[str, str | int]]:
    """Of changes that gain the same, the first here is advised."""
    known = accelerator_fields(chip)
    names = {
        "the off-chip bandwidth": [f"{chip.offchip.name}.bandwidth"],
        "the bandwidth of the links": [f"{channel.name}.bandwidth" for channel in chip.channels],
        "the on-chip memory": [f"{memory.name}.size" for memory in chip.memories],
        "the bandwidth of the on-chip memory": [f"{memory.name}.bandwidth" for memory in chip.memories],
        "the MAC arrays": [f"{core.name}.array" for core in chip.cores],
        "the vector lanes": [f"{core.name}.lanes" for core in chip.cores],
        "the number of cores": ["cores.count"],
    }
    changes = {change: {n: _doubled(known[n]) for n in each if n in known} for change, each in names.items()}
    return {change: values for change, values in changes.items() if values}


def _doubled(value: str | int) -> str | int:
    """Twice the leading number: of a quantity, or of an array's first axis."""
    if isinstance(value, int):
        return 2 * value
    number, space, rest = value.partition(" ")
    return f"{2 * float(number):.15g}{space}{rest}"
