"""A graph's MACs, straight from its operators' nests."""

from tilegrad.graph import Phase
from tilegrad.ops import OPERATORS, Family


def macs(graph, phases=tuple(Phase)):
    total = 0
    for node in graph.nodes:
        if OPERATORS[node.op].family is Family.PRODUCT and node.phase in phases:
            inputs, outputs = ([graph.tensors[name] for name in names] for names in (node.inputs, node.outputs))
            nest = OPERATORS[node.op].nest(node.attrs, inputs, outputs)
            total += nest.points(nest.box)
    return total
