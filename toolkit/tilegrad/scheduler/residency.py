"""Where every element is. One that has been made is in a dirty on-chip buffer or off chip, and may have copies."""

from __future__ import annotations

from tilegrad.graph import Phase, Role
from tilegrad.memory.arena import Arena, Placement
from tilegrad.ops.core.regions import Region, intersection, remainder, volume, whole
from tilegrad.scheduler.fabric import Fabric
from tilegrad.scheduler.records import Buffer, Piece
from tilegrad.scheduler.uses import Uses
from tilegrad.tiler import Tiling

_DETOUR_FACTOR = 4  # an on-chip route this much slower than the way through off-chip memory is not taken


class Residency:
    def __init__(self, tiling: Tiling, fabric: Fabric) -> None:
        graph, chip = tiling.graph, tiling.accelerator
        self.tensors, self.fabric, self.offchip_name = tiling.views.tensors, fabric, chip.offchip.name
        self.arenas = {memory.name: Arena(memory.capacity_bytes, memory.alignment_bytes) for memory in chip.memories}
        self.buffers: list[Buffer] = []
        self.offchip: dict[str, Buffer] = {}
        self.results = tiling.views.results
        self.state_of = {new: state for state, new in graph.updates.items()}
        self.group_step, self.last_group_step, self.phase = 0, len(tiling.group_steps) - 1, Phase.FORWARD
        self._made_in = {name: node.phase for node in graph.nodes for name in node.outputs}
        self._onchip: dict[str, dict[str, list[Buffer]]] = {}  # tensor -> memory -> buffers
        self._stored: dict[str, list[tuple[Region, int]]] = {}  # when each region reached off-chip memory
        self._last_read_cycle: dict[str, int] = {}  # off chip
        self._uses = Uses(tiling.group_steps)

    def next_use(self, tensor: str, region: Region | None = None) -> int | None:
        """How many group steps after this one a tensor, or a region of it, is next read."""
        return self._uses.distance(tensor, region, self.group_step)

    def is_spent(self, tensor: str) -> bool:
        """Whether this group step is the last to need an intermediate."""
        return tensor in self._made_in and tensor not in self.results and not self.next_use(tensor)

    def hand_over(self, old: Buffer, tensor: str) -> Buffer:
        """A buffer for `tensor` in the place of one whose last reader writes over it."""
        old.handed_over = True
        if old.memory == self.offchip_name:
            new = self.offchip_buffer(tensor)
        else:
            new = self.new_buffer(tensor, self.tensors[tensor].role, old.region, old.memory, old.size_bytes)
            self._onchip[old.tensor][old.memory].remove(old)
            self.release(old)
            self.occupy(new, old.offset_bytes)
        new.inherits, new.ready_cycle = old, old.ready_cycle
        return new

    def size_bytes(self, tensor: str, region: Region) -> int:
        return volume(region) * self.tensors[tensor].dtype.itemsize

    def cover(self, tensor: str, region: Region, memory: str) -> list[Piece]:
        """The nearest pieces that make up a region: in `memory`, elsewhere on chip, then off chip."""
        pieces, missing = [], [region]
        held = self._onchip.get(tensor, {})
        remote = (each for name, buffers in held.items() if name != memory for each in buffers if not each.replica)
        for source in (held.get(memory, ()), remote):
            for buffer in source:
                assert buffer.region is not None
                if intersection(region, buffer.region) is None or not self._is_near(buffer, memory):
                    continue
                left = []
                for part in missing:
                    if (common := intersection(part, buffer.region)) is None:
                        left.append(part)
                    else:
                        pieces.append(Piece(buffer, tensor, common))
                        left += remainder(part, common)
                if not (missing := left):
                    return pieces
        return pieces + [Piece(self.offchip_buffer(tensor), tensor, part) for part in missing]

    def _is_near(self, buffer: Buffer, memory: str) -> bool:
        """Whether to fetch from this buffer. If not, its contents are sent off chip, to be fetched from there."""
        if buffer.memory == memory:
            return True
        rate = self.fabric.bytes_per_cycle
        if rate(buffer.memory, memory) * _DETOUR_FACTOR >= rate(self.offchip_name, memory):
            return True
        self.write_back(buffer)
        return False

    def ready_cycle(self, piece: Piece) -> int:
        if piece.buffer.memory != self.offchip_name:
            return piece.buffer.ready_cycle
        stored = self._stored.get(piece.tensor, ())
        return max((cycle for region, cycle in stored if intersection(region, piece.region) is not None), default=0)

    def offchip_buffer(self, name: str) -> Buffer:
        """A tensor's place off chip. A state's new value has the state's."""
        name = self.state_of.get(name, name)
        if name not in self.offchip:
            tensor = self.tensors[name]
            self.offchip[name] = self.new_buffer(
                name, tensor.role, whole(tensor.shape), self.offchip_name, tensor.size_bytes
            )
        return self.offchip[name]

    def new_buffer(self, tensor: str, role: Role, region: Region | None, memory: str, size_bytes: int) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), tensor, role, region, memory, size_bytes))
        return self.buffers[-1]

    def writable_cycle(self, tensor: str) -> int:
        """When a tensor may be written off chip: after the last read of the state that it replaces."""
        return self._last_read_cycle.get(self.state_of.get(tensor, ""), 0)

    def note_read(self, piece: Piece, end_cycle: int) -> None:
        piece.buffer.end_cycle = max(piece.buffer.end_cycle, end_cycle)
        if piece.buffer.memory == self.offchip_name:
            self._last_read_cycle[piece.tensor] = max(self._last_read_cycle.get(piece.tensor, 0), end_cycle)

    def note_store(self, piece: Piece, start_cycle: int, end_cycle: int) -> None:
        buffer = self.offchip_buffer(piece.tensor)
        if piece.tensor not in self.state_of:
            buffer.start_cycle = min(buffer.start_cycle, start_cycle) if piece.tensor in self._stored else start_cycle
        buffer.end_cycle = max(buffer.end_cycle, end_cycle)
        self._stored.setdefault(piece.tensor, []).append((piece.region, end_cycle))

    def write_back(self, buffer: Buffer) -> None:
        if buffer.dirty:
            assert buffer.region is not None
            piece = Piece(buffer, buffer.tensor, buffer.region)
            earliest = max(buffer.ready_cycle, self.writable_cycle(buffer.tensor))
            phase = self._made_in.get(buffer.tensor, self.phase)
            sent = self.fabric.send(piece, [self.offchip_buffer(buffer.tensor)], buffer.size_bytes, earliest, phase)
            self.note_store(piece, sent.start_cycle, sent.end_cycle)
            buffer.dirty = False

    def eviction_cost(self, buffer: Buffer) -> float:
        """The traffic that evicting causes, discounted by how far off the next use is (Belady's rule, by size)."""
        trips = 2.0 if buffer.dirty else 0.25 if buffer.replica else 1.0
        return buffer.size_bytes * trips / (self.next_use(buffer.tensor, buffer.region) or 1)

    def clear(self, placements: list[Placement]) -> None:
        for placement in placements:
            for victim in placement.victims:
                self.evict(self.buffers[victim])

    def evict(self, buffer: Buffer) -> None:
        self.write_back(buffer)
        self._onchip[buffer.tensor][buffer.memory].remove(buffer)
        self.release(buffer)

    def occupy(self, buffer: Buffer, offset_bytes: int) -> None:
        """Give a buffer its address. It starts when that is free, until a first use says otherwise."""
        buffer.offset_bytes = offset_bytes
        free_cycle = self.arenas[buffer.memory].take(offset_bytes, buffer.size_bytes, buffer.number)
        buffer.start_cycle = buffer.end_cycle = free_cycle
        if buffer.region is not None:
            self._onchip.setdefault(buffer.tensor, {}).setdefault(buffer.memory, []).append(buffer)

    def release(self, buffer: Buffer) -> None:
        self.arenas[buffer.memory].release(buffer.offset_bytes, buffer.end_cycle)

    def retire(self, tensors: list[str]) -> None:
        """Free what this group step was the last to need."""
        for tensor in tensors:
            if not self._uses.pass_by(tensor, self.group_step):
                for buffers in self._onchip.pop(tensor, {}).values():
                    for buffer in buffers:
                        self.release(buffer)
            elif self._uses.is_in_parts(tensor):
                for buffers in self._onchip.get(tensor, {}).values():
                    for buffer in [each for each in buffers if not self.next_use(tensor, each.region)]:
                        buffers.remove(buffer)
                        self.release(buffer)
