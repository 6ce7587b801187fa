"""What the critical path spends its time on, and what would be gained if that were twice as fast. Reads tables only.

The busiest resource need not matter: its work may hide behind another's. So each task on the path is looked at alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tilegrad.results.tables import Tables

CAUSE_COLUMNS = ["cause", "resource", "kind", "share", "estimated_speedup"]
# For each cause: what it is called, and what relieves it.
CAUSES = {
    "launches": ("kernel launches on {}", "fewer and larger kernels, by fusion or a larger batch"),
    "arrays": ("the MAC arrays of {}", "more or larger cores"),
    "lanes": ("the vector lanes of {}", "more vector lanes"),
    "stalls": ("stalls of {} on its own memories", "larger or faster memories in {}"),
    "offchip": ("off-chip traffic at {place}", "more bandwidth in {}, or more on-chip memory"),
    "links": ("on-chip traffic on {place}", "more bandwidth on {}"),
    "ports": ("{place}", "more bandwidth in {}"),
}


class _Holder(NamedTuple):
    cause: str
    resource: str
    kind: str  # as in the table of utilisation


class _Blame:
    def __init__(self) -> None:
        self.cycles: dict[_Holder, float] = defaultdict(float)
        self.gains: dict[str, float] = defaultdict(float)

    def add(self, holder: _Holder, cycles: float, gain: float) -> None:
        self.cycles[holder] += cycles
        self.gains[holder.cause] += gain


def causes(result: Tables, path: pd.DataFrame, utilisation: pd.DataFrame) -> pd.DataFrame:
    """A row a cause, the one with the most to gain first. `share` is its part of the critical path."""
    links, blame = _link_holders(result, utilisation), _Blame()
    for step in path[path.kind == "transfer"].to_dict("records"):
        route = [link for link in links if f", {link}, " in f", {step['resource']}, "]
        blame.add(links[route[0]], step["cycles"], step["cycles"] / 2)
    steps = path[path.kind == "task"]
    tasks = result.tasks.set_index("task").loc[steps.number].assign(on_path=steps.cycles.to_numpy())
    names, held = _held_cycles(result, tasks)
    ports = _busiest_port(result, utilisation)
    for task, cycles in zip(tasks.to_dict("records"), held, strict=True):
        traffic = cycles.max(initial=0)
        _blame_task(blame, task, traffic, links[names[cycles.argmax()]] if traffic else ports)

    latency, rows = max(result.summary["latency_cycles"], 1), []
    for cause, gain in blame.gains.items():
        own = {holder: cycles for holder, cycles in blame.cycles.items() if holder.cause == cause}
        holder = max(own, key=own.__getitem__)
        rows.append((*holder, sum(own.values()) / latency, latency / max(latency - gain, latency / 2)))
    table = pd.DataFrame([row for row in rows if row[3] > 0], columns=CAUSE_COLUMNS)
    return table.sort_values(["estimated_speedup", "share"], ascending=False, kind="stable", ignore_index=True)


def cause_text(row: Mapping[Hashable, Any]) -> str:
    place = f"the link {row['resource']}" if row["kind"] == "link" else f"the {row['kind']} of {row['resource']}"
    return CAUSES[row["cause"]][0].format(row["resource"], place=place)


def _blame_task(blame: _Blame, task: Mapping[Hashable, Any], traffic: float, carrier: _Holder | None) -> None:
    """After its launch a task takes the longer of its work and its traffic, and a little more to start and drain."""
    core, cycles = task["core"], task["end_cycle"] - task["start_cycle"]
    weight = task["on_path"] / max(cycles, 1)
    launch = task.get("launch_cycles", 0)
    lanes = task.get("vector_cycles", 0 if task["macs"] else task["compute_cycles"])
    parts = {
        _Holder("arrays", core, "core"): task["compute_cycles"] - lanes,
        _Holder("lanes", core, "core"): lanes,
        _Holder("stalls", core, "core memories"): task.get("stall_cycles", 0),
    }
    work = sum(parts.values())
    longer = max(work, traffic)
    ends = max(cycles - launch - longer, 0)
    blame.add(_Holder("launches", core, "launches"), weight * launch, weight * launch / 2)
    for holder, part in parts.items():
        blame.add(holder, weight * part * (work >= traffic), weight * (longer - max(work - part / 2, traffic)))
    if carrier:
        gain = longer - max(work, traffic / 2) + ends / 2
        blame.add(carrier, weight * (ends + traffic * (work < traffic)), weight * gain)


def _held_cycles(result: Tables, tasks: pd.DataFrame) -> tuple[list[str], np.typing.NDArray[np.float64]]:
    """The links in use, and for each task how long each of them is held once the task is launched."""
    begins = (tasks.start_cycle + tasks.get("launch_cycles", 0)).to_numpy(float)
    names, columns = [], []
    for link, bursts in result.transfers.sort_values("start_cycle").groupby("link"):
        spans = bursts[["start_cycle", "end_cycle"]].to_numpy(float)
        totals = np.cumsum(spans[:, 1] - spans[:, 0])
        so_far = np.column_stack([np.r_[0, totals[:-1]], totals]).ravel()
        before, after = (np.interp(at, spans.ravel(), so_far) for at in (begins, tasks.end_cycle.to_numpy(float)))
        names.append(str(link))
        columns.append(after - before)
    return names, np.array(columns).reshape(len(names), len(tasks)).T


def _link_holders(result: Tables, utilisation: pd.DataFrame) -> dict[str, _Holder]:
    """For each link in use, busiest first, what sets the pace on it: the link itself, or a memory at one end."""
    offchip = result.memories.memory[result.memories.offchip].iloc[0]
    rows = utilisation.to_dict("records")
    port = next((row for row in rows if row["resource"] == offchip and row["kind"].endswith("port")), None)
    transfers = result.transfers
    offchip_bytes = transfers.size_bytes.where(transfers.kind != "move", 0).groupby(transfers.link).sum()
    shares = offchip_bytes / transfers.groupby("link").size_bytes.sum()
    holders = {}
    for row in (row for row in rows if row["kind"] == "link" and row["resource"] in shares):
        link, is_offchip = row["resource"], shares[row["resource"]] > 0.5
        holders[link] = _Holder("offchip" if is_offchip else "links", link, "link")
        limit = row
        if is_offchip and port and round(port["busy_cycles"]) >= round(row["busy_cycles"]):
            holders[link], limit = _Holder("offchip", offchip, port["kind"]), port
        if limit["busy_cycles"] < row["held_cycles"] / 2:  # neither runs near its rate
            holders[link] = _busiest_port(result, utilisation) or holders[link]
    return holders


def _busiest_port(result: Tables, utilisation: pd.DataFrame) -> _Holder | None:
    onchip = utilisation.resource.isin(result.memories.memory[~result.memories.offchip])
    rows = utilisation[onchip & utilisation.kind.str.endswith("port")].to_dict("records")
    return _Holder("ports", rows[0]["resource"], rows[0]["kind"]) if rows else None
