"""A finished schedule. The scheduler fills these in as it goes; afterwards they do not change."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tilegrad.accelerator.records import Channel
from tilegrad.cost import Cost
from tilegrad.graph import Phase, Role
from tilegrad.ops.core.regions import Region
from tilegrad.tiler import Group, Tile, Tiling
from tilegrad.tiler.blocking import Blocking


@dataclass(slots=True, eq=False)
class Buffer:
    """A region of a tensor, row-major, at one place in one memory. Off chip the region is the whole tensor."""

    number: int
    tensor: str
    role: Role
    region: Region | None  # None for staging
    memory: str
    size_bytes: int
    offset_bytes: int = 0
    start_cycle: int = 0
    end_cycle: int = 0
    ready_cycle: int = 0  # when it is filled
    dirty: bool = False  # it holds the only copy
    replica: bool = False  # another on-chip buffer holds the same elements
    handed_over: bool = False  # its last reader writes a result over it, in place
    inherits: Buffer | None = None  # the buffer whose place it took that way


class Piece(NamedTuple):
    """A region of a tensor, and a buffer that holds it."""

    buffer: Buffer
    tensor: str
    region: Region


class Burst(NamedTuple):
    start_cycle: int
    end_cycle: int
    size_bytes: int


@dataclass(slots=True, eq=False)
class Transfer:
    """A copy of a piece to one or more buffers. It holds every channel of its route at once, in each burst.

    A streamed transfer is the sum of the copies that the sub-tile loop of `task` makes for one piece.
    """

    source: Piece
    targets: list[Buffer]
    route: tuple[Channel, ...]
    size_bytes: int
    bursts: list[Burst]
    phase: Phase
    task: int | None = None

    @property
    def start_cycle(self) -> int:
        return self.bursts[0].start_cycle

    @property
    def end_cycle(self) -> int:
        return self.bursts[-1].end_cycle


@dataclass(slots=True, eq=False)
class Task:
    group: Group
    tile: Tile
    blocking: Blocking
    costs: tuple[Cost, ...]  # for each member
    reads: list[list[Piece]] = field(default_factory=list)  # for each of the group's reads
    writes: list[Piece] = field(default_factory=list)
    staging: list[Buffer] = field(default_factory=list)  # for each of `blocking.staging`
    start_cycle: int = 0
    end_cycle: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    tiling: Tiling
    tasks: list[Task]
    transfers: list[Transfer]
    buffers: list[Buffer]
    latency_cycles: int

    @cached_property
    def peak_bytes(self) -> int:
        """The height of the off-chip arena."""
        offchip = self.tiling.accelerator.offchip.name
        return max((each.offset_bytes + each.size_bytes for each in self.buffers if each.memory == offchip), default=0)

    @property
    def offchip_bytes(self) -> int:
        """Read from plus written to off-chip memory."""
        offchip = self.tiling.accelerator.offchip.name
        return sum(t.size_bytes for t in self.transfers if offchip in (t.source.buffer.memory, t.targets[0].memory))
