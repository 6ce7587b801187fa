"""What bounds a step, and what to change."""

from __future__ import annotations

from functools import cached_property

import pandas as pd

from tilegrad.analysis.advice import TRIAL_COLUMNS, doubling_trials
from tilegrad.analysis.result import Result
from tilegrad.analysis.waiting import Waits

_LEAST_SPEEDUP = 1.02  # less is within what the search varies by
_SATURATED_SHARE = 0.5
# For each kind of resource: how it is spent, and what relieves it. Ties go to the first, so a memory before its bus.
_KINDS = {
    "core": ("{}, which computes", "more or larger cores"),
    "port": ("the port of {}, which is busy", "more bandwidth in {}"),
    "read port": ("the read port of {}, which is busy", "more bandwidth in {}"),
    "write port": ("the write port of {}, which is busy", "more bandwidth in {}"),
    "link": ("the link {}, which carries data at its full rate", "more bandwidth on {}, or more on-chip memory"),
    "core memories": ("the memories of {}, which stall it", "larger or faster memories in {}"),
}


def utilisation(result: Result) -> pd.DataFrame:
    """Cores, links and memory ports, busiest first. `busy_cycles` is work at the full rate, and `share` its part of
    the step; `held_cycles` also has the time that a core waits on its streams, or a link on something slower.

    >>> import tilegrad as tg
    >>> bool(utilisation(tg.analyze("mlp", "edge_npu")).share.between(0, 1).all())
    True
    """
    rows: list[tuple[object, str, float, float]] = []
    for core, tasks in result.tasks.groupby("core", sort=False):
        rows.append((core, "core", tasks.compute_cycles.sum(), (tasks.end_cycle - tasks.start_cycle).sum()))
        if "stall_cycles" in tasks and (stalled := tasks.stall_cycles.sum()) >= 1:
            rows.append((core, "core memories", stalled, stalled))
    for link, rate in result.channels[["link", "bytes_per_cycle"]].to_numpy().tolist():
        bursts = result.transfers[result.transfers.link == link]
        rows.append((link, "link", bursts.size_bytes.sum() / rate, (bursts.end_cycle - bursts.start_cycle).sum()))
    for memory in result.memories.to_dict("records") if "single_port" in result.memories else ():
        reads, writes = memory["read_cycles"], memory["write_cycles"]
        ports = {"port": reads + writes} if memory["single_port"] else {"read port": reads, "write port": writes}
        rows += [(memory["memory"], kind, cycles, cycles) for kind, cycles in ports.items()]
    rows.sort(key=lambda row: (-round(row[2]), list(_KINDS).index(row[1]), str(row[0])))
    table = pd.DataFrame(rows, columns=["resource", "kind", "busy_cycles", "held_cycles"])
    # A load ahead of its task takes no turn at a private memory's port, so a port can be asked for over a whole step.
    return table.assign(share=(table.busy_cycles / max(result.summary["latency_cycles"], 1)).clip(upper=1))


class Explanation:
    """Why a step takes as long as it does. The critical path and the advice are worked out when first used.

    >>> import tilegrad as tg
    >>> why = tg.analyze("mlp", "edge_npu").explain()
    >>> why.bottleneck in why.sentence
    True
    """

    def __init__(self, result: Result) -> None:
        self.result = result
        self.utilisation = utilisation(result)
        used = self.utilisation[self.utilisation.busy_cycles > 0]
        self.bottleneck: str | None = str(used.resource.iloc[0]) if len(used) else None
        self.kind: str | None = str(used.kind.iloc[0]) if len(used) else None
        self.share = float(used.share.iloc[0]) if len(used) else 0.0
        self.gap_cycles = int(result.summary["latency_cycles"] - result.summary["lower_bound_cycles"])

    @property
    def sentence(self) -> str:
        """The bottleneck in one sentence."""
        if self.kind is None:
            return "The step computes nothing and moves nothing."
        busiest = f"{_KINDS[self.kind][0].format(self.bottleneck)} for {self.share:.0%} of the time"
        if self.share < _SATURATED_SHARE:
            return f"No one resource bounds the step; the busiest is {busiest}."
        return f"The step is bound by {busiest}."

    @cached_property
    def critical_path(self) -> pd.DataFrame:
        """The tasks and bursts of transfers that lead to the end of the step, each with what it waited for."""
        return Waits(self.result).critical_path()

    @cached_property
    def trials(self) -> pd.DataFrame:
        """Each doubling that was tried, best first. Empty for a result read from a file."""
        schedule = self.result.schedule
        return pd.DataFrame(columns=TRIAL_COLUMNS) if schedule is None else doubling_trials(schedule.tiling)

    @cached_property
    def advice(self) -> str:
        """The hardware change that would help most."""
        if self.kind is None:
            return "No change to the hardware would help."
        if self.result.schedule is None:
            remedy = _KINDS[self.kind][1].format(self.bottleneck)
            return f"Try {remedy}. This is judged from the tables; analyse the step again to measure it."
        helpful = self.trials[self.trials.speedup >= _LEAST_SPEEDUP].to_dict("records")
        if not helpful:
            return f"None of the {self.trials.speedup.count()} doublings tried gains 2%; change several parts together."
        best = f"Doubling {helpful[0]['change']} would help most: {helpful[0]['speedup']:.2f} times as fast"
        others = "".join(f"; next is {row['change']}, at {row['speedup']:.2f}" for row in helpful[1:2])
        return f"{best}{others}."

    def sentences(self) -> list[str]:
        if self.kind is None:
            return [self.sentence]
        latency, bound = (self.result.summary[key] for key in ("latency_cycles", "lower_bound_cycles"))
        over = f" ({self.gap_cycles / bound:.1%})" if bound else ""
        path = self.critical_path
        tasks, transfers = (path.cycles[path.kind == kind].sum() / max(latency, 1) for kind in ("task", "transfer"))
        return [
            self.sentence,
            f"It takes {latency:,} cycles, {self.gap_cycles:,}{over} above the lower bound of {bound:,}.",
            f"Its critical path is {tasks:.0%} tasks, with their streams, and {transfers:.0%} transfers.",
            self.advice,
        ]

    def __str__(self) -> str:
        return "\n".join(self.sentences())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from tilegrad.plots.explanation import explanation_html

        return explanation_html(self)
