"""Graphs and accelerators as they show in a notebook cell."""

from __future__ import annotations

from collections import Counter
from html import escape

from tilegrad.accelerator import Accelerator
from tilegrad.errors import listing
from tilegrad.formatting import format_bytes, format_si
from tilegrad.graph import Graph
from tilegrad.plots.markup import VERBATIM, table_html


def graph_html(graph: Graph) -> str:
    def tensors(names: tuple[str, ...]) -> str:
        return listing((f"{n}: {graph.tensors[n].dtype}{list(graph.tensors[n].shape)}" for n in names), 6)

    rows = [
        ("Inputs", tensors(graph.inputs)),
        ("Outputs", tensors(graph.outputs)),
        ("Parameters", f"{graph.count(graph.parameters):,}, of which {graph.count(graph.trainable):,} are trained"),
        ("Precision", graph.precision),
    ]
    sources = {node.source: node for node in graph.nodes}.values()
    for phase in dict.fromkeys(node.phase for node in sources):
        kinds = Counter(node.op_type for node in sources if node.phase is phase)
        rows.append((phase.capitalize(), listing((f"{count} {kind}" for kind, count in kinds.most_common()), 8)))
    return table_html([graph.name, ""], [*rows, *(("Note", note) for note in graph.notes[:5])], 2)


def accelerator_html(chip: Accelerator) -> str:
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
    rows = [(listing(names, 4), text) for text, names in parts.items()]
    table = table_html([chip.name, format_si(chip.clock_hz, "Hz")], rows, 2)
    return f'{table}<p class="{VERBATIM}">{escape(chip.description)}</p>'
