"""Turns a schedule into a result's summary and tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import pandas as pd

from tilegrad.accelerator.records import Core
from tilegrad.cost import Cost, peak_macs_per_cycle
from tilegrad.graph import Graph, Phase, Role
from tilegrad.ops import Family
from tilegrad.ops.core.regions import describe
from tilegrad.results.modules import UNNAMED, graph_modules
from tilegrad.results.rates import chip_macs_per_cycle, offchip_bytes_per_cycle, port_columns
from tilegrad.results.tables import COLUMNS, Tables, column_dtype
from tilegrad.results.throughput import rates
from tilegrad.scheduler import Buffer, Schedule, Task
from tilegrad.search.energy import burst_joules, energy_by_component
from tilegrad.tiler import Tiling
from tilegrad.tiler.records import box_text, fused_names, tile_macs

Row = tuple[Any, ...]


def tabulate(schedule: Schedule, step: Graph) -> Tables:
    """`step` is the graph that was asked about: its micro-batches are not unrolled."""
    tiling, chip = schedule.tiling, schedule.tiling.accelerator
    operators = _operator_rows(schedule)
    tops: dict[str, int] = defaultdict(int)
    for buffer in schedule.buffers:
        tops[buffer.memory] = max(tops[buffer.memory], buffer.offset_bytes + buffer.size_bytes)
    rows: dict[str, Sequence[Row]] = {
        "operators": list(map(attrgetter(*COLUMNS["operators"]), operators)),
        "tasks": [_task_row(task, chip.cores[task.tile.core]) for task in schedule.tasks],
        "dependencies": [(maker, task.tile.task) for task in schedule.tasks for maker in task.tile.producers],
        "transfers": list(_transfer_rows(schedule)),
        "buffers": list(map(_buffer_row, schedule.buffers)),
        "memories": [
            (m.name, m.capacity_bytes, tops[m.name], m is chip.offchip) for m in (*chip.memories, chip.offchip)
        ],
        "channels": [(channel.name, channel.bytes_per_cycle) for channel in chip.channels],
        "accesses": [row for task in schedule.tasks for row in _access_rows(task)],
        "energy": [(*key, joules) for key, joules in energy_by_component(schedule).items()],
    }
    graph, peak_bytes = tiling.graph, schedule.peak_bytes
    summary: dict[str, Any] = {
        "latency_cycles": schedule.latency_cycles,
        "latency_s": schedule.latency_cycles / chip.clock_hz,
        "energy_j": float(sum(row[-1] for row in rows["energy"])),
        "lower_bound_cycles": tiling.lower_bound_cycles,
        "macs": sum(row.macs for row in operators),
        "parameters": graph.count(graph.parameters),
        "trainable_parameters": graph.count(graph.trainable),
        "offchip_bytes": schedule.offchip_bytes,
        "peak_memory_bytes": peak_bytes,
        "fits": peak_bytes <= chip.offchip.capacity_bytes,
        "saved_for_backward_bytes": _saved_for_backward_bytes(tiling),
        "clock_hz": chip.clock_hz,
        "offchip_capacity_bytes": chip.offchip.capacity_bytes,
        "peak_macs_per_cycle": chip_macs_per_cycle(schedule),
        "offchip_bytes_per_cycle": offchip_bytes_per_cycle(chip),
    }
    tables: dict[str, Any] = {name: _frame(name, each) for name, each in rows.items()}
    tables["memories"] = tables["memories"].assign(**port_columns(schedule))
    stalls = [sum(cost.cycles - cost.compute_cycles for cost in task.costs) for task in schedule.tasks]
    tables["tasks"]["stall_cycles"] = pd.Series(stalls, dtype="float64")
    numbers = {group: number for number, group in enumerate(dict.fromkeys(task.group for task in schedule.tasks))}
    tables["tasks"]["group_number"] = pd.Series([numbers[task.group] for task in schedule.tasks], dtype="int64")
    _add_details(tables, schedule)
    summary |= rates(summary, tables["operators"], step)
    notes = (*graph.notes, *chip.notes, *tiling.notes)
    return Tables(
        graph.name, chip.name, summary, notes=notes, removed=graph.removed, schedule=schedule, step=step, **tables
    )


def _add_details(tables: dict[str, pd.DataFrame], schedule: Schedule) -> None:
    """The columns that let `breakdown` and `explain` account for all time and energy."""
    chip, tasks = schedule.tiling.accelerator, schedule.tasks
    launches = [round(chip.cores[task.tile.core].datapath.launch_cycles) for task in tasks]
    tables["tasks"]["launch_cycles"] = pd.Series(launches, dtype="int64")
    tables["tasks"]["vector_cycles"] = pd.Series(map(_vector_cycles, tasks), dtype="float64")
    tables["transfers"]["energy_j"] = pd.Series(burst_joules(schedule), dtype="float64")
    of_node, of_tensor = graph_modules(schedule.tiling.graph)
    tables["operators"]["module"] = tables["operators"].node.map(of_node).astype("str")
    tables["buffers"]["module"] = pd.Series(
        [of_tensor.get(each.tensor, UNNAMED) for each in schedule.buffers], dtype="str"
    )


def _vector_cycles(task: Task) -> float:
    return sum(cost.compute_cycles for cost in task.costs if cost.on_lanes)


def _saved_for_backward_bytes(tiling: Tiling) -> int:
    """The forward results and data inputs that a later phase reads, each stored tensor once."""
    graph, views = tiling.graph, tiling.views
    tasks = [node for node in graph.nodes if node.outputs[0] not in views.nodes]
    forward = {*graph.inputs, *(name for node in tasks if node.phase is Phase.FORWARD for name in node.outputs)}
    later = (node for node in tasks if node.phase in (Phase.BACKWARD, Phase.RECOMPUTE))
    saved = [
        graph.tensors[name]
        for name in forward & {r for node in later for name in node.inputs for r in views.stored(name)}
    ]
    return sum(tensor.size_bytes for tensor in saved if tensor.role not in (Role.PARAMETER, Role.FROZEN))


def _frame(table: str, rows: Sequence[Row]) -> pd.DataFrame:
    columns = COLUMNS[table]
    values = list(zip(*rows, strict=True)) or [()] * len(columns)
    return pd.DataFrame(
        {column: pd.Series(each, dtype=column_dtype(column)) for column, each in zip(columns, values, strict=True)}
    )


def _joules(cost: Cost) -> float:
    return cost.compute_energy_j + sum(cost.level_energy_j)


@dataclass(slots=True)
class _OperatorRow:
    node: str
    op_type: str
    phase: str
    group: str
    macs: int = 0
    cycles: float = 0.0
    energy_j: float = 0.0


def _operator_rows(schedule: Schedule) -> list[_OperatorRow]:
    """An operator's MACs come from its whole nest and a task's from its box, so the audit can compare the two."""
    tiling = schedule.tiling
    rows: dict[str, _OperatorRow] = {}
    for node in tiling.graph.nodes:
        if node.source not in rows or node.outputs[0] not in tiling.views.nodes:
            rows[node.source] = _OperatorRow(node.source, node.op_type, node.phase.value, group=node.source)
    for group in dict.fromkeys(group_step.group for group_step in tiling.group_steps):
        for member, node in enumerate(group.nodes):
            row, macs = rows[node.source], group.pattern.member_macs(member, group.pattern.box)
            if macs or not row.macs:
                row.group = group.main.source
            row.macs += macs
    for task in schedule.tasks:
        for node, cost in zip(task.group.nodes, task.costs, strict=True):
            rows[node.source].cycles += cost.cycles
            rows[node.source].energy_j += _joules(cost)
    return list(rows.values())


def _task_row(task: Task, core: Core) -> Row:
    group, box, costs = task.group, task.tile.box, task.costs
    pattern, main = group.pattern, group.main
    types = (member.data_type for member in pattern.members if member.family is Family.PRODUCT)
    return (
        task.tile.task, main.source, main.op_type, main.phase.value, core.name, task.start_cycle, task.end_cycle,
        tile_macs(pattern, box), fused_names(group), box_text(pattern, box), task.blocking.steps,
        costs[pattern.main].loop_nest, sum(cost.compute_cycles for cost in costs), sum(map(_joules, costs)),
        max((peak_macs_per_cycle(core.datapath, each) for each in types), default=0),
    )  # fmt: skip


def _buffer_row(buffer: Buffer) -> Row:
    place = (buffer.memory, buffer.offset_bytes, buffer.size_bytes, buffer.start_cycle, buffer.end_cycle)
    region = "staging" if buffer.region is None else describe(buffer.region)
    return (buffer.number, buffer.tensor, buffer.role.value, *place, region)


def _transfer_rows(schedule: Schedule) -> Iterator[Row]:
    offchip = schedule.tiling.accelerator.offchip.name
    for number, transfer in enumerate(schedule.transfers):
        source, first = transfer.source.buffer, transfer.targets[0]
        kind = "load" if source.memory == offchip else "store" if first.memory == offchip else "move"
        ends = (source.memory, ", ".join(target.memory for target in transfer.targets), transfer.phase.value, kind)
        owner = (transfer.task is not None, -1 if transfer.task is None else transfer.task, source.number, first.number)
        for hop, channel in enumerate(transfer.route):
            for start, end, size in transfer.bursts:
                yield (number, transfer.source.tensor, channel.name, size, start, end, *ends, hop, *owner)


def _access_rows(task: Task) -> Iterator[Row]:
    used = [(piece.buffer.number, False) for pieces in task.reads for piece in pieces]
    used += [(buffer.number, True) for buffer in (*(piece.buffer for piece in task.writes), *task.staging)]
    return ((task.tile.task, *access) for access in dict.fromkeys(used))
