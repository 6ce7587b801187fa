"""ONNX Runtime's forms of products, windows and indexing; work counts; and refusals."""

import numpy as np
import pytest

from operator_checks import built, check_gradient, check_tiles, lowered, run
from tilegrad.errors import TilegradError
from tilegrad.ops import OPERATORS, Backward, Family
from tilegrad.ops.products.matmul import matmul

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape)


X, FILTERS, ROWS = normal(2, 4, 7, 6), normal(4, 2, 3, 3), RNG.integers(-4, 4, (2, 3, 5, 2))
WINDOW = {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 0, 1, 1)}
GROUPED = {**WINDOW, "group": 2}
SHAPE = list(X.shape)

# (operator, its inputs after X, the inputs of its gradient with ... for the output's gradient, attributes)
LINEAR = [
    ("Conv", [FILTERS], [..., X, FILTERS], GROUPED),
    ("ConvTranspose", [FILTERS], [..., X, FILTERS], {**GROUPED, "output_padding": (1, 0)}),
    ("AveragePool", [], [...], WINDOW),
    ("Slice", [[5], [0], [2], [-2]], [..., SHAPE, [5], [0], [2], [-2]], {}),
    ("Gather", [ROWS], [SHAPE, ROWS, ...], {"axis": 2}),
    ("GatherElements", [ROWS], [..., SHAPE, ROWS], {"axis": 2}),
    ("GatherND", [ROWS], [SHAPE, ROWS, ...], {"batch_dims": 1}),
    ("Resize", [None, [1, 1, 2, 0.5]], [..., X, None, [1, 1, 2, 0.5]], {"mode": "linear"}),
    ("Resize", [None, None, [2, 4, 9, 12]], [..., X], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "gradient_inputs", "attributes"), LINEAR, ids=[r[0] for r in LINEAR])
def test_gradient_operator_is_the_transpose(op_type, inputs, gradient_inputs, attributes):
    [y] = run(lowered(op_type, ..., *inputs, **attributes), X)
    dy, backward = normal(*y.shape), lowered(op_type + "Grad", *gradient_inputs, declared=[X.shape], **attributes)
    assert np.sum(run(backward, dy)[0] * X) == pytest.approx(np.sum(dy * y))
    check_tiles(backward, dy)
    check_gradient(backward, dy)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_weight_and_bias_gradients(op_type):
    [y] = run(lowered(op_type, **GROUPED), X, FILTERS)
    dy, backward = normal(*y.shape), lowered(op_type + "Grad", outputs=3, **GROUPED)
    _, dw, db = run(backward, dy, X, FILTERS)
    assert np.sum(dw * FILTERS) == pytest.approx(np.sum(dy * y))
    np.testing.assert_allclose(db, dy.sum((0, 2, 3)))
    check_gradient(backward, dy, X, FILTERS)


def test_max_pool_never_picks_padding():
    build = lowered("MaxPool", outputs=2, kernel_shape=(2,), pads=(1, 1))
    values, indices = run(build, np.array([[[-128, -128, 5]]], np.int8))
    assert (values.ravel().tolist(), indices.ravel().tolist()) == ([-128, -128, 5, 5], [0, 0, 2, 2])
    backward = lowered("MaxPoolGrad", declared=[(1, 1, 3)], kernel_shape=(2,), pads=(1, 1))
    assert run(backward, np.array([[[1, 2, np.inf, 8]]]), indices)[0].ravel().tolist() == [3, 0, np.inf]


def test_overhang_of_an_average_pool_counts_as_in_pytorch():
    build = lowered("AveragePool", kernel_shape=(3,), strides=(2,), pads=(1, 1), ceil_mode=1, count_include_pad=1)
    np.testing.assert_allclose(run(build, np.ones((1, 1, 8)))[0].ravel(), [2 / 3, 1, 1, 1, 1 / 2])
    assert "overhang" in built(build, np.ones((1, 1, 8)))[0].notes[0]


def test_scatter_mean_includes_the_data_and_rounds_down():
    build, indices = lowered("ScatterElements", reduction="mean"), np.array([0, 0, 1])
    assert run(build, np.array([-2, 8, 9]), indices, np.array([-3, -3, 5]))[0].tolist() == [-3, 6, 9]
    check_gradient(build, normal(3), indices, normal(3))


@pytest.mark.parametrize(
    ("build", "others"),
    [
        (lowered("Conv", **GROUPED), [FILTERS]),
        (lowered("ConvTranspose", **GROUPED), [FILTERS]),
        (lowered("MaxPool", **WINDOW), []),
        (lowered("AveragePool", **WINDOW), []),
        (lowered("MatMul"), [normal(6, 2)]),
        (lowered("Gather", axis=1), [ROWS]),
        (lowered("TopK", ..., [2], outputs=2), []),
    ],
)
def test_empty_batch(build, others):
    assert run(build, X[:0], *others)[0].shape == (0, *run(build, X, *others)[0].shape[1:])
    check_gradient(build, X[:0], *others)


def test_fused_forms():
    a, b = normal(4, 2, 3), normal(2, 5, 4)
    [product] = run(lowered("FusedMatMul", transA=1, transB=1, transBatchA=1, alpha=0.5), a, b)
    np.testing.assert_allclose(product, 0.5 * a.transpose(1, 2, 0) @ b.mT)
    [clipped] = run(lowered("FusedConv", activation="Clip", activation_params=(0.0, 6.0), **GROUPED), X, FILTERS)
    np.testing.assert_allclose(clipped, run(lowered("Conv", **GROUPED), X, FILTERS)[0].clip(0, 6))
    [leaky] = run(lowered("FusedGemm", activation="LeakyRelu", activation_alpha=0.25), b[0], a[:, 0])
    np.testing.assert_allclose(leaky, np.maximum(b[0] @ a[:, 0], b[0] @ a[:, 0] / 4))


def test_negative_pads_crop():
    assert run(lowered("Pad", ..., [-1, 2]), np.arange(1.0, 4))[0].tolist() == [2, 3, 0, 0]
    assert run(lowered("Pad", ..., [-4, 2]), np.arange(1.0, 4))[0].tolist() == [0]


def test_convolution_in_bands_equals_one_band(monkeypatch):
    def build(builder, x, weight):
        y = lowered("Conv", **GROUPED)(builder, x, weight)
        return [y, *lowered("ConvGrad", outputs=2, **GROUPED)(builder, y, x, weight)]

    whole = run(build, X, FILTERS)
    for name in ("_PATCH_ELEMENTS", "_LEAST_COLUMNS"):
        monkeypatch.setattr(f"tilegrad.ops.products.convolution_kernels.{name}", 12)
    for banded, expected in zip(run(build, X, FILTERS), whole, strict=True):
        np.testing.assert_allclose(banded, expected)


def _product_nests(builder):
    for node in builder.nodes:
        if OPERATORS[node.op].family is Family.PRODUCT:
            operands = ([builder.tensors[name] for name in names] for names in (node.inputs, node.outputs))
            yield OPERATORS[node.op].nest(node.attrs, *operands)


def test_transposed_convolution_takes_a_declared_shape_and_counts_no_inserted_zeros():
    build = lowered("ConvTranspose", declared=[(2, 4, 14, 12)], strides=(2, 2), pads=(1,) * 4, group=2)
    builder, _, [y] = built(build, X, FILTERS)
    [nest] = _product_nests(builder)
    assert y.shape == (2, 4, 14, 12)
    assert "output_padding=[1, 1]" in builder.notes[0]
    assert nest.points(nest.box) == X.size * 2 * 9


def test_weight_gradient_of_a_batched_product_is_one_contraction():
    builder, inputs, outputs = built(matmul, normal(2, 3, 4), normal(4, 5))
    OPERATORS["contract"].gradient(Backward(builder, builder.nodes[0].attrs, inputs, outputs, outputs, (False, True)))
    _, nest = _product_nests(builder)
    assert [(loop.label, loop.size) for loop in nest.loops] == [("OX", 4), ("K", 5), ("C", 2), ("C", 3)]


@pytest.mark.parametrize(
    ("build", "arrays", "message"),
    [
        (lowered("MatMul"), [normal(2, 3), normal(4, 5)], "an axis of 3 meets one of 4"),
        (lowered("Conv"), [X, FILTERS], "needs samples of"),
        (lowered("Conv", group=3), [X, FILTERS], "group=3"),
        (lowered("MaxPool", kernel_shape=(9, 9)), [X], "a window of 9"),
        (lowered("AveragePoolGrad", **WINDOW), [X], "shape of the pool's input"),
        (lowered("Gather"), [X, np.array([0, 2])], "index 2, outside an axis of 2"),
        (lowered("GatherND"), [X, np.array([[0, 4]])], "index 4, outside an axis of 4"),
        (lowered("Reshape", ..., [5, -1]), [X], "cannot become"),
        (lowered("Split", ..., [1, 2], outputs=2), [X], "do not make up"),
        (lowered("Pad", ..., [0] * 8, mode="mirror"), [X], "mode='mirror'"),
        (lowered("Einsum", equation="ij->ik"), [normal(2, 2)], "does not suit"),
        (lowered("Range", 0, 5, 0), [], "has no end"),
    ],
)
def test_bad_input_is_explained(build, arrays, message):
    with pytest.raises(TilegradError, match=message):
        run(build, *arrays)
