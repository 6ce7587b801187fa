"""Element-wise functions, reductions, normalisations and losses: a row an operator, checked three ways."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from operator_checks import check_gradient, check_tiles, lowered, run

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def positive(*shape):
    return RNG.uniform(0.2, 0.9, shape).astype(np.float32)


def integers(*shape, low=-9, high=9, dtype=np.int32):
    return RNG.integers(low, high, shape).astype(dtype)


def row(op_type, *arrays, outputs=1, opset=None, **attributes):
    return pytest.param(op_type, arrays, outputs, opset, attributes, id=op_type)


X, Y, UNIT, IMAGE = normal(3, 4, 5), normal(4, 1), positive(3, 4, 5), normal(2, 6, 3, 4)
FLAGS, WHOLE, DIVISORS = X > 0, integers(3, 4, 5), np.array([-3, 2, 4, -5, 7], np.int32)
LABELS, WITH_ZEROS = integers(3, 5, low=0, high=4, dtype=np.int64), np.float32([[0, 2, 3], [0, 0, 4], [1, 2, 3]])
ON_ANY_NUMBER = (
    "Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor Gelu HardSwish Mish Neg Relu Round Selu Sigmoid Sign Sin Sinh "
    "Softplus Softsign Tanh IsNaN"
)
REDUCTIONS = "Sum Mean Max Min Prod SumSquare L1 L2 LogSum LogSumExp"
ROWS = [
    *(row(name, 2 * X) for name in ON_ANY_NUMBER.split()),
    *(row(name, UNIT) for name in ("Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan")),
    *(row(name, X, alpha=0.7) for name in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Swish", "ThresholdedRelu")),
    row("Acosh", UNIT + 1),
    row("Shrink", X, bias=0.2, lambd=0.4),
    row("Gelu", X, approximate="tanh"),
    row("PRelu", X, Y),
    row("IsInf", np.float32([1, np.inf, -np.inf]), detect_negative=0),
    *(row(name, X, Y) for name in ("Add", "Sub", "Mul", "Div", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
    *(row(name, X, Y, normal(5)) for name in ("Sum", "Mean", "Max", "Min")),
    *(row(name, FLAGS, Y > 0) for name in ("And", "Or", "Xor")),
    *(row(name, WHOLE, DIVISORS) for name in ("Div", "Mod", "Equal", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    row("Not", FLAGS),
    row("BitwiseNot", WHOLE),
    row("BitShift", np.uint8([1, 4, 9]), np.uint8([1, 2, 3]), direction="LEFT"),
    row("Mod", X, positive(5), fmod=1),
    row("Pow", UNIT, Y),
    row("Pow", X, np.int64([1, 2, 3, 0, 2])),
    row("Where", FLAGS, Y, X),
    row("Clip", X, np.float32(-0.5), np.float32(0.7)),
    row("Clip", WHOLE.astype(np.int8), np.int8(-2)),
    row("Cast", X, to=6),
    *(row(f"Reduce{name}", UNIT, opset=12, axes=(2, 0), keepdims=0) for name in REDUCTIONS.split()),
    *(row(f"Reduce{name}", UNIT[0]) for name in REDUCTIONS.split()),
    *(row(f"Reduce{name}", WHOLE.astype(np.int8), opset=12, axes=(1,)) for name in ("Max", "Min")),
    row("ReduceProd", WITH_ZEROS, opset=12, axes=(1,)),
    *(row(name, WHOLE // 5, axis=1, select_last_index=last) for name in ("ArgMax", "ArgMin") for last in (0, 1)),
    *(row(name, X, axis=axis) for name in ("Softmax", "LogSoftmax", "Hardmax") for axis in (0, -1)),
    row("LayerNormalization", X, normal(4, 5), normal(4, 5), axis=1),
    row("LayerNormalization", X, normal(5), epsilon=0.1),
    row("RMSNormalization", X, normal(5)),
    row("BatchNormalization", IMAGE, normal(6), normal(6), normal(6), positive(6)),
    row("BatchNormalization", IMAGE, normal(6), normal(6), normal(6), positive(6), training_mode=1, outputs=3),
    row("InstanceNormalization", IMAGE, normal(6), normal(6)),
    row("MeanVarianceNormalization", IMAGE),
    *(row("LpNormalization", UNIT, p=order, axis=1) for order in (1, 2)),
    row("LRN", normal(4, 4, 2, 2), size=3, alpha=0.5),
    *(
        row(name, X, LABELS, *weight, reduction=reduction, **ignored)
        for name in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
        for reduction in ("mean", "sum", "none")
        for weight, ignored in (((), {}), ((), {"ignore_index": 2}), ((positive(4),), {"ignore_index": 0}))
    ),
    row("SoftmaxCrossEntropyLoss", X, LABELS, outputs=2),
]


def reference(op_type, arrays, outputs, opset, attributes):
    names, results = [f"x{i}" for i in range(len(arrays))], [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [helper.make_empty_tensor_value_info(name) for name in names],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    return ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(zip(names, arrays, strict=True)))


@pytest.mark.parametrize(("op_type", "arrays", "outputs", "opset", "attributes"), ROWS)
def test_values_tiles_and_gradients(op_type, arrays, outputs, opset, attributes):
    arrays, opset = [np.asarray(array) for array in arrays], opset or 24
    build = lowered(op_type, outputs=outputs, opset=opset, **attributes)
    # The reference's own Mean cannot broadcast.
    shown = np.broadcast_arrays(*arrays) if op_type == "Mean" else arrays
    for ours, expected in zip(run(build, *arrays), reference(op_type, shown, outputs, opset, attributes), strict=True):
        assert ours.shape == expected.shape
        np.testing.assert_allclose(ours, expected, rtol=2e-5, atol=1e-6)
    check_tiles(build, *arrays, rounds=1)
    check_gradient(build, *arrays)


@pytest.mark.parametrize("op_type", [*ON_ANY_NUMBER.split(), "Elu", "Swish", "ReduceSum", "ReduceLogSumExp"])
def test_scalars_and_empty_tensors(op_type):
    build = lowered(op_type)
    np.testing.assert_array_equal(run(build, np.array(0.3))[0], run(build, np.array([0.3]))[0][0])
    check_gradient(build, np.array(0.3))
    assert run(build, np.zeros((0, 2), np.float32))[0].shape == ((1, 1) if "Reduce" in op_type else (0, 2))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, 0.5, 2.5])
def test_constant_powers(exponent):
    build = lowered("Pow", ..., np.float32(exponent))
    np.testing.assert_allclose(run(build, UNIT)[0], UNIT.astype(float) ** exponent, rtol=1e-6)
    check_gradient(build, UNIT)


def test_softmax_before_opset_13_joins_the_last_axes():
    expected = np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)
    np.testing.assert_allclose(run(lowered("Softmax", opset=11), X)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("elements", [6, 2], ids=["a channel", "a group"])
def test_group_normalization(elements):
    build, scale, bias = lowered("GroupNormalization", num_groups=2), normal(elements), normal(elements)
    groups = IMAGE.reshape(2, 2, -1)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    gain, shift = (np.repeat(vector, 6 // elements)[:, None, None] for vector in (scale, bias))
    expected = standard.reshape(IMAGE.shape) * gain + shift
    np.testing.assert_allclose(run(build, IMAGE, scale, bias)[0], expected, rtol=1e-5, atol=1e-6)
    check_tiles(build, IMAGE, scale, bias)
    check_gradient(build, IMAGE, scale, bias)
