"""One Stream core or ZigZag file, as levels, a datapath and memories."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilegrad.accelerator.assembly import LOOPS, MAX_MACS_PER_CYCLE, READS, WORK, flows_of, home_level, spans_core
from tilegrad.accelerator.records import Datapath, Flow, Level, Memory, Port, Slot
from tilegrad.accelerator.stream.schema import OPERANDS, TYPE_BITS, PeerCoreSpec, PortSpec
from tilegrad.errors import listing, nearest
from tilegrad.files.schema import Document, Where, fold, validate
from tilegrad.ops import LOWERINGS, Family

PICO = 1e-12

# Words in Stream's operator types that tell the family. All other types are element-wise.
_FAMILY_WORDS = {
    Family.PRODUCT: ("conv", "gemm", "matmul", "einsum"),
    Family.POOL: ("pool",),
    Family.REDUCTION: ("reduce", "softmax", "norm"),
}


class StreamCore:
    """A checked core file. What a user should know about its reading is added to `notes`."""

    def __init__(self, document: Document, notes: list[str]) -> None:
        self.document = document
        self.notes = notes
        if isinstance(document.data, Mapping) and fold(document.get("type")).startswith("aie"):
            raise document.error(
                ("type",), "aie2 cores are not supported. Describe the core by its array and memories."
            )
        self.spec = validate(document, PeerCoreSpec)
        self.label = document.path.name if document.path and not document.prefix else self.spec.name or "a core"
        self.array = tuple(self.spec.operational_array.sizes)
        self.top = list(self.spec.memories)[-1]
        self._check_array()
        self.levels = {name: self._level(name) for name in self.spec.memories}
        for key in ("banks", "utilization", "max_object_fifo_depth"):
            if getattr(self.spec, key) is not None:
                self.note(f"`{key}` has no effect.")

    @property
    def computes(self) -> bool:
        """Told by the array, because a file's `type` is sometimes wrong."""
        return all(self.array)

    def note(self, text: str) -> None:
        self.notes.append(f"{self.label}: {text}")

    def _check_array(self) -> None:
        array, where = self.spec.operational_array, ("operational_array",)
        if array.is_imc or array.imc_type:
            raise self.document.error((*where, "is_imc"), "in-memory compute is not supported. Use a digital array.")
        if len(set(array.dimensions)) != len(array.dimensions) or len(array.sizes) != len(array.dimensions):
            message = f"give one size for each of {listing(array.dimensions)}, and name each dimension once."
            raise self.document.error((*where, "sizes"), message)
        if math.prod(self.array) > MAX_MACS_PER_CYCLE:
            raise self.document.error((*where, "sizes"), f"the array is over the limit of {MAX_MACS_PER_CYCLE:,} MACs.")
        if any(self.array) and not self.computes and self.spec.type in (None, "compute"):
            raise self.document.error((*where, "sizes"), "a size is zero. Make all positive, or all zero for a memory.")
        if self.computes and array.unit_energy is None:
            raise self.document.error((*where, "unit_energy"), "this key is required. Give the pJ of one operation.")
        if any(array.input_precision):
            self.note("`input_precision` has no effect; data types come from the graph.")

    def _axes(self, names: Iterable[str], where: Where) -> tuple[int, ...]:
        known = self.spec.operational_array.dimensions
        for name in names:
            if name not in known:
                raise self.document.error(where, f"the array has no dimension {name}. Choose from: {listing(known)}.")
        return tuple(axis for axis, name in enumerate(known) if name in names)

    def _level(self, name: str) -> Level:
        memory, where = self.spec.memories[name], ("memories", name)
        if memory.auto_cost_extraction or memory.r_cost is None or memory.w_cost is None:
            message = "costs cannot be extracted with CACTI. Give r_cost and w_cost, and no auto_cost_extraction."
            raise self.document.error(where, message)
        if memory.force_double_buffering:
            self.note(f"`force_double_buffering` of {name} has no effect; a level double-buffers when a copy fits.")
        if memory.latency > 1:
            self.note(f"`latency` of {name} has no effect.")
        slots = tuple(slot for slot in Slot if OPERANDS[slot] in memory.operands)
        flows: list[list[tuple[Slot, Flow]]] = []
        for index, port in enumerate(memory.ports):
            if port.bandwidth_min > port.bandwidth_max:
                raise self.document.error((*where, "ports", index), "bandwidth_min is above bandwidth_max. Lower it.")
            for operand, flow in port.allocation:
                if not _can(port, "read" if flow in READS else "write"):
                    message = f"a {port.type} port cannot carry `{operand}, {flow}`. Make it read_write."
                    raise self.document.error((*where, "ports", index, "allocation"), message)
            listed = [(Slot(OPERANDS.index(operand)), flow) for operand, flow in port.allocation]
            flows.append([(slot, flow) for slot, flow in listed if slot in slots])
        reader, writer = self._widest(name, "read"), self._widest(name, "write")
        for slot, flow in flows_of(slots):
            if not any((slot, flow) in carried for carried in flows):
                flows[reader if flow in READS else writer].append((slot, flow))
        return Level(
            name=name,
            size_bytes=memory.size / 8,
            slots=slots,
            served_axes=self._axes(memory.served_dimensions, (*where, "served_dimensions")) if self.computes else (),
            ports=tuple(
                Port(port.bandwidth_max / 8, port.bandwidth_min / 8, tuple(carried))
                for port, carried in zip(memory.ports, flows, strict=True)
            ),
            read_j_per_byte=memory.r_cost * PICO * 8 / memory.ports[reader].bandwidth_max,
            write_j_per_byte=memory.w_cost * PICO * 8 / memory.ports[writer].bandwidth_max,
        )

    def _widest(self, name: str, access: str, flow: Flow | None = None) -> int:
        """The widest port for reads or writes, among those that carry `flow` if any does."""
        ports = self.spec.memories[name].ports
        able = [index for index, port in enumerate(ports) if _can(port, access)]
        if not able:
            raise self.document.error(("memories", name, "ports"), f"no port can {access}. Add one.")
        carriers = [index for index in able if any(carried == flow for _, carried in ports[index].allocation)]
        return max(carriers or able, key=lambda index: ports[index].bandwidth_max)

    def memory(self, level: Level, name: str, *, offchip: bool = False) -> Memory:
        """A level as transfers see it: through the ports that face away from the array, unless it is off chip."""
        reader = self._widest(level.name, "read", Flow.TO_BELOW if offchip else Flow.TO_ABOVE)
        writer = self._widest(level.name, "write", Flow.FROM_BELOW if offchip else Flow.FROM_ABOVE)
        if offchip and len(level.ports) > len({reader, writer}):
            self.note(f"of the {len(level.ports)} ports of {level.name}, one serves all reads and one all writes.")
        if level.size_bytes < 1:
            raise self.document.error(("memories", level.name, "size"), "sizes are in bits; this is under one byte.")
        return Memory(
            name=name,
            capacity_bytes=int(level.size_bytes),
            read_bytes_per_cycle=level.ports[reader].bytes_per_cycle,
            write_bytes_per_cycle=level.ports[writer].bytes_per_cycle,
            single_port=reader == writer,
            read_j_per_byte=level.read_j_per_byte,
            write_j_per_byte=level.write_j_per_byte,
        )

    def datapath(self, levels: Sequence[Level]) -> Datapath:
        """The core with these on-chip levels."""
        array, precision = self.spec.operational_array, self.spec.operand_precision
        self._axes(self.spec.dataflows, ("dataflows",))
        for axis, entries in self.spec.dataflows.items():
            for loop, _ in entries:
                if loop not in (*LOOPS, "D"):
                    raise self.document.error(("dataflows", axis), f"there is no loop {loop}. {nearest(loop, LOOPS)}")
        dataflow = tuple(
            # Stream calls a product's rows D.
            tuple(("B" if loop == "D" else loop, factor) for loop, factor in self.spec.dataflows.get(axis, ()))
            for axis in array.dimensions
        )
        energy_j = (array.unit_energy or 0.0) * PICO
        return Datapath(
            array=self.array,
            dataflow=dataflow if any(dataflow) else None,
            systolic_axes=self._axes(array.systolic_dimensions, ("operational_array", "systolic_dimensions")),
            lanes=math.prod(self.array),
            mac_energy_j=energy_j,
            lane_energy_j=energy_j,
            levels=self._with_homes(list(levels)),
            accumulator_bytes=TYPE_BITS[precision.accumulator] / 8 if precision.accumulator else None,
            operand_precision=precision.input,
        )

    def _with_homes(self, levels: list[Level]) -> tuple[Level, ...]:
        """Stage an operand that goes straight from off chip to registers in the core's outermost memory."""
        for slot in Slot:
            home = home_level(levels, slot)
            if home is not None and spans_core(home, self.array):
                continue
            if not levels or not spans_core(levels[-1], self.array):
                message = (
                    f"{OPERANDS[slot]} has no on-chip memory that serves all of the array's dimensions. "
                    "List the memories innermost first, with such a one as the last on chip."
                )
                raise self.document.error(("memories",), message)
            top = levels[-1]
            reader, writer = self._widest(top.name, "read"), self._widest(top.name, "write")
            ports = list(top.ports)
            for added in flows_of([slot]):
                index = reader if added[1] in READS else writer
                ports[index] = replace(ports[index], flows=(*ports[index].flows, added))
            levels[-1] = replace(top, slots=tuple(sorted((*top.slots, slot))), ports=tuple(ports))
            self.note(f"{OPERANDS[slot]} has no memory that serves the whole array, so it is staged in {top.name}.")
        return tuple(levels)

    def families(self) -> tuple[Family, ...]:
        if self.spec.operator_types is None:
            return WORK
        known = {"silu", *(fold(name) for name in LOWERINGS)}
        taken = set()
        for operator in self.spec.operator_types:
            matches = (family for family, words in _FAMILY_WORDS.items() if any(w in fold(operator) for w in words))
            family = next(matches, Family.ELEMENTWISE)
            taken.add(family)
            if family == Family.ELEMENTWISE and fold(operator) not in known:
                self.note(f"the operator type {operator} is not known, and is read as element-wise.")
        return tuple(family for family in WORK if family in taken)


def _can(port: PortSpec, access: str) -> bool:
    return access in port.type
