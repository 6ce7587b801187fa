"""Operators that a user registers."""

import numpy as np
import onnx.parser
import pytest

import tilegrad as tg
from operator_checks import check_gradient, check_tiles
from tilegrad.ops import OPERATORS
from tilegrad.ops.core.lowering import USER_LOWERINGS

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 4


@pytest.fixture(autouse=True)
def forget_definitions():
    yield
    USER_LOWERINGS.clear()
    for name in [name for name in OPERATORS if name.startswith("user:")]:
        del OPERATORS[name]


def load(body="y = lab.Mine(x)", rows=3):
    header = '<ir_version: 8, opset_import: ["": 17, "lab": 1]>'
    text = f"{header} g (float[{rows}, 4] x) => (float[?, ?] y) <float[4] w = {{1, 2, 3, 4}}> {{ {body} }}"
    return tg.load_workload(onnx.parser.parse_model(text))


def test_a_decorated_function_runs_with_its_attributes():
    @tg.register_operator("Mine")
    def mine(x, gain=1.0):
        return gain * x**2

    assert mine(3) == 9
    np.testing.assert_array_equal(tg.run(load("y = lab.Mine<gain=2.0>(x)"), {"x": X})["y"], 2 * X**2)
    with pytest.raises(tg.TilegradError, match="'other' is not supported"):
        load("y = lab.Mine<other=2.0>(x)")


def test_it_trains_and_is_costed():
    tg.register_operator("Mine", lambda x, w: x * w**2, lambda dy, x, w: (dy * w**2, 2 * dy * x * w), weights=[1])
    step = tg.make_training(load("y = lab.Mine(x, w)"), loss="mse", optimizer=tg.SGD(lr=0.1))
    _, gradients = tg.Trainer(step).gradients({"x": X, "target": np.zeros_like(X)})
    np.testing.assert_allclose(gradients["w"], 4 * np.arange(1, 5) ** 3 * (X**2).sum(0) / X.size, rtol=1e-6)
    result = tg.analyze(step, "edge_npu")
    assert "Mine" in set(result.operators["op_type"])
    assert tg.audit(result) == []


def test_registering_again_replaces_the_kernel_and_the_cost():
    cycles = []
    for function, operations in ((np.sin, 1), (np.cos, 5000)):
        tg.register_operator("Mine", function, operations=operations)
        np.testing.assert_array_equal(tg.run(load(), {"x": X})["y"], function(X))
        cycles.append(tg.analyze(load(rows=512), "edge_npu").summary["latency_cycles"])
    assert cycles[1] > 2 * cycles[0]


FORMS = {
    "broadcast": (lambda a, b: a * b, lambda dy, a, b: (dy * b, dy * a), {}, [(3, 1, 5), (4, 5)]),
    "reduced": (
        lambda a, b: a @ b,
        lambda dy, a, b: (dy @ b.T, a.T @ dy),
        {"signature": "ik,kj->ij", "reduced": "k"},
        [(4, 6), (6, 5)],
    ),
    "norm": (
        lambda x: np.linalg.norm(x, axis=-1),
        lambda dy, x: x * (dy / np.linalg.norm(x, axis=-1))[..., None],
        {"signature": "...i->..."},
        [(3, 4, 5)],
    ),
    "whole": (lambda x: x[:, ::-1], lambda dy, x: dy[:, ::-1], {"signature": "bi->bi", "whole": "i"}, [(4, 6)]),
    "two_outputs": (lambda x: (2 * x, x * x), lambda dy, x: 2 * dy[0] + 2 * x * dy[1], {"signature": "i->i,i"}, [(6,)]),
    "shape_rule": (lambda x: x.T, lambda dy, x: dy.T, {"shape": lambda x: x[::-1]}, [(4, 6)]),
    "both": (
        lambda x: x.repeat(2, 1),
        lambda dy, x: dy[:, ::2] + dy[:, 1::2],
        {"signature": "bi->bo", "shape": lambda x: (x[0], 2 * x[1])},
        [(4, 3)],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_tiles_and_differentiates(form):
    kernel, gradient, arguments, shapes = FORMS[form]
    tg.register_operator("Mine", kernel, gradient, **arguments)
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in shapes]
    for check in (check_tiles, check_gradient):
        check(lambda builder, *tensors: builder.add_many("user:Mine", *tensors), *arrays)


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (lambda x: x.sum(0), {}, r"Mine returned the shape \[4\] .* \[3, 4\] is expected"),
        (lambda x: None, {}, "returned None"),
        (lambda x: (x, x), {}, "2 values, not 1"),
        (lambda x: np.negative(x, out=x), {}, "read-only"),
        (abs, {"signature": "i->i"}, "does not suit inputs"),
        (abs, {"signature": "ij"}, "malformed"),
        (abs, {"signature": "ij->ik"}, "Add a shape= rule"),
        (abs, {"signature": "ij->i", "reduced": "i"}, "reduced='i'"),
        (abs, {"shape": lambda x: "wide"}, "shape rule of Mine returned 'wide'"),
        (abs, {"domain": "other"}, "lab.Mine"),
        (abs, {"operations": 0}, "from 1 to"),
        (3, {}, "Give a function"),
    ],
)
def test_mistakes_are_named(kernel, arguments, message):
    def attempt():
        tg.register_operator("Mine", kernel, **arguments)
        tg.run(load(), {"x": X})

    with pytest.raises(tg.TilegradError, match=message):
        attempt()


def test_a_built_in_name_is_free_only_in_another_domain():
    with pytest.raises(tg.TilegradError, match="Relu is built in"):
        tg.register_operator("Relu", np.negative)
    tg.register_operator("Relu", np.negative, domain="lab")
    np.testing.assert_array_equal(tg.run(load("h = Relu(x) y = lab.Relu(h)"), {"x": X})["y"], -X)
