"""Each clean-up fires, leaves the values unchanged, and holds back where it would not be right."""

import math
import pickle

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tilegrad as tg
from checkout import shared
from onnx_models import Model
from tilegrad.training.simplify.cleanup import simplify

f32 = np.float32
RNG = np.random.default_rng(0)
X, SCALE, BIAS = (RNG.standard_normal(shape).astype(f32) for shape in ((2, 3, 8), 8, 8))


def erf_gate(m, x):
    return m.node("Erf", m.node("Div", x, f32(math.sqrt(2))))


def erf_gate_by_product(m, x):
    return m.node("Erf", m.node("Mul", f32(math.sqrt(0.5)), x))


def tanh_gate(m, x, cubic=0.044715):
    inner = m.node("Add", x, m.node("Mul", m.node("Pow", x, f32(3)), f32(cubic)))
    return m.node("Tanh", m.node("Mul", inner, f32(math.sqrt(2 / math.pi))))


def tanh_gate_factored(m, x):
    factor = m.node("Add", f32(1), m.node("Mul", m.node("Mul", f32(0.044715), x), x))
    return m.node("Tanh", m.node("Mul", m.node("Mul", x, f32(0.7978845608)), factor))


def half_last(m, x, gate):
    return m.node("Mul", m.node("Mul", x, m.node("Add", gate, f32(1))), f32(0.5))


def half_first(m, x, gate):
    return m.node("Mul", m.node("Mul", f32(0.5), x), m.node("Add", f32(1), gate))


def input_last(m, x, gate):
    return m.node("Mul", m.node("Div", m.node("Add", gate, f32(1)), f32(2)), x)


def mean(m, x, axis=-1):
    return m.node("ReduceMean", x, np.array([axis]))


def root(m, square):
    return m.node("Sqrt", m.node("Add", mean(m, square), f32(1e-3)))


def affine(m, x):
    return m.node("Add", m.node("Mul", x, m.constant(SCALE, "norm.weight")), m.constant(BIAS, "norm.bias"))


def plain_layer_norm(m, x, axis=-1):
    deviation = m.node("Sub", x, mean(m, x, axis))
    return m.node("Div", deviation, root(m, m.node("Pow", deviation, f32(2))))


def layer_norm_scaled_first(m, x):
    centre = mean(m, x)
    spread = root(m, m.node("Pow", m.node("Sub", x, centre), f32(2)))
    return m.node("Add", BIAS, m.node("Div", m.node("Mul", SCALE, m.node("Sub", x, centre)), spread))


def llama_norm(m, x):
    x = m.node("Cast", x, to=1)
    scaled = m.node("Mul", x, m.node("Div", f32(1), root(m, m.node("Pow", x, f32(2)))))
    return m.node("Mul", m.constant(SCALE, "norm.weight"), m.node("Cast", scaled, to=1))


def reshapes(m, x):
    return m.node("Reshape", m.node("Unsqueeze", m.node("Flatten", x), np.array([0])), np.array([6, 8]))


def biased(m, x):
    return m.node("Add", m.constant(BIAS, "fc.bias"), x)


def op_types(graph):
    return list({node.source: node.op_type for node in graph.nodes}.values())


def simplified(build):
    """The types of the nodes that are left, once the values are seen to be those of ONNX's reference."""
    m = Model()
    outputs = build(m, m.input("x", X.shape))
    outputs = [outputs] if isinstance(outputs, str) else outputs
    before = tg.load_workload(m.proto(*outputs), simplify=False)
    after = simplify(before)
    assert (after.outputs, after.parameters) == (before.outputs, before.parameters)
    found = tg.run(after, {"x": X})
    for name, expected in zip(outputs, ReferenceEvaluator(m.proto(*outputs)).run(None, {"x": X}), strict=True):
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-6)
    return op_types(after)


@pytest.mark.parametrize("order", [half_last, half_first, input_last])
@pytest.mark.parametrize("gate", [erf_gate, erf_gate_by_product, tanh_gate, tanh_gate_factored])
def test_gelu_in_any_order(gate, order):
    assert simplified(lambda m, x: order(m, x, gate(m, x))) == ["Gelu"]


FIRES = {
    "bias_gelu": (lambda m, x: half_last(m, y := biased(m, x), erf_gate(m, y)), ["BiasGelu"]),
    "bias_tanh_gelu": (lambda m, x: half_first(m, y := biased(m, x), tanh_gate(m, y)), ["FastGelu"]),
    "gelu_of_product": (lambda m, x: half_last(m, y := m.node("Mul", x, f32(3)), erf_gate(m, y)), ["Mul", "Gelu"]),
    "layer_norm": (lambda m, x: affine(m, plain_layer_norm(m, x)), ["LayerNormalization"]),
    "plain_layer_norm": (plain_layer_norm, ["LayerNormalization"]),
    "scaled_first": (layer_norm_scaled_first, ["LayerNormalization"]),
    "skip": (
        lambda m, x: affine(m, plain_layer_norm(m, m.node("Add", m.node("Relu", x), x))),
        ["Relu", "SkipLayerNormalization"],
    ),
    "skip_of_one_node": (
        lambda m, x: m.node("LayerNormalization", m.node("Add", x, m.node("Relu", x)), SCALE, BIAS),
        ["Relu", "SkipLayerNormalization"],
    ),
    "llama_norm": (llama_norm, ["Cast", "RMSNormalization"]),
    "rms_by_reciprocal": (
        lambda m, x: m.node("Mul", m.node("Reciprocal", root(m, m.node("Mul", x, x))), x),
        ["RMSNormalization"],
    ),
    "rms_by_power": (
        lambda m, x: m.node("Mul", x, m.node("Pow", m.node("Add", f32(0.1), mean(m, m.node("Mul", x, x))), f32(-0.5))),
        ["RMSNormalization"],
    ),
    "mean_over_another_axis": (lambda m, x: plain_layer_norm(m, x, 1), ["ReduceMean", "Sub", "RMSNormalization"]),
    "reshapes": (reshapes, ["Reshape"]),
}


@pytest.mark.parametrize("case", FIRES)
def test_a_pattern_becomes_one_node(case):
    build, expected = FIRES[case]
    assert simplified(build) == expected


HOLDS_BACK = {
    "gate_is_an_output": (lambda m, x: [gate := erf_gate(m, x), half_last(m, x, gate)], "Erf"),
    "gate_is_read_again": (lambda m, x: m.node("Sub", half_last(m, x, gate := erf_gate(m, x)), gate), "Erf"),
    "another_coefficient": (lambda m, x: half_last(m, x, tanh_gate(m, x, 0.0447)), "Tanh"),
    "another_input": (lambda m, x: half_last(m, m.node("Relu", x), erf_gate(m, x)), "Erf"),
    "sum_is_read_again": (lambda m, x: m.node("Mul", plain_layer_norm(m, y := m.node("Add", x, x)), y), "Add"),
    "biased_is_an_output": (lambda m, x: [y := biased(m, x), half_last(m, y, erf_gate(m, y))], "Add"),
    "root_is_an_output": (lambda m, x: [y := root(m, m.node("Mul", x, x)), m.node("Div", x, y)], "Sqrt"),
    "reshape_is_an_output": (lambda m, x: [y := m.node("Flatten", x), m.node("Reshape", y, np.array([-1]))], "Flatten"),
}


@pytest.mark.parametrize("case", HOLDS_BACK)
def test_a_near_miss_stays(case):
    build, kept = HOLDS_BACK[case]
    assert kept in simplified(build)


def test_the_switch_holds_for_other_dimensions_and_gradients_agree():
    m = Model()
    x = m.node("Add", m.node("MatMul", m.input("x", ["batch", 8]), np.outer(SCALE, BIAS) + np.eye(8, dtype=f32)), BIAS)
    proto = m.proto(affine(m, plain_layer_norm(m, half_last(m, x, erf_gate(m, x)))))
    on, off = (tg.load_workload(proto, {"batch": 2}, simplify=flag) for flag in (True, False))
    steps = [tg.make_training(off, "mse"), tg.make_training(on, "mse", simplify=False)]
    for graph, fused in zip([on, off, *steps], [True, False, True, False], strict=True):
        for bound in (graph, tg.load_workload(pickle.loads(pickle.dumps(graph)), {"batch": 3})):
            assert ("BiasGelu" in op_types(bound), "Erf" in op_types(bound)) == (fused, not fused)
    found, expected = (tg.Trainer(step).gradients({"x": X[0], "target": X[1]})[1] for step in steps)
    assert len(tg.make_training(on, "mse").trainable) == len(found) == 4
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["gpt2_tiny", "bert_tiny"])
def test_real_exports_keep_no_spelled_out_gelu(name):
    graph = tg.load_workload(shared(f"corpus/{name}/forward.onnx"), simplify=False)
    gates = {"Erf", "Tanh"}
    before, after = (sum(op_type in gates for op_type in op_types(g)) for g in (graph, simplify(graph)))
    assert before - after == sum("Gelu" in op_type for op_type in op_types(simplify(graph))) > 0
