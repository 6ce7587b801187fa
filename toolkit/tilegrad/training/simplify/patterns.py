"""Finds Gelu, LayerNorm and RMSNorm where an exporter has spelled them out in arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tilegrad.graph import Node, Shape, Tensor, is_float
from tilegrad.ops import Builder
from tilegrad.ops.elementwise.gelu import gelu
from tilegrad.ops.reductions.along_axes import mean_scale
from tilegrad.ops.reductions.standardize import standardize
from tilegrad.training.simplify.algebra import Edges, Patch, Polynomial, agree, term

# gelu(x) = x * (1 + gate) / 2, where the gate is one of these functions of a polynomial in x.
_GATES: dict[str, tuple[str, Polynomial]] = {
    "erf": ("none", {term("x"): math.sqrt(0.5)}),
    "tanh": ("tanh", {term("x"): math.sqrt(2 / math.pi), term("x", "x", "x"): 0.044715 * math.sqrt(2 / math.pi)}),
}
_GELU: Polynomial = {term("x"): 0.5, term("x", "gate"): 0.5}
_SQUARED_DEVIATION: Polynomial = {term("x", "x"): 1, term("x", "mean"): -2, term("mean", "mean"): 1}


@dataclass(frozen=True)
class Match:
    """`nodes` compute the result of `last`, and so does `build`."""

    op_type: str
    nodes: tuple[Node, ...]
    last: Node
    build: Callable[[Builder], Tensor]


def find_gelu(edges: Edges, gate: Node) -> Match | None:
    tensors = edges.graph.tensors
    if gate.op not in _GATES:
        return None
    approximate, argument = _GATES[gate.op]
    for x in (tensors[name] for name in edges.before(gate.inputs[0])):
        for last in edges.after(gate):
            patch = Patch(edges, {x.name: "x", gate.outputs[0]: "gate"})
            if not is_float(x.dtype) or not agree(patch.expand(gate.inputs[0]), argument, x.dtype):
                break
            if agree(patch.expand(last.outputs[0]), _GELU, x.dtype):
                match = Match("Gelu", (gate, *patch.nodes.values()), last, partial(gelu, x=x, approximate=approximate))
                if _can_replace(edges, match, x):
                    return match
    return None


def find_norm(edges: Edges, root: Node) -> Match | None:
    """Starts from `sqrt(mean(square) + epsilon)`, or that to the power of -1."""
    if root.op != "sqrt" and not (root.op == "power" and abs(root.attrs["exponent"]) == 0.5):
        return None
    shifted = edges.makers.get(root.inputs[0])
    if shifted is None or shifted.op != "add" or len(shifted.inputs) != 2:
        return None
    for name, other in (shifted.inputs, shifted.inputs[::-1]):
        variance, epsilon = edges.makers.get(name), edges.number(other)
        if variance is None or epsilon is None or not _is_mean(edges, variance):
            continue
        for centered in (True, False):  # LayerNorm first, since it holds an RMSNorm of x - mean
            for x in edges.before(variance.inputs[0]):
                spread = _Spread(edges, edges.graph.tensors[x], (variance, shifted, root), epsilon, centered)
                # The longest match takes in the scale and the bias.
                if match := next(filter(None, map(spread.ending_at, reversed([*edges.after(root)]))), None):
                    return match
    return None


def _is_mean(edges: Edges, node: Node) -> bool:
    """Whether a node averages over the last axes."""
    if node.op != "sum":
        return False
    x, axes = edges.graph.tensors[node.inputs[0]], node.attrs["axes"]
    return axes == tuple(range(x.rank - len(axes), x.rank)) and node.attrs.get("scale") == mean_scale(x, axes)


def _can_replace(edges: Edges, match: Match, x: Tensor) -> bool:
    result = edges.graph.tensors[match.last.outputs[0]]
    return (result.shape, result.dtype) == (x.shape, x.dtype) and edges.is_closed(match.nodes, match.last)


@dataclass(frozen=True)
class _Spread:
    """A guess that `nodes` (a mean, an addition and a root) give the deviation of `x`."""

    edges: Edges
    x: Tensor
    nodes: tuple[Node, Node, Node]
    epsilon: float
    centered: bool

    @property
    def axes(self) -> Shape:
        return tuple(self.nodes[0].attrs["axes"])

    def ending_at(self, last: Node) -> Match | None:
        edges, x, (variance, _, root) = self.edges, self.x, self.nodes
        if not is_float(x.dtype) or edges.graph.tensors[variance.inputs[0]].shape != x.shape:
            return None
        readers = edges.readers[x.name] if self.centered else []
        means = {n.outputs[0]: n for n in readers if _is_mean(edges, n) and n.attrs["axes"] == self.axes}
        patch = Patch(edges, {x.name: "x", root.outputs[0]: "root", **dict.fromkeys(means, "mean")})
        square = _SQUARED_DEVIATION if self.centered else {term("x", "x"): 1.0}
        if not agree(patch.expand(variance.inputs[0]), square, x.dtype):
            return None
        found = patch.expand(last.outputs[0]) or {}
        scale, bias = self._stored(found, alone=False), self._stored(found, alone=True) if self.centered else None
        if not agree(found, self._normalized(scale, bias), x.dtype):
            return None
        read = {name for node in patch.nodes.values() for name in node.inputs}
        nodes = (*self.nodes, *patch.nodes.values(), *(node for name, node in means.items() if name in read))
        match = Match(
            "LayerNormalization" if self.centered else "RMSNormalization",
            nodes,
            last,
            lambda builder: standardize(builder, x, self.axes, scale, bias, self.epsilon, self.centered).output,
        )
        return match if _can_replace(edges, match, x) else None

    def _stored(self, found: Polynomial, alone: bool) -> Tensor | None:
        """A stored tensor along the normalised axes that is a term of its own (a bias), or a factor (a scale)."""
        names = sorted(name[1:] for key in found for name, _ in key if name[0] == "=" and (len(key) == 1) == alone)
        tensors = (self.edges.graph.tensors[name] for name in names)
        return next((t for t in tensors if math.prod(t.shape[: -len(self.axes)]) == 1), None)

    def _normalized(self, scale: Tensor | None, bias: Tensor | None) -> Polynomial:
        inverted = self.nodes[2].attrs.get("exponent") == -0.5
        factors = [f"={scale.name}"] if scale else []
        scaled = partial(term, *factors, "root") if inverted else partial(term, *factors, over="root")
        wanted = {scaled("x"): 1.0} | ({scaled("mean"): -1.0} if self.centered else {})
        return wanted | ({term(f"={bias.name}"): 1.0} if bias else {})
