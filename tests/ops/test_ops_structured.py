"""Products, windows, layout and indexing: a row checks values against ONNX's reference, tiles and gradients."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from operator_checks import check_gradient, check_tiles, lowered, run

RNG = np.random.default_rng(0)


def integers(high, *shape):
    return RNG.integers(-high, high, shape)


def row(op_type, *inputs, outputs=1, **attributes):
    """An input is a shape (random floats), a list or scalar (a constant), an array (data) or None (absent)."""
    return pytest.param(op_type, inputs, outputs, attributes, id=op_type)


IMAGE = (2, 4, 7, 6)
ROWS = [
    row("MatMul", (2, 3, 4), (4, 5)),
    row("MatMul", (2, 1, 3, 4), (1, 3, 4, 5)),
    row("MatMul", (4,), (2, 4, 3)),
    row("MatMul", (4,), (4,)),
    row("MatMul", (3, 0), (0, 2)),
    row("Gemm", (4, 3), (5, 4), (5,), transA=1, transB=1, alpha=0.5, beta=2.0),
    row("Gemm", (3, 4), (4, 5), (3, 1)),
    row("MatMulInteger", integers(99, 3, 4).astype("i1"), integers(99, 4, 2).astype("i1"), np.array(-100, "i1")),
    row("Einsum", (2, 3, 4), (2, 5, 4), equation="...id,...jd->...ji"),
    row("Einsum", (3, 2, 3), (2, 4), (4, 5), equation="iji,jk,kl"),
    row("Einsum", (3, 2), (4,), equation="ij,k->ki"),
    row("Einsum", (3, 1), (4, 2), equation="ij,jk->ik"),
    row("Conv", IMAGE, (3, 4, 3, 2), (3,), strides=(2, 1), pads=(1, 0, 2, 1), dilations=(1, 2)),
    row("Conv", IMAGE, (6, 2, 3, 3), (6,), group=2, auto_pad="SAME_LOWER"),
    row("Conv", IMAGE, (4, 1, 1, 1), group=4, strides=(3, 2), pads=(2, 2, 2, 2)),
    row("Conv", (2, 3, 11), (2, 3, 4), strides=(3,), dilations=(2,)),
    row("Conv", (1, 2, 4, 5, 4), (3, 2, 2, 3, 2), strides=(1, 2, 2), pads=(1,) * 6),
    row("ConvTranspose", (2, 3, 3, 4), (3, 2, 3, 3), (2,), strides=(2, 3), pads=(1, 0, 1, 2), output_padding=(1, 0)),
    row("ConvTranspose", (2, 3, 5), (3, 2, 2), strides=(3,), dilations=(2,)),
    row("MaxPool", IMAGE, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1)),
    row("MaxPool", IMAGE, outputs=2, kernel_shape=(2, 2), strides=(2, 3), dilations=(2, 1), ceil_mode=1),
    row("MaxPool", (1, 1, 6, 6), outputs=2, kernel_shape=(2, 2), strides=(2, 2), storage_order=1),
    row("AveragePool", IMAGE, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1)),
    row(
        "AveragePool",
        (2, 2, 8),
        dilations=(2,),
        kernel_shape=(3,),
        strides=(2,),
        pads=(1, 1),
        ceil_mode=1,
        count_include_pad=1,
    ),
    row("LpPool", IMAGE, kernel_shape=(2, 2), p=3),
    row("GlobalAveragePool", IMAGE),
    row("GlobalMaxPool", IMAGE),
    row("LRN", (4, 4, 3, 2), size=3, alpha=0.5),
    row("MaxUnpool", (1, 1, 2, 2), np.array([[[[5, 2], [8, 15]]]]), kernel_shape=(2, 2), strides=(2, 2)),
    row("Resize", IMAGE, None, [1.0, 1.0, 2.0, 1.5]),
    row(
        "Resize", IMAGE, None, None, [9, 4], axes=(2, 3), mode="linear", coordinate_transformation_mode="align_corners"
    ),
    row("Resize", IMAGE, None, [1.0, 1.0, 0.5, 2.0], mode="cubic", antialias=1, exclude_outside=1),
    row("Reshape", IMAGE, [0, -1, 3]),
    row("Flatten", IMAGE, axis=-1),
    row("Squeeze", (1, 3, 1), [-1]),
    row("Unsqueeze", (2, 3), [3, 0]),
    row("Transpose", IMAGE, perm=(2, 0, 3, 1)),
    row("Expand", (3, 1), [2, 1, 4]),
    row("Tile", (2, 3), [2, 3]),
    row("Concat", (2, 3), (2, 0), (2, 1), axis=-1),
    row("Split", (2, 5), [2, 0, 3], outputs=3, axis=1),
    row("Split", (7,), outputs=3, num_outputs=3),
    row("Slice", IMAGE, [-1, 1], [-99, 99], [2, -1], [-2, 3]),
    row("Pad", (3, 4), [1, 2, 0, 1], ()),
    row("Pad", (3, 4), [2, 3], None, [-1], mode="reflect"),
    row("Pad", (3, 4), [1, 5, 0, 1], mode="wrap"),
    row("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode="CRD"),
    row("SpaceToDepth", (1, 2, 4, 6), blocksize=2),
    row("Trilu", (2, 4, 5), np.array(-1), upper=0),
    row("Identity", (2, 3)),
    row("Shape", IMAGE, start=1, end=-1),
    row("Size", IMAGE),
    row("EyeLike", (3, 4), k=1),
    row("Gather", (3, 5, 2), integers(5, 4, 3), axis=1),
    row("Gather", (2, 3), integers(2, 20)),
    row("Gather", (5, 3), np.array(-2)),
    row("Gather", (3, 5), [[0, -1], [2, 2]], axis=1),
    row("GatherElements", (3, 5), integers(5, 3, 7), axis=1),
    row("GatherND", (3, 4, 2), integers(3, 5, 2)),
    row("GatherND", (2, 4, 3), integers(4, 2, 5, 1), batch_dims=1),
    row("ScatterElements", (3, 5), np.array([[1, -1], [0, 3]]), (2, 2), axis=1),
    row("ScatterElements", (3, 4), integers(3, 6, 4), (6, 4), reduction="max"),
    row("ScatterND", (3, 4, 2), integers(3, 7, 2), (7, 2), reduction="add"),
    row("OneHot", integers(4, 2, 3), np.int64(4), (2,), axis=1),
    row("CumSum", (3, 5), np.int64(1), exclusive=1, reverse=1),
    row("ReverseSequence", (3, 5, 2), np.array([5, 1, 3]), batch_axis=0, time_axis=1),
    row("TopK", (3, 6, 2), [3], outputs=2, axis=1),
    row("Attention", (2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), is_causal=1, softcap=2.0),
    row("Attention", (2, 2, 4), (2, 2, 4), (2, 2, 4), np.tri(2, k=-1, dtype=bool), q_num_heads=2, kv_num_heads=2),
    row("RotaryEmbedding", (2, 2, 3, 6), (5, 2), (5, 2), abs(integers(4, 2, 3)), rotary_embedding_dim=4, interleaved=1),
]


def _reference(op_type, values, outputs, attributes):
    names = ["" if value is None else f"x{i}" for i, value in enumerate(values)]
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], **attributes)
    stored = [numpy_helper.from_array(np.asarray(v), name) for name, v in zip(names, values, strict=True) if name]
    graph = helper.make_graph([node], "one", [], list(map(helper.make_empty_tensor_value_info, node.output)), stored)
    return ReferenceEvaluator(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])).run(None, {})


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "attributes"), ROWS)
def test_operator(op_type, inputs, outputs, attributes):
    rng = np.random.default_rng(1)
    values = [rng.standard_normal(item) if isinstance(item, tuple) else item for item in inputs]
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    slots = [... if isinstance(value, np.ndarray) else value for value in values]
    build = lowered(op_type, *slots, outputs=outputs, **attributes)
    for ours, theirs in zip(run(build, *arrays), _reference(op_type, values, outputs, attributes), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)
    check_tiles(build, *arrays)
    check_gradient(build, *arrays)
