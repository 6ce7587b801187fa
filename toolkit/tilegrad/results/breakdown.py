"""Shares a step's latency and energy among its operators, so that the parts add up to the whole. Reads tables only."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tilegrad.arguments import checked_integer
from tilegrad.errors import TilegradError, require_choice
from tilegrad.results.modules import UNNAMED, module_by_name
from tilegrad.results.tables import Tables

KEYS = {"operator": "node", "module": "module", "op_type": "op_type", "phase": "phase"}
TIME_PARTS = ["compute_s", "transfer_s", "launch_s", "idle_s"]
Floats = NDArray[np.float64]


def breakdown(result: Tables, by: str = "operator", depth: int | None = None) -> pd.DataFrame:
    require_choice("by", by, KEYS)
    if depth is not None and by != "module":
        raise TilegradError(f"depth= cuts the paths of modules, so it needs by='module', not by={by!r}.")
    shares = operator_shares(result)
    keys = shares[KEYS[by]]
    if depth is not None:
        keys = keys.str.split(".").str[: checked_integer("depth", depth, least=1)].str.join(".")
    table = shares.groupby(keys.rename(by))[["time_s", "energy_j", *TIME_PARTS, "macs"]].sum()
    table.insert(2, "share", table.time_s / (result.summary["latency_s"] or 1))
    return table.sort_values("time_s", ascending=False, kind="stable")


def operator_shares(result: Tables) -> pd.DataFrame:
    """`result.operators`, each with its module, its part of the latency and its part of all the energy."""
    operators, summary = result.operators.reset_index(drop=True), result.summary
    table = operators[["node", "op_type", "phase", "macs"]].assign(module=operator_modules(result).to_numpy())
    if result.tasks.empty:
        return table.assign(**dict.fromkeys(["time_s", "energy_j", *TIME_PARTS], 0.0))
    owners = transfer_owners(result)
    by_task = _task_cycles(result, owners) * (summary["latency_s"] / max(summary["latency_cycles"], 1))
    static_j = result.energy.energy_j[result.energy.kind == "static"].sum()
    moving_j = summary["energy_j"] - static_j - operators.energy_j.sum()
    # A result stored by release 0.1 has no energy for each transfer.
    weights = result.transfers.get("energy_j", result.transfers.size_bytes).to_numpy(float)
    by_task["energy_j"] = np.bincount(owners, weights * moving_j / (weights.sum() or 1), len(by_task))
    table = table.join(_among_members(result, by_task))
    table["time_s"] = table[TIME_PARTS].sum(axis=1)
    table["energy_j"] += operators.energy_j + static_j * table.time_s / (summary["latency_s"] or 1)
    return table


def operator_modules(result: Tables) -> pd.Series[str]:
    """A result stored by release 0.1 has only the names to go by."""
    if "module" in result.operators:
        return result.operators.module
    return result.operators.node.map(lambda name: module_by_name(name) or UNNAMED)


def transfer_owners(result: Tables) -> NDArray[np.intp]:
    """For each row of `transfers`, the position in `tasks` of the task that it serves.

    That is the task that streams it, the first to read what it brings, or for a store the task that made the data.
    """
    transfers, tasks = result.transfers, result.tasks
    first_users = result.accesses.groupby("buffer").task.min()
    buffers = transfers.source_buffer.where(transfers.kind == "store", transfers.target_buffer)
    owners = transfers.task.where(transfers.task >= 0, buffers.map(first_users))
    positions = pd.Index(tasks.task).get_indexer(pd.Index(owners))
    return np.where(positions >= 0, positions, _next_to_start(tasks, transfers.start_cycle.to_numpy(float)))


def _next_to_start(tasks: pd.DataFrame, cycles: Floats) -> NDArray[np.intp]:
    starts = tasks.start_cycle.to_numpy(float)
    order = np.argsort(starts, kind="stable")
    return order[np.minimum(np.searchsorted(starts[order], cycles), len(order) - 1)]


def _task_cycles(result: Tables, owners: NDArray[np.intp]) -> pd.DataFrame:
    """Each moment goes in equal parts to the tasks that run then; if none does, to the transfers under way; and if
    nothing happens, to the task that starts next. A task's part is then told apart by what the task does."""
    tasks, transfers = result.tasks, result.transfers
    spans = [table[["start_cycle", "end_cycle"]].to_numpy(float) for table in (tasks, transfers)]
    edges = np.unique(np.concatenate([*(span.ravel() for span in spans), [0, result.summary["latency_cycles"]]]))
    running, unclaimed = _shared(edges, np.diff(edges), spans[0])
    moving, idle = _shared(edges, unclaimed, spans[1])
    cycles = np.maximum(spans[0][:, 1] - spans[0][:, 0], 1)
    launch = np.asarray(tasks.get("launch_cycles", 0), float)
    compute = (tasks.compute_cycles + tasks.get("stall_cycles", 0)).to_numpy(float)
    streams = np.maximum(cycles - launch - compute, 0)  # rounding can leave a fraction of a cycle below zero
    unit = running / (launch + compute + streams)
    parts = (
        unit * compute,
        unit * streams + np.bincount(owners, moving, len(tasks)),
        unit * launch,
        np.bincount(_next_to_start(tasks, edges[1:]), idle, len(tasks)),
    )
    return pd.DataFrame(dict(zip(TIME_PARTS, parts, strict=True)), dtype=float)


def _shared(edges: Floats, lengths: Floats, spans: Floats) -> tuple[Floats, Floats]:
    """What each span gets of the stretches between the edges, and what is left of each stretch."""
    first, last = np.searchsorted(edges, spans.T)
    counts = np.cumsum(np.bincount(first, minlength=len(edges)) - np.bincount(last, minlength=len(edges)))[:-1]
    earned = np.concatenate([[0], np.cumsum(lengths / np.maximum(counts, 1))])
    return earned[last] - earned[first], np.where(counts > 0, 0, lengths)


def _among_members(result: Tables, by_task: pd.DataFrame) -> pd.DataFrame:
    """A row an operator. Those fused in a task share its figures by their cycles in the cores."""
    positions = {name: position for position, name in enumerate(result.operators.node)}
    by_group = by_task.groupby([result.tasks.node.to_numpy(), result.tasks.fused.to_numpy()]).sum()
    most_parts = max((name.count(", ") + 1 for name in positions), default=1)
    members = [_members(main, fused, positions, most_parts) for main, fused in by_group.index]
    groups = np.repeat(np.arange(len(members)), list(map(len, members)))
    rows = np.concatenate(members)
    weights = result.operators.cycles.to_numpy(float)[rows] / np.bincount(rows)[rows]  # an operator may span groups
    weights = np.where(np.bincount(groups, weights)[groups] > 0, weights, 1)
    weights /= np.bincount(groups, weights)[groups]
    count = len(result.operators)
    return pd.DataFrame({key: np.bincount(rows, by_group[key].to_numpy()[groups] * weights, count) for key in by_group})


def _members(main: str, fused: str, positions: dict[str, int], most_parts: int) -> list[int]:
    """`fused` joins names with commas, and a name may hold some too, so the longest name that fits is taken."""
    found, parts = [], fused.split(", ")
    while parts:
        counts = range(min(most_parts, len(parts)), 0, -1)
        count = next((count for count in counts if ", ".join(parts[:count]) in positions), 1)
        if (name := ", ".join(parts[:count])) in positions:
            found.append(positions[name])
        del parts[:count]
    if not found and main not in positions:
        raise TilegradError(f"A task runs '{main}', which is not among the operators. Analyse the step again.")
    return found or [positions[main]]
