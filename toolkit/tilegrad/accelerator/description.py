"""An accelerator's parts in words."""

from __future__ import annotations

from tilegrad.accelerator.records import Accelerator
from tilegrad.errors import listing
from tilegrad.formatting import format_bytes, format_si


def described_parts(chip: Accelerator) -> list[tuple[str, str]]:
    """Names, and what they are."""

    def rate(bytes_per_cycle: float) -> str:
        return format_si(bytes_per_cycle * chip.clock_hz, "B/s")

    parts: dict[str, list[str]] = {}  # parts that read alike share a row
    for core in chip.cores:
        work = f"{core.datapath.macs_per_cycle:,} MACs or {core.datapath.lanes * core.datapath.count:,} lanes"
        parts.setdefault(f"{work}; takes {listing(core.families)}", []).append(core.name)
    for each in (*chip.memories, chip.offchip):
        holds = f"{format_bytes(each.capacity_bytes)} at {rate(each.read_bytes_per_cycle)}"
        parts.setdefault(holds, []).append(each.name)
    for channel in chip.channels:
        parts.setdefault(rate(channel.bytes_per_cycle), []).append(channel.name)
    return [(listing(names, 4), text) for text, names in parts.items()]
