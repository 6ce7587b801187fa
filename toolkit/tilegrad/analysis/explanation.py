"""What bounds a step, and what to change."""

from __future__ import annotations

from functools import cached_property

import pandas as pd

from tilegrad.analysis.advice import Adviser, Report, unheard
from tilegrad.analysis.bottleneck import CAUSES, cause_text, causes
from tilegrad.analysis.result import STEP_TRIAL_COLUMNS, TRIAL_COLUMNS, Result
from tilegrad.analysis.waiting import Waits
from tilegrad.formatting import format_bytes, format_seconds

LEAST_SPEEDUP = 1.02  # less is within what the search varies by
_BOUNDING_SHARE = 0.5
# Ties go to the first, so a memory comes before its bus.
_KINDS = ("core", "launches", "port", "read port", "write port", "link", "core memories")
_ONCHIP_BANDWIDTH = "the bandwidth of the on-chip memory"
# The doublings that relieve each cause, the most direct first.
_REMEDIES = {
    "launches": ("the rate of kernel launches",),
    "arrays": ("the MAC arrays", "the number of cores"),
    "lanes": ("the vector lanes", "the number of cores"),
    "stalls": (_ONCHIP_BANDWIDTH, "the on-chip memory", "the number of cores"),
    "offchip": ("the off-chip bandwidth", "the bandwidth of the links", "the on-chip memory"),
    "links": ("the bandwidth of the links", "the on-chip memory"),
    "ports": (_ONCHIP_BANDWIDTH,),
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
        if "launch_cycles" in tasks and (launching := tasks.launch_cycles.sum()):
            rows.append((core, "launches", launching, launching))
    for link, rate in result.channels[["link", "bytes_per_cycle"]].to_numpy().tolist():
        bursts = result.transfers[result.transfers.link == link]
        rows.append((link, "link", bursts.size_bytes.sum() / rate, (bursts.end_cycle - bursts.start_cycle).sum()))
    for memory in result.memories.to_dict("records") if "single_port" in result.memories else ():
        reads, writes = memory["read_cycles"], memory["write_cycles"]
        ports = {"port": reads + writes} if memory["single_port"] else {"read port": reads, "write port": writes}
        rows += [(memory["memory"], kind, cycles, cycles) for kind, cycles in ports.items()]
    rows.sort(key=lambda row: (-round(row[2]), _KINDS.index(row[1]), str(row[0])))
    table = pd.DataFrame(rows, columns=["resource", "kind", "busy_cycles", "held_cycles"])
    # A load ahead of its task takes no turn at a private memory's port, so a port can be asked for over a whole step.
    return table.assign(share=(table.busy_cycles / max(result.summary["latency_cycles"], 1)).clip(upper=1))


class Explanation:
    """Why a step takes as long as it does. The advice takes further analyses, which run when it is first used.

    >>> import tilegrad as tg
    >>> why = tg.analyze("mlp", "edge_npu").explain()
    >>> why.bottleneck in why.sentence
    True
    """

    def __init__(self, result: Result) -> None:
        self.result = result
        self.utilisation = utilisation(result)
        self.critical_path = Waits(result).critical_path()
        self.causes = causes(result, self.critical_path, self.utilisation)
        self._main = next(iter(self.causes.to_dict("records")), {})
        self.bottleneck: str | None = self._main.get("resource")
        self.kind: str | None = self._main.get("kind")
        own = (self.utilisation.resource == self.bottleneck) & (self.utilisation.kind == self.kind)
        self.share = float(self.utilisation.share[own].sum())
        self.gap_cycles = int(result.summary["latency_cycles"] - result.summary["lower_bound_cycles"])

    @property
    def sentence(self) -> str:
        """The bottleneck in one sentence."""
        if self.kind is None:
            return "The step computes nothing and moves nothing."
        first, *others = self.causes.to_dict("records")
        if first["share"] >= _BOUNDING_SHARE or not others:
            return f"The step is bound by {cause_text(first)}: {first['share']:.0%} of its critical path."
        second = max(others, key=lambda row: row["share"])
        return (
            f"The step is held back most by {cause_text(first)}: {first['share']:.0%} of its critical path, beside "
            f"{second['share']:.0%} for {cause_text(second)}."
        )

    @cached_property
    def trials(self) -> pd.DataFrame:
        """Each doubling of the hardware that was tried, best first. Empty for a result read from a file."""
        return self._adviser.hardware_trials() if self._adviser else pd.DataFrame(columns=TRIAL_COLUMNS)

    @cached_property
    def step_trials(self) -> pd.DataFrame:
        """Each change of precision, batch or recomputation that was tried, best first. Empty likewise."""
        return self._adviser.step_trials() if self._adviser else pd.DataFrame(columns=STEP_TRIAL_COLUMNS)

    def measure(self, report: Report) -> list[str]:
        """Run the trials now, and give both pieces of advice. `report` hears of each trial before it starts."""
        if adviser := self._adviser:
            adviser.report = report
        try:
            return list(filter(None, (self.advice, self.step_advice)))
        finally:
            if adviser:
                adviser.report = unheard

    @cached_property
    def advice(self) -> str:
        """The hardware change that would help most."""
        if self.kind is None:
            return "No change to the hardware would help."
        if self._adviser is None:
            return f"Try {self.remedy}. This is judged from the tables; analyse the step again to measure it."
        helpful = self.trials[self.trials.speedup >= LEAST_SPEEDUP].to_dict("records")
        if not helpful:
            return f"None of the {self.trials.speedup.count()} doublings tried gains 2%; change several parts together."
        best = f"Doubling {helpful[0]['change']} would help most: {helpful[0]['speedup']:.2f} times as fast"
        others = "".join(f"; next is {row['change']}, at {row['speedup']:.2f}" for row in helpful[1:2])
        return f"{best}{others}.{self._reconciled(helpful[0]['change'])}"

    @property
    def remedy(self) -> str:
        """What relieves the bottleneck, judged without trials."""
        return CAUSES[self._main["cause"]][1].format(self.bottleneck) if self._main else ""

    @cached_property
    def step_advice(self) -> str:
        """What a change of precision, batch or recomputation would give."""
        rows = self.step_trials.dropna(subset="speedup").to_dict("records")
        gains = [
            f"{row['change']} gives {row['speedup']:.2f} times the throughput, with a peak of "
            f"{format_bytes(row['peak_memory_bytes'])}{'' if row['fits'] else ' that does not fit'}"
            for row in rows
        ]
        return f"On the same hardware, {'; '.join(gains)}." if gains else ""

    def findings(self) -> list[str]:
        """The sentences that need no trials."""
        if self.kind is None:
            return [self.sentence]
        summary = self.result.summary
        latency, bound = summary["latency_cycles"], summary["lower_bound_cycles"]
        over = f", {self.gap_cycles / bound:.1%} above" if bound else ", against"
        path = self.critical_path
        tasks, transfers = (path.cycles[path.kind == kind].sum() / max(latency, 1) for kind in ("task", "transfer"))
        return [
            self.sentence,
            f"It takes {format_seconds(summary['latency_s'])}{over} the lower bound of "
            f"{format_seconds(bound / summary['clock_hz'])}.",
            f"Its critical path is {tasks:.0%} tasks, with their streams, and {transfers:.0%} transfers.",
        ]

    def sentences(self) -> list[str]:
        return self.findings() if self.kind is None else [*self.findings(), *self.measure(unheard)]

    @cached_property
    def _adviser(self) -> Adviser | None:
        request = self.result._request
        return None if request is None or self.result.schedule is None else Adviser(request, self.result)

    def _reconciled(self, best: str) -> str:
        """A trial schedules the step anew, so it can find a gain that this schedule does not show."""
        remedies = _REMEDIES[self._main["cause"]]
        direct = self.trials[self.trials.change.isin(remedies)].dropna(subset="speedup").to_dict("records")
        if best in remedies or not direct:
            return ""
        return (
            f" That is more than the {direct[0]['speedup']:.2f} of doubling {direct[0]['change']}, since the step is "
            "then tiled anew and other limits are close behind."
        )

    def __str__(self) -> str:
        return "\n".join(self.sentences())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from tilegrad.plots.explanation import explanation_html

        return explanation_html(self, self.sentences())
