"""Carries out a group step's plan: takes its buffers, books its transfers and times its tasks."""

from __future__ import annotations

import math

from tilegrad.accelerator.records import Slot, ThreadBlocks
from tilegrad.cost import home_levels, home_slots
from tilegrad.cost.gpu import kernel_kind
from tilegrad.graph import Role
from tilegrad.ops.core.regions import volume
from tilegrad.scheduler.planning import GroupStepPlanner, Plan
from tilegrad.scheduler.records import Buffer, Piece, Task, Transfer
from tilegrad.scheduler.timeline import find_bursts, occupy
from tilegrad.tiler import Tiling
from tilegrad.tiler.blocking import member_costs


class GroupStepRun:
    """Without streams each task starts when it can. With them the tasks start together and share the links: a task
    computes once its first sub-tile is in, cannot finish before its last is, and ends when its last result is out."""

    def __init__(self, tiling: Tiling, planner: GroupStepPlanner, plan: Plan, shared_memories: set[str]) -> None:
        self.tiling, self.planner, self.plan, self.shared_memories = tiling, planner, plan, shared_memories
        self.residency, self.fabric = planner.residency, planner.residency.fabric
        self.group, self.reads = planner.group_step.group, len(planner.pattern.reads)
        self.phases = [self.group.nodes[operand.member].phase for operand in planner.operands]
        self.tasks = [
            Task(
                self.group,
                tile,
                plan.blocking,
                member_costs(
                    planner.pattern, tuple(map(len, tile.box)), plan.blocking.block, planner.core_set.datapath
                ),
                reads=local,
            )
            for tile, local in zip(planner.group_step.tiles, planner.local, strict=True)
        ]
        self.kept: dict[tuple[str, int, int], Buffer] = {}  # by memory, operand, and fetch or tile position
        self.stream_bytes = [[0, 0] for _ in self.tasks]  # in, out
        self.launch_cycles = round(planner.core_set.datapath.launch_cycles)

    def run(self, earliest_cycles: list[int]) -> list[Task]:
        self._take_buffers()
        self._work_in_place()
        self._load_kept_inputs()
        for task, earliest in zip(self.tasks, earliest_cycles, strict=True):
            self._attach_writes(task)
            ready = [self.residency.ready_cycle(piece) for pieces in task.reads for piece in pieces]
            space = [buffer.start_cycle for buffer in task.staging] + [self._writable(piece) for piece in task.writes]
            task.start_cycle = max([earliest, *ready, *space])
        arrivals = self._stream_inputs()
        for position, task in enumerate(self.tasks):
            self._finish(position, task, *arrivals[position])
        self._settle()
        return self.tasks

    def _take_buffers(self) -> None:
        residency, planner = self.residency, self.planner
        staging_offsets = {}
        for memory, places in self.plan.places.items():
            residency.clear([placement for _, placement in places])
            for key, placement in places:
                if key is None:
                    staging_offsets[memory] = placement.offset_bytes
                    continue
                at, number = key
                is_read = at < self.reads
                name, region = (
                    planner.fetches[at][number].piece[1:]
                    if is_read
                    else planner.group_step.tiles[number].writes[at - self.reads]
                )
                buffer = residency.new_buffer(
                    name, residency.tensors[name].role, region, memory, residency.size_bytes(name, region)
                )
                residency.occupy(buffer, placement.offset_bytes)
                self.kept[memory, at, number] = buffer
        for task, homes in zip(self.tasks, planner.homes, strict=True):
            for staging in self.plan.blocking.staging:
                node, memory = self.group.nodes[staging.operand.member], homes[staging.operand.slot]
                name = (*node.inputs, *node.outputs)[staging.operand.position]
                task.staging.append(residency.new_buffer(name, Role.SCRATCH, None, memory, staging.size_bytes))
                residency.occupy(task.staging[-1], staging_offsets[memory])
                staging_offsets[memory] += staging.size_bytes

    def _work_in_place(self) -> None:
        """A result takes the place of a spent input, on chip or off. The task then reads and writes the new buffer."""
        residency, planner = self.residency, self.planner
        for write, read in planner.overwritable.items():
            at, name, old = self.reads + write, self.group.writes[write], residency.offchip.get(self.group.reads[read])
            if write in planner.in_place:
                for position, task in enumerate(self.tasks):
                    (piece,) = task.reads[read]
                    new = self.kept[piece.buffer.memory, at, position] = residency.hand_over(piece.buffer, name)
                    task.reads[read] = [piece._replace(buffer=new)]
            elif old and not self.plan.kept[at] and not self.plan.kept[read] and name not in residency.state_of:
                new = residency.hand_over(old, name)
                planner.fetches[read] = [
                    fetch._replace(piece=fetch.piece._replace(buffer=new)) if fetch.piece.buffer is old else fetch
                    for fetch in planner.fetches[read]
                ]

    def _load_kept_inputs(self) -> None:
        residency = self.residency
        for at, fetches in enumerate(self.planner.fetches):
            for number, (piece, positions) in enumerate(fetches):
                if not self.plan.kept[at]:
                    for position in positions:
                        self.tasks[position].reads[at].append(piece)
                    continue
                copies = [self.kept[self.planner.memory(position, at), at, number] for position in positions]
                for position, copy in zip(positions, copies, strict=True):
                    self.tasks[position].reads[at].append(piece._replace(buffer=copy))
                    copy.replica = copy is not copies[0] or piece.buffer.memory != residency.offchip_name
                for targets in self.fabric.by_route(piece.buffer.memory, list(dict.fromkeys(copies))):
                    earliest = max(residency.ready_cycle(piece), *(target.start_cycle for target in targets))
                    sent = self.fabric.send(piece, targets, targets[0].size_bytes, earliest, self.phases[at])
                    residency.note_read(piece, sent.end_cycle)
                    for target in targets:
                        target.start_cycle, target.ready_cycle = sent.start_cycle, sent.end_cycle

    def _attach_writes(self, task: Task) -> None:
        position = task.tile.task - self.tasks[0].tile.task
        for at, (name, region) in enumerate(task.tile.writes, self.reads):
            kept = self.kept.get((self.planner.memory(position, at), at, position))
            task.writes.append(Piece(kept or self.residency.offchip_buffer(name), name, region))

    def _writable(self, piece: Piece) -> int:
        if piece.buffer.inherits is not None:
            return piece.buffer.inherits.end_cycle
        offchip = piece.buffer.memory == self.residency.offchip_name
        return self.residency.writable_cycle(piece.tensor) if offchip else piece.buffer.start_cycle

    def _staging_of(self, task: Task, at: int) -> Buffer:
        """The streamed operands have the first staging buffers, in order."""
        return task.staging[self.plan.kept[:at].count(False)]

    def _stream_inputs(self) -> list[tuple[float, int]]:
        """For each task, how long the group step's first sub-tiles take to arrive, and when its own last byte does."""
        streamed = [at for at in range(self.reads) if not self.plan.kept[at]]
        if not streamed:
            return [(0, 0)] * len(self.tasks)
        start = max(task.start_cycle for task in self.tasks) + self.launch_cycles
        sent: list[Transfer] = []
        ends = [0] * len(self.tasks)
        lead_cycles: dict[str, float] = {}
        for at in streamed:
            passes = self._passes(at)
            for piece, positions in self.planner.fetches[at]:
                size = max(1, math.ceil(self.residency.size_bytes(piece.tensor, piece.region) * passes))
                # Tiles behind one memory read a sub-tile that they share from one staging buffer.
                owners = {self.planner.memory(position, at): position for position in reversed(positions)}
                position_of = {
                    self._staging_of(self.tasks[position], at): position for position in sorted(owners.values())
                }
                for targets in self.fabric.by_route(piece.buffer.memory, list(position_of)):
                    owner = position_of[targets[0]]
                    sent.append(
                        self.fabric.send(piece, targets, size, start, self.phases[at], self.tasks[owner].tile.task)
                    )
                    busy = sum(burst.end_cycle - burst.start_cycle for burst in sent[-1].bursts)
                    link = sent[-1].route[0].name
                    lead_cycles[link] = lead_cycles.get(link, 0) + busy / self.plan.blocking.fetches[at]
                    for target in targets:
                        self.stream_bytes[position_of[target]][0] += size
                    reached = {target.memory for target in targets}
                    for position in positions:
                        if self.planner.memory(position, at) in reached:
                            ends[position] = max(ends[position], sent[-1].end_cycle)
        start = min(transfer.start_cycle for transfer in sent)
        for task in self.tasks:
            task.start_cycle = start - self.launch_cycles
        return [(max(lead_cycles.values()), end) for end in ends]

    def _passes(self, at: int) -> float:
        """How often a streamed input crosses the link. A view that shows an element twice may fetch it twice."""
        blocking, pattern, tile = self.plan.blocking, self.planner.pattern, self.tasks[0].tile
        name, read = self.group.reads[at], pattern.reads[at]
        if read.is_lookup:
            return blocking.passes[at]
        passes = max(1.0, blocking.passes[at])
        views = self.tiling.views
        stored = sum(volume(region) for _, region in tile.reads[at])
        if (
            name in views.nodes
            and blocking.fetches[at] > 1
            and 0 < stored < (shown := volume(pattern.region(read, tile.box)))
        ):
            first = tuple(span[:size] for span, size in zip(tile.box, blocking.block, strict=True))
            each = sum(volume(region) for _, region in views.resolve(name, pattern.region(read, first)))
            passes = max(passes, min(each * blocking.fetches[at], shown * passes) / stored)
        return passes

    def _finish(self, position: int, task: Task, lead_cycles: float, last_arrival: int) -> None:
        blocking = self.plan.blocking
        stores = [(at, piece) for at, piece in enumerate(task.writes, self.reads) if not self.plan.kept[at]]
        self.stream_bytes[position][1] = sum(
            self.residency.size_bytes(piece.tensor, piece.region) for _, piece in stores
        )
        cycles = sum(cost.cycles for cost in task.costs)
        if blocks := self.planner.core_set.datapath.thread_blocks:
            self._finish_kernel(task, cycles, last_arrival, stores, blocks)
            return
        begin = task.start_cycle + self.launch_cycles + math.ceil(lead_cycles)
        done = max(
            begin + max(1, math.ceil(cycles)),
            last_arrival + math.ceil(cycles / blocking.steps),
            self._ports_done(position, task, begin),
        )
        task.end_cycle = done
        for at, piece in stores:
            size, count = self.residency.size_bytes(piece.tensor, piece.region), blocking.fetches[at]
            source = self._staging_of(task, at)
            duration = size / self.fabric.bytes_per_cycle(source.memory, piece.buffer.memory)
            # As late as the group step's results allow, which leaves the earlier link time to loads.
            earliest = max(begin + cycles / count, done - duration * (1 - 1 / count) * len(stores))
            sent = self.fabric.send(
                piece._replace(buffer=source), [piece.buffer], size, int(earliest), self.phases[at], task.tile.task
            )
            task.end_cycle = max(task.end_cycle, sent.end_cycle, done + int(duration / count))

    def _finish_kernel(
        self, task: Task, cycles: float, last_arrival: int, stores: list[tuple[int, Piece]], blocks: ThreadBlocks
    ) -> None:
        """Thread blocks are small and out of step, so the kernel takes the longer of its arithmetic and its traffic."""
        begin = task.start_cycle + self.launch_cycles
        sends = []
        store_cycles = 0.0
        for at, piece in stores:
            size, source = self.residency.size_bytes(piece.tensor, piece.region), self._staging_of(task, at)
            store_cycles += size / self.fabric.bytes_per_cycle(source.memory, piece.buffer.memory)
            sends.append((piece._replace(buffer=source), [piece.buffer], size, self.phases[at]))
        traffic_cycles = max(0, last_arrival - begin) + store_cycles
        main = self.planner.pattern.members[self.planner.pattern.main]
        traffic_cycles /= dict(blocks.bandwidth_share).get(kernel_kind(main.family, main.nest), 1.0)
        task.end_cycle = begin + max(1, math.ceil(max(cycles, traffic_cycles)))
        earliest = max(begin, int(task.end_cycle - store_cycles))
        for source_piece, targets, size, phase in sends:
            sent = self.fabric.send(source_piece, targets, size, earliest, phase, task.tile.task)
            task.end_cycle = max(task.end_cycle, sent.end_cycle)

    def _ports_done(self, position: int, task: Task, begin: int) -> int:
        """When the home memories' ports have served the task and its streams, in turn with other cores."""
        core, levels = self.tiling.accelerator.cores[task.tile.core], home_levels(self.planner.core_set.datapath)
        loaded_bytes, stored_bytes = self.stream_bytes[position]
        demand: dict[tuple[str, bool], float] = {}
        for memory, slot in home_slots(core).items():
            level, ports = levels[slot], self.fabric.memories[memory]
            read = sum(cost.read_bytes[level] for cost in task.costs)
            read += stored_bytes if memory == core.homes[Slot.OUTPUT] else 0
            written = sum(cost.write_bytes[level] for cost in task.costs)
            written += loaded_bytes if slot is Slot.FIRST else 0
            demand[memory, False] = read / ports.read_bytes_per_cycle
            key = (memory, not ports.single_port)
            demand[key] = demand.get(key, 0) + written / ports.write_bytes_per_cycle
        done = begin
        for (memory, writes), cycles in demand.items():
            if memory in self.shared_memories and cycles >= 1:
                port = self.fabric.port(memory, writes)
                turns = find_bursts([port], begin, int(cycles), 1)
                occupy([port], turns)
                done = max(done, turns[-1].end_cycle)
            else:
                done = max(done, begin + int(cycles))
        return done

    def _settle(self) -> None:
        residency = self.residency
        for task in self.tasks:
            for pieces in task.reads:
                for piece in pieces:
                    residency.note_read(piece, task.end_cycle)
            for buffer in task.staging:
                buffer.start_cycle, buffer.end_cycle = task.start_cycle, task.end_cycle
                residency.release(buffer)
            for piece in task.writes:
                buffer = piece.buffer
                if buffer.memory == residency.offchip_name:
                    residency.note_store(piece, task.start_cycle, task.end_cycle)
                else:
                    buffer.start_cycle, buffer.dirty = task.start_cycle, True
                    buffer.ready_cycle = buffer.end_cycle = task.end_cycle
        for task in self.tasks:
            for piece in task.writes:
                if piece.buffer.inherits is not None:
                    piece.buffer.inherits.end_cycle = piece.buffer.start_cycle
                if piece.tensor in residency.results:
                    residency.write_back(piece.buffer)
        read = [name for task in self.tasks for parts in task.tile.reads for name, _ in parts]
        residency.retire(list(dict.fromkeys([*read, *self.group.writes])))
