"""The keys of Stream's and ZigZag's files. Bare numbers are bits, bits a cycle and pJ."""

from __future__ import annotations

import re
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field

from tilegrad.accelerator.assembly import DEFAULT_CLOCK_HZ, MAX_AXES, MAX_CHANNELS, MAX_CORES, MAX_LEVELS, MAX_PORTS
from tilegrad.accelerator.records import Flow
from tilegrad.files.schema import Count, Keyed, Listed, NonNegative, Positive, Schema, Text, Whole, checked, choice
from tilegrad.files.units import MAX_SIZE_BYTES, parse_bandwidth, parse_size

OPERANDS = ("I1", "I2", "O")  # in the order of the slots
TYPE_BITS = {
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (4, 8, 16, 24, 32, 64)},
    "fp8": 8,
    "fp16": 16,
    "bf16": 16,
    "tf32": 32,
    "fp32": 32,
    "fp64": 64,
}


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    """Entries such as `K, 32`. Inside brackets YAML has already cut them at the comma, so all are cut and rejoined."""
    parts: list[Any] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        cut = _split_commas(entry)
        parts += cut if isinstance(cut, list | tuple) else [cut]
    if len(parts) % 2:
        raise ValueError("each entry needs two parts with a comma between them, such as `K, 32` or `I1, tl`.")
    return list(zip(parts[::2], parts[1::2], strict=True))


def _core_type(value: Any) -> Any:
    return re.sub(r"^zigzag\.", "", str(value).strip().lower())


def _has_unit(value: Any) -> bool:
    return isinstance(value, str) and "b" in value.lower()


def _bits(value: Any) -> Any:
    return 8 * parse_size(value) if _has_unit(value) else value


def _bits_per_cycle(value: Any) -> Any:
    return 8 * parse_bandwidth(value).bytes_per_cycle(DEFAULT_CLOCK_HZ) if _has_unit(value) else value


Bits: TypeAlias = Annotated[Positive, Field(le=8 * MAX_SIZE_BYTES), checked(_bits)]
BitsPerCycle: TypeAlias = Annotated[Positive, checked(_bits_per_cycle)]
CoreIds: TypeAlias = Annotated[list[Whole], Field(min_length=2, max_length=MAX_CORES), BeforeValidator(_split_commas)]
Axis: TypeAlias = Annotated[Text, BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)]
Operand: TypeAlias = Annotated[str, choice(OPERANDS)]
DataType: TypeAlias = Annotated[str, choice(TYPE_BITS)]
Unrolling: TypeAlias = Annotated[list[tuple[Axis, Count]], BeforeValidator(_pairs)]


class PortSpec(Schema):
    name: Text = ""
    type: Annotated[str, choice(["read", "write", "read_write"])]
    bandwidth_min: BitsPerCycle
    bandwidth_max: BitsPerCycle
    allocation: Annotated[list[tuple[Operand, Annotated[Flow, choice(Flow)]]], BeforeValidator(_pairs)]


class MemorySpec(Schema):
    size: Bits
    r_cost: NonNegative | None = None
    w_cost: NonNegative | None = None
    operands: Annotated[Listed[Operand], Field(min_length=1)]
    ports: Annotated[list[PortSpec], Field(min_length=1, max_length=MAX_PORTS)]
    served_dimensions: Listed[Axis]
    area: NonNegative = 0
    latency: NonNegative = 1
    mem_type: Text = "sram"
    auto_cost_extraction: bool = False
    force_double_buffering: bool = False


class PeerArraySpec(Schema):
    dimensions: Annotated[Listed[Axis], Field(min_length=1, max_length=MAX_AXES)]
    sizes: Listed[Whole]
    unit_energy: NonNegative | None = None
    systolic_dimensions: Listed[Axis] = Field(default_factory=list)
    unit_area: NonNegative = 0
    input_precision: Listed[Whole] = Field(default_factory=list)
    is_imc: bool = False
    imc_type: Any = None
    adc_resolution: Any = None
    bit_serial_precision: Any = None


class PrecisionSpec(Schema):
    input: DataType | None = None
    accumulator: DataType | None = None


class PeerCoreSpec(Schema):
    name: Text = ""
    type: Annotated[str, choice(["compute", "memory", "offchip"]), BeforeValidator(_core_type)] | None = None
    memories: Annotated[Keyed[Text, MemorySpec], Field(min_length=1, max_length=MAX_LEVELS)]
    operational_array: PeerArraySpec
    dataflows: Keyed[Axis, Unrolling] = Field(default_factory=dict)
    operator_types: Annotated[Listed[Text], Field(min_length=1)] | None = None
    operand_precision: PrecisionSpec = PrecisionSpec()
    banks: Any = None
    utilization: Any = None
    max_object_fifo_depth: Any = None


class PeerConnectionSpec(Schema):
    type: Annotated[str, choice(["link", "bus"])] = "link"
    cores: CoreIds
    bandwidth: BitsPerCycle
    unit_energy_cost: NonNegative | None = None


class SustainedSpec(Schema):
    ceiling: BitsPerCycle
    contiguous: BitsPerCycle | None = None
    strided: Any = None
    burst: Any = None


class PeerChipSpec(Schema):
    name: Text = ""
    cores: Annotated[Keyed[Whole, Any], Field(min_length=2, max_length=MAX_CORES)]
    offchip_core_id: Whole
    unit_energy_cost: NonNegative = 0
    core_connectivity: Annotated[list[PeerConnectionSpec], Field(max_length=MAX_CHANNELS)]
    core_memory_sharing: Annotated[list[CoreIds], Field(max_length=MAX_CORES)] = Field(default_factory=list)
    bandwidth: Annotated[Keyed[Text, SustainedSpec], Field(max_length=MAX_CORES)] = Field(default_factory=dict)
    core_coordinates: Any = None
    technology_node: Any = None
    memory_aliases: Any = None
    kernel_library: Any = None
    reconfiguration: Any = None
