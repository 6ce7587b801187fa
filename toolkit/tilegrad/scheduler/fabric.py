"""Books transfers on channels and memory ports."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from tilegrad.accelerator.records import Accelerator, Channel
from tilegrad.accelerator.topology import Topology
from tilegrad.graph import Phase
from tilegrad.scheduler.records import Buffer, Piece, Transfer
from tilegrad.scheduler.timeline import Timeline, find_bursts, occupy


class Path(NamedTuple):
    route: tuple[Channel, ...]
    bytes_per_cycle: float
    held: tuple[Timeline, ...]  # the channels, and any port that this path fills
    is_scarce: bool  # an on-chip move on it holds up off-chip traffic
    shared_ports: tuple[tuple[Timeline, float], ...]  # faster ports, of which it takes its share of the time


class Fabric:
    def __init__(self, accelerator: Accelerator, scarcity: float) -> None:
        """`scarcity` is the delay worth taking to leave a channel to off-chip memory free for one more cycle."""
        self._scarcity = scarcity
        self.transfers: list[Transfer] = []
        self.memories = {memory.name: memory for memory in (*accelerator.memories, accelerator.offchip)}
        self._accelerator, self._topology = accelerator, Topology(accelerator)
        self._channels: dict[str, Timeline] = defaultdict(Timeline)
        self._ports: dict[tuple[str, bool], Timeline] = defaultdict(Timeline)
        self._paths: dict[tuple[str, str], list[Path]] = {}

    def paths(self, source: str, target: str) -> list[Path]:
        if (source, target) not in self._paths:
            routes = self._topology.routes(source, target)
            self._paths[source, target] = [self._path(source, target, route) for route in routes]
        return self._paths[source, target]

    def bytes_per_cycle(self, source: str, target: str) -> float:
        paths = self.paths(source, target)
        return paths[0].bytes_per_cycle if paths else 0.0

    def port(self, memory: str, writes: bool) -> Timeline:
        return self._ports[memory, writes and not self.memories[memory].single_port]

    def send(
        self,
        source: Piece,
        targets: list[Buffer],
        size_bytes: int,
        earliest: int,
        phase: Phase,
        task: int | None = None,
    ) -> Transfer:
        """Book one transfer. Several targets must share their first route, as on a bus."""
        paths = self.paths(source.buffer.memory, targets[0].memory)
        if len(targets) > 1:
            slowest = min(self.bytes_per_cycle(source.buffer.memory, target.memory) for target in targets)
            paths = [paths[0]._replace(bytes_per_cycle=slowest)]
        path = paths[0]
        if len(paths) > 1:
            path = min(paths, key=lambda each: self._finish_cycle(each, earliest, size_bytes))
        for port, rate in path.shared_ports:
            turn = find_bursts([port], earliest, size_bytes, rate)
            occupy([port], turn)
            earliest = max(turn[0].start_cycle, turn[-1].end_cycle - math.ceil(size_bytes / path.bytes_per_cycle))
        bursts = find_bursts(path.held, earliest, size_bytes, path.bytes_per_cycle)
        occupy(path.held, bursts)
        transfer = Transfer(source, targets, path.route, size_bytes, bursts, phase, task)
        self.transfers.append(transfer)
        for buffer in (source.buffer, *targets):
            buffer.end_cycle = max(buffer.end_cycle, transfer.end_cycle)
        return transfer

    def _finish_cycle(self, path: Path, earliest: int, size_bytes: int) -> float:
        end = find_bursts(path.held, earliest, size_bytes, path.bytes_per_cycle)[-1].end_cycle
        return end + path.is_scarce * self._scarcity * size_bytes / path.bytes_per_cycle

    def by_route(self, source: str, targets: list[Buffer]) -> list[list[Buffer]]:
        """The targets in sets that one transfer reaches, a buffer of each memory."""
        if len(targets) == 1:
            return [targets]
        sets: dict[tuple[str, ...], list[Buffer]] = {}
        for target in targets:
            route = self.paths(source, target.memory)[0].route
            sets.setdefault(tuple(channel.name for channel in route), []).append(target)
        return list(sets.values())

    def _path(self, source: str, target: str, route: tuple[Channel, ...]) -> Path:
        ends = {
            (source, False): self.memories[source].read_bytes_per_cycle,
            (target, True): self.memories[target].write_bytes_per_cycle,
        }
        rate = min(*ends.values(), *(channel.bytes_per_cycle for channel in route))
        contended = [
            (self.port(*end), port_rate) for end, port_rate in ends.items() if self._is_contended(*end, port_rate)
        ]
        held = (*(self._channels[c.name] for c in route), *(port for port, port_rate in contended if port_rate <= rate))
        offchip = self._accelerator.offchip.name
        is_scarce = offchip not in (source, target) and any(offchip in (*c.senders, *c.receivers) for c in route)
        shared_ports = tuple((port, port_rate) for port, port_rate in contended if port_rate > rate)
        sustained = rate * self.memories[source].efficiency * self.memories[target].efficiency
        return Path(route, sustained, held, is_scarce, shared_ports)

    def _is_contended(self, memory: str, writes: bool, port_bytes_per_cycle: float) -> bool:
        """Whether several channels together can ask more of a port than it gives."""
        both = self.memories[memory].single_port
        rates = [
            channel.bytes_per_cycle
            for channel in self._accelerator.channels
            if ((writes or both) and memory in channel.receivers)
            or ((not writes or both) and memory in channel.senders)
        ]
        return len(rates) > 1 and sum(rates) > port_bytes_per_cycle
