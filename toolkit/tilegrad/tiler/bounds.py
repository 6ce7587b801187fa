"""What no schedule can avoid: the step's MACs at the peak rate, and its compulsory off-chip traffic."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad.accelerator.records import Accelerator
from tilegrad.cost import peak_macs_per_cycle, supports
from tilegrad.graph import Graph, Node
from tilegrad.ops import Family
from tilegrad.ops.core.nest import region_of
from tilegrad.ops.core.regions import volume, whole
from tilegrad.tiler.node_shapes import node_shape
from tilegrad.tiler.views import Views


def compute_bound_cycles(nodes: Sequence[Node], views: Views, accelerator: Accelerator) -> float:
    """All MACs at the rate of the fastest data type among them, as cores may work on different types at once."""
    members = [member for node in nodes if (member := node_shape(node, views.tensors)).family is Family.PRODUCT]
    types = {member.data_type for member in members}
    rate = sum(
        max(
            (peak_macs_per_cycle(core.datapath, t) for t in types if supports(core.datapath, Family.PRODUCT, t)),
            default=0,
        )
        for core in accelerator.cores
        if core.runs_products
    )
    return sum(member.nest.points(member.nest.box) for member in members) / rate if rate else 0.0


def compulsory_bytes(graph: Graph, nodes: Sequence[Node], views: Views) -> tuple[int, int]:
    """The bytes that must be read from off-chip memory, and those that must be written to it.

    Of each tensor that starts off chip, the largest part that one node touches. Data-dependent reads count nothing.
    """
    made = {name for node in nodes for name in node.outputs}
    read: dict[str, int] = {}
    for node in nodes:
        nest = node_shape(node, views.tensors).nest
        for name, index_map in zip(node.inputs, nest.inputs, strict=True):
            if not made.issuperset(views.stored(name)) and not any(index.lookup for index in index_map):
                touched = region_of(index_map, nest.box, views.tensors[name].shape)
                for root, region in views.resolve(name, touched) if nest.points(nest.box) else ():
                    if root not in made:
                        read[root] = max(read.get(root, 0), volume(region) * views.tensors[root].dtype.itemsize)
    written: dict[str, int] = {}
    for name in (*graph.outputs, *graph.updates.values()):
        for root, region in views.resolve(name, whole(views.tensors[name].shape)):
            if root in made:
                written[root] = max(written.get(root, 0), volume(region) * views.tensors[root].dtype.itemsize)
    return sum(read.values()), sum(written.values())


def traffic_bound_cycles(read_bytes: int, write_bytes: int, accelerator: Accelerator) -> float:
    offchip = accelerator.offchip
    outward = [channel for channel in accelerator.channels if offchip.name in channel.senders]
    inward = [channel for channel in accelerator.channels if offchip.name in channel.receivers]
    reading = read_bytes / min(offchip.read_bytes_per_cycle, sum(channel.bytes_per_cycle for channel in outward))
    writing = write_bytes / min(offchip.write_bytes_per_cycle, sum(channel.bytes_per_cycle for channel in inward))
    on_links = (read_bytes + write_bytes) / sum(channel.bytes_per_cycle for channel in dict.fromkeys(outward + inward))
    on_port = read_bytes / offchip.read_bytes_per_cycle + write_bytes / offchip.write_bytes_per_cycle
    return max(reading, writing, on_links, on_port if offchip.single_port else 0.0)
