"""Tells a model's weights from its data, masks and statistics."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tilegrad.graph import Graph, Node, Phase, Role, consumers, is_float, producers
from tilegrad.importers.onnx.source import Source
from tilegrad.ops import OPERATORS, Family

_NUMBERED = re.compile(r"[^.]*(\.\d+)*")  # PyTorch's `input.1`
_WEIGHT_NAME = re.compile(r"\.\w*(weight|bias)\w*$")
_STATISTIC_NAME = re.compile(r"[._](running|moving)_(mean|var|variance)$")
_QUANTIZED_TYPE = re.compile(r"^(Conv|MatMul)Integer|^QLinear(Conv|MatMul)|^QGemm|^DequantizeLinear|QuantizeMatMul$")
_STATISTICS_SLOTS = {"BatchNormalization": slice(3, 5), "BatchNormInternal": slice(3, 5)}


def find_parameters(graph: Graph, candidates: Iterable[str] | None = None) -> tuple[str, ...]:
    """The weights among `candidates`: by default, the tensors that no node makes and no batch feeds.

    A weight is a non-scalar float tensor that has a dotted name, or that reaches the weight or bias of a product,
    convolution, normalisation or embedding through views and casts. Running statistics are not weights. A graph
    that already lists its `parameters` has ruled out its constants, so those parameters are its default candidates.

    >>> from tilegrad.ops import Builder
    >>> builder = Builder()
    >>> x, scale, mask = (builder.declare(name, (4,), "float32", Role.INPUT) for name in ("x", "norm.scale", "mask"))
    >>> y = builder.add("mul", builder.add("mul", x, scale), mask)
    >>> find_parameters(builder.finish(name="scaled", inputs=("x",), outputs=(y.name,)))
    ('norm.scale',)
    """
    if candidates is None:
        excluded = {*graph.inputs, *(name for node in graph.nodes for name in node.outputs)}
        candidates = graph.parameters or [
            name for name, tensor in graph.tensors.items() if name not in excluded and tensor.role is not Role.FROZEN
        ]
    uses = _Uses(graph)
    return tuple(
        name
        for name in candidates
        if graph.tensors[name].rank
        and is_float(graph.tensors[name].dtype)
        and not _STATISTIC_NAME.search(name)
        and (has_dotted_name(name) or any(uses.of(name)))
    )


def find_quantized_weights(graph: Graph, candidates: Iterable[str]) -> list[str]:
    """The 8-bit integer weights of products. They count as parameters, though nothing can train them."""
    narrow = [name for name in candidates if graph.tensors[name].dtype.name in ("int8", "uint8")]
    if not narrow:
        return []
    uses = _Uses(graph)
    return [n for n in narrow if any(OPERATORS[node.op].family is Family.PRODUCT for node, _ in uses.of(n))]


def find_quantized_operands(source: Source) -> set[str]:
    """The stored 8-bit matrices and filters that quantised operators read. Folding would widen them."""
    read = {name for node in source.nodes if _QUANTIZED_TYPE.search(node.op_type) for name in node.inputs}
    stored = {name: source.stored[name] for name in read if name in source.stored}
    return {name for name, t in stored.items() if len(t.shape) > 1 and t.dtype.name in ("int8", "uint8")}


def find_weight_inputs(graph: Graph, candidates: Iterable[str], stores_weights: bool) -> list[str]:
    """The weights among inputs of fixed shape. Data reaches products too, so the evidence has to be stronger."""
    uses, found = _Uses(graph), []
    for name in candidates:
        tensor, first = graph.tensors[name], graph.tensors[graph.inputs[0]]
        if not tensor.rank or not tensor.size or not is_float(tensor.dtype):
            continue
        # The keys and values of attention are second operands too, but have the batch axes of the first input.
        batched = (tensor.rank > 3 or tensor.rank == first.rank > 2) and tensor.shape[:1] == first.shape[:1]
        used_as_weight = any(
            (slot > 0 or OPERATORS[node.op].family is not Family.PRODUCT) and (not batched or "Conv" in node.op_type)
            for node, slot in uses.of(name)
        )
        named_as_weight = has_dotted_name(name) and not stores_weights
        if _WEIGHT_NAME.search(name) or (name != first.name and (used_as_weight or named_as_weight)):
            found.append(name)
    return found


def find_statistics(source: Source) -> set[str]:
    """Running means and variances. An exporter may share one tensor among several layers through Identity."""
    shared = {node.outputs[0]: node.inputs[0] for node in source.nodes if node.op_type == "Identity" and node.inputs}
    found = {name for name in (*source.inputs, *source.stored) if _STATISTIC_NAME.search(name)}
    for node in source.nodes:
        if node.op_type in _STATISTICS_SLOTS:
            found.update(shared.get(name, name) for name in node.inputs[_STATISTICS_SLOTS[node.op_type]])
    return found


def has_dotted_name(name: str) -> bool:
    """True of `fc.weight`, but not of `input.1` or of a node's output such as `/layers.0/Constant_output_0`."""
    return "/" not in name and ":" not in name and not _NUMBERED.fullmatch(name)


def _passes_on(node: Node) -> bool:
    """A view, or a cast: weights are often stored in 16 bits and widened before use."""
    return OPERATORS[node.op].family is Family.VIEW or node.op == "cast"


class _Uses:
    """Where the forward pass uses tensors as weights."""

    def __init__(self, graph: Graph) -> None:
        forward = [node for node in graph.nodes if node.phase is Phase.FORWARD]
        self._graph, self._readers, self._makers = graph, consumers(forward), producers(forward)

    def of(self, name: str) -> Iterator[tuple[Node, int]]:
        """The nodes, each with the input's position, that have `name` or a view of it as a weight or bias."""
        pending, seen = [name], {name}
        while pending:
            current = pending.pop()
            for node in self._readers.get(current, ()):
                operator = OPERATORS[node.op]
                yield from (
                    (node, slot) for slot in operator.weight_slots if node.inputs[slot : slot + 1] == (current,)
                )
                if node.op == "add" and node.op_type in ("Add", "BiasGelu", "FastGelu"):
                    yield from ((product, len(product.inputs)) for product in self._biased_by(current, node))
                if _passes_on(node) and node.outputs[0] not in seen:
                    seen.add(node.outputs[0])
                    pending.append(node.outputs[0])

    def _biased_by(self, name: str, addition: Node) -> Iterator[Node]:
        """MatMul has no bias, so exporters add a vector to its result. A mask is added to a product of activations."""
        bias = self._graph.tensors[name]
        for operand in addition.inputs:
            product = self._behind_views(operand)
            is_product = product is not None and OPERATORS[product.op].family is Family.PRODUCT
            if product and is_product and bias.size in bias.shape and None in map(self._behind_views, product.inputs):
                yield product

    def _behind_views(self, name: str) -> Node | None:
        node = self._makers.get(name)
        while node and _passes_on(node):
            node = self._makers.get(node.inputs[0])
        return node
