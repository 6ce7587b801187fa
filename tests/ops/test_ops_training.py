"""ONNX Runtime's fused and gradient operators, dropout, the optimizer updates, and the accuracy of erf."""

import math

import numpy as np
import pytest

from operator_checks import built, check_gradient, check_tiles, lowered, run
from tilegrad.errors import TilegradError
from tilegrad.graph import Role
from tilegrad.ops.elementwise.dropout import dropout
from tilegrad.ops.training.losses import cross_entropy, pointwise_loss
from tilegrad.ops.training.optimizers import adam_update, clip_factor, sgd_update

RNG = np.random.default_rng(1)
X, OTHER, DY = RNG.standard_normal((3, 3, 4, 5))
SCALE, BIAS, CHANNELS = RNG.uniform(0.5, 2, 5), RNG.standard_normal(5), RNG.uniform(0.5, 2, 4)
LABELS = RNG.integers(0, 4, (3, 5))


def apply(op_type, *arrays, **options):
    return run(lowered(op_type, **options), *map(np.asarray, arrays))[0]


def statistics(axes, centered=True):
    mean = X.mean(axes, keepdims=True) * centered
    return mean, 1 / np.sqrt(((X - mean) ** 2).mean(axes, keepdims=True) + 1e-5)


NORMED = apply("LayerNormalization", X, SCALE, BIAS)
# The forward operator and its inputs, the gradient operator and its inputs after dy, and shared attributes.
GRADIENTS = [
    *((name, [X], f"{name}Grad", [apply(name, X)], {}) for name in ("Relu", "LeakyRelu", "Sigmoid", "Tanh")),
    *((name, [X], f"{name}Grad", [X], {}) for name in ("Gelu", "FastGelu", "QuickGelu")),
    *((name, [X], f"{name}Grad_13", [apply(name, X, axis=1)], {"axis": 1}) for name in ("Softmax", "LogSoftmax")),
    *((name, [X], f"{name}Grad", [apply(name, X, opset=11)], {"opset": 11}) for name in ("Softmax", "LogSoftmax")),
    ("BiasGelu", [X, BIAS], "BiasGeluGrad_dX", [X, BIAS], {}),
    ("FastGelu", [X, BIAS], "BiasFastGeluGrad_dX", [X, BIAS], {}),
    ("Div", [X, SCALE], "DivGrad", [X, SCALE], {}),
    ("LayerNormalization", [X, SCALE, BIAS], "LayerNormalizationGrad", [X, SCALE, *statistics(2)], {}),
    (
        "LayerNormalization",
        [X, SCALE, BIAS],
        "InvertibleLayerNormalizationGrad",
        [NORMED, SCALE, BIAS, statistics(2)[1]],
        {},
    ),
    (
        "SimplifiedLayerNormalization",
        [X, SCALE],
        "SimplifiedLayerNormalizationGrad",
        [X, SCALE, statistics(2, centered=False)[1]],
        {},
    ),
    (
        "BatchNormInternal",
        [X, *[CHANNELS] * 4],
        "BatchNormalizationGrad",
        [X, CHANNELS, *(array.ravel() for array in statistics((0, 2)))],
        {},
    ),
    *(
        (
            "SoftmaxCrossEntropyLoss",
            [X, LABELS, CHANNELS],
            "SoftmaxCrossEntropyLossGrad",
            [apply("LogSoftmax", X, axis=1), LABELS, CHANNELS],
            {"reduction": reduction, "ignore_index": 1},
        )
        for reduction in ("mean", "sum", "none")
    ),
]


@pytest.mark.parametrize(
    ("forward", "inputs", "backward", "saved", "options"), GRADIENTS, ids=[g[2] for g in GRADIENTS]
)
def test_gradient_operators_match_central_differences(forward, inputs, backward, saved, options):
    dy = np.asarray(RNG.standard_normal(apply(forward, *inputs, **options).shape))
    build = lowered(backward, outputs=3, **options)
    check_tiles(build, dy, *saved, rounds=1)
    for position, gradient in enumerate(run(build, dy, *saved)):
        step = 1e-6 * RNG.standard_normal(inputs[position].shape)
        above, below = (
            apply(forward, *(a + sign * step if i == position else a for i, a in enumerate(inputs)), **options)
            for sign in (1, -1)
        )
        assert gradient.shape == step.shape
        assert np.sum(gradient * step) == pytest.approx(np.sum((above - below) * dy) / 2, rel=1e-5, abs=1e-13)


def test_fused_operators_equal_their_parts():
    skipped = apply("SkipLayerNormalization", X, OTHER, SCALE, BIAS, SCALE, epsilon=1e-5)
    np.testing.assert_allclose(skipped, apply("LayerNormalization", X + OTHER + SCALE, SCALE, BIAS))
    for inner, bias in ((1, OTHER[:, :1]), (0, OTHER[:1])):
        fused = apply("BiasSoftmax", X, bias, axis=2, is_inner_broadcast=inner)
        np.testing.assert_allclose(fused, apply("Softmax", X + bias))
    np.testing.assert_allclose(run(lowered("BiasDropout"), X, BIAS, OTHER)[0], X + BIAS + OTHER)
    assert apply("ReduceAllL2", [3.0], [[4.0, 12.0]]) == 13
    assert apply("Scale", [3.0], 2, scale_down=1) == 1.5


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-7), (np.float64, 1e-14)])
def test_erf_is_accurate(dtype, tolerance):
    x = np.concatenate([np.linspace(-12, 12, 70_001), [1e-20, 1e4, -1e30, np.inf, np.nan]]).astype(dtype)
    np.testing.assert_allclose(apply("Erf", x), [math.erf(value) for value in x], rtol=tolerance)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_is_refused(label):
    with pytest.raises(TilegradError, match=f"label {label} is out of range.*4 classes"):
        run(cross_entropy, X, np.full((3, 5), label))


def test_cross_entropy_of_half_logits_on_the_last_axis():
    (loss,) = run(lambda b, x, labels: cross_entropy(b, x, labels, -1), np.zeros((2, 3, 7), np.float16), LABELS[:2, :3])
    assert loss.dtype == np.float32
    assert loss == pytest.approx(math.log(7))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("mse", (X - OTHER) ** 2), ("l1", abs(X - OTHER)), ("bce_with_logits", np.log(1 + np.exp(X)) - X * OTHER)],
)
def test_pointwise_losses(kind, expected):
    def build(builder, prediction, target):
        return pointwise_loss(builder, kind, prediction, target)

    assert run(build, X, OTHER)[0] == pytest.approx(expected.mean())
    check_tiles(build, X, OTHER)
    check_gradient(build, X, OTHER)


def mask(seed, counter):
    def build(builder, x):
        builder.declare("random_counter", (), np.int64, Role.INPUT, np.array(counter))
        return dropout(builder, x, 0.25, seed)

    return run(build, np.ones((400, 500)))[0] != 0


def test_dropout_bits_are_repeatable_and_independent():
    kept = mask(1, 0)
    np.testing.assert_array_equal(kept, mask(1, 0))
    assert kept.mean() == pytest.approx(0.75, abs=0.005)  # five standard deviations
    for other in (mask(2, 0), mask(1, 1), np.roll(kept, 1, 0), np.roll(kept, 1, 1)):
        assert (kept & other).mean() == pytest.approx(0.75**2, abs=0.007)


def test_dropout_tiles_and_gradient():
    build = lowered("Dropout", ..., 0.5, True, outputs=2, seed=3)
    output, kept = run(build, X)
    np.testing.assert_array_equal(output, 2 * X * kept)
    np.testing.assert_array_equal(run(lowered("DropoutGrad", ..., ..., 0.5, True), DY, kept)[0], 2 * DY * kept)
    check_tiles(build, X)
    check_gradient(build, X)
    assert [node.op for node in built(lowered("Dropout", ..., 0.5, False), X)[0].nodes] == ["reshape"]


@pytest.mark.parametrize("mode", ["adam", "adamw", "onnxruntime"])
def test_adam_follows_the_published_formulas(mode):
    def build(builder, *tensors):
        return adam_update(builder, *tensors, beta1=0.8, beta2=0.9, epsilon=0.01, weight_decay=0.3, mode=mode)

    arrays = (X, DY, OTHER, OTHER**2, np.array(0.1), np.array(3))
    gradient = DY + 0.3 * X if mode == "adam" else DY
    first, second = 0.8 * OTHER + 0.2 * gradient, 0.9 * OTHER**2 + 0.1 * gradient**2
    if mode == "onnxruntime":
        weight = (X - 0.1 * math.sqrt(1 - 0.9**3) / (1 - 0.8**3) * first / (np.sqrt(second) + 0.01)) * 0.97
    else:
        change = 0.1 * first / (1 - 0.8**3) / (np.sqrt(second / (1 - 0.9**3)) + 0.01)
        weight = X * (0.97 if mode == "adamw" else 1) - change
    np.testing.assert_allclose(run(build, *arrays), [weight, first, second])
    check_tiles(build, *arrays)


@pytest.mark.parametrize(
    ("options", "step", "velocity", "weight"),
    [
        ({"weight_decay": 1}, 2, 5, 0.5),
        ({"nesterov": True}, 2, 4, 0.6),
        ({"dampening": 0.5}, 2, 3, 0.7),
        ({"dampening": 0.5}, 1, 4, 0.6),
    ],
)
def test_sgd_with_momentum(options, step, velocity, weight):
    arrays = map(np.array, (1.0, 2.0, 0.1, 4.0, step))  # weight, gradient, rate, velocity
    results = run(lambda builder, *tensors: sgd_update(builder, *tensors, momentum=0.5, **options), *arrays)
    np.testing.assert_allclose(results, [weight, velocity])


def test_clipping_spares_small_gradients():
    assert run(lambda builder, *tensors: clip_factor(builder, tensors, 100.0), X, BIAS)[0] == 1


@pytest.mark.parametrize(
    ("op_type", "flag", "expected"),
    [
        ("InPlaceAccumulatorV2", [], X + BIAS),
        ("InPlaceAccumulatorV2", [False], X + BIAS),
        ("InPlaceAccumulatorV2", [True], 0 * X + BIAS),
        ("InPlaceAccumulator", [True], X + BIAS),
        ("InPlaceAccumulator", [False], X),
    ],
)
def test_accumulators(op_type, flag, expected):
    build, arrays = lowered(op_type, outputs=2), (X, BIAS, *map(np.array, flag))
    np.testing.assert_array_equal(run(build, *arrays)[-1], expected)
    builder, inputs, outputs = built(build, *arrays)
    assert builder.updates == {inputs[0].name: outputs[-1].name}
    check_tiles(build, *arrays)


def test_a_probability_near_one_keeps_its_logarithm():
    logits = np.float32([[0, -30]])
    assert apply("LogSoftmax", logits)[0, 0] == pytest.approx(-math.exp(-30), rel=1e-5, abs=0)
    assert run(cross_entropy, logits, np.array([0]))[0] == pytest.approx(math.exp(-30), rel=1e-5, abs=0)
