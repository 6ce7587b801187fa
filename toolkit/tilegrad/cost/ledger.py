"""Bytes, port cycles and energy, added up for every candidate at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilegrad.accelerator.records import Flow, Slot
from tilegrad.cost.loops import Floats, fastest_then_leanest
from tilegrad.cost.machine import Machine
from tilegrad.cost.records import Cost


class Ledger:
    def __init__(self, machine: Machine, candidates: int, unit_share: Floats | float = 1.0) -> None:
        """`unit_share` is the busiest unit's part of the work; units have their own inner levels but share homes."""
        levels = machine.datapath.levels
        self._machine = machine
        self._unit_share = unit_share
        self._read_bytes = np.zeros((len(levels), candidates))
        self._write_bytes = np.zeros((len(levels), candidates))
        self._port_cycles = np.zeros((machine.port_count, candidates))
        self._waiting_cycles = np.zeros(candidates)

    def add(self, level: int, slot: Slot, flow: Flow, accesses: Any, size_bytes: Any, instances: Any = 1.0) -> None:
        """Each of a level's `instances` makes `accesses` of `size_bytes`. Amounts are numbers or arrays."""
        access = self._machine.accesses.get((level, slot, flow))
        if access:
            size_bytes = np.maximum(size_bytes, access.granule_bytes * (size_bytes > 0))
        moved_bytes = accesses * size_bytes
        totals = self._read_bytes if flow in (Flow.TO_BELOW, Flow.TO_ABOVE) else self._write_bytes
        totals[level] += moved_bytes * instances
        if access:
            share = 1.0 if level == self._machine.homes[slot] else self._unit_share
            self._port_cycles[access.port] += moved_bytes * (share / access.bytes_per_cycle)

    def wait_for_sums(self, level: int, drains: Any, size_bytes: Any) -> None:
        """The array stands still while its sums drain into a level, but for the step that the next ones take."""
        if access := self._machine.accesses.get((level, Slot.OUTPUT, Flow.FROM_BELOW)):
            each_cycles = np.maximum(size_bytes / access.bytes_per_cycle - 1 / self._machine.rate, 0)
            self._waiting_cycles += drains * each_cycles * self._unit_share

    def _energy_j(self) -> Floats:
        levels = self._machine.datapath.levels
        read = np.array([[level.read_j_per_byte] for level in levels])
        write = np.array([[level.write_j_per_byte] for level in levels])
        return np.asarray(read * self._read_bytes + write * self._write_bytes)

    def best(self, busy_cycles: Floats) -> int:
        """The candidate with the fewest cycles, then the least energy, then the first."""
        cycles = np.maximum(busy_cycles + self._waiting_cycles, self._port_cycles.max(axis=0, initial=0))
        return int(fastest_then_leanest(cycles, self._energy_j().sum(axis=0)).argmin())

    def cost(
        self, candidate: int, busy_cycles: float, compute_cycles: float, energy_j: float, utilisation: float, nest: str
    ) -> Cost:
        """Transfers overlap the arithmetic, so the slowest of the ports and the array sets the time."""
        waiting_cycles = float(self._waiting_cycles[candidate])
        return Cost(
            cycles=max([busy_cycles + waiting_cycles, *self._port_cycles[:, candidate].tolist()]),
            compute_cycles=compute_cycles,
            compute_energy_j=energy_j,
            level_energy_j=tuple(self._energy_j()[:, candidate].tolist()),
            read_bytes=tuple(self._read_bytes[:, candidate].tolist()),
            write_bytes=tuple(self._write_bytes[:, candidate].tolist()),
            utilisation=utilisation,
            loop_nest=nest,
        )
