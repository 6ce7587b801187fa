"""`tg.run`: what it binds, refuses, frees and hands back."""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import tilegrad as tg
from onnx_models import Model


def load(text, **dims):
    header = '<ir_version: 8, opset_import: ["": 18, "com.microsoft": 1]>'
    return tg.load_workload(onnx.parser.parse_model(f"{header} model {text}"), dims=dims)


def floats(*values):
    return np.array(values, np.float32)


def affine():
    return load(
        """(float[n, 2] x, float[n, 1] shift) => (float[n, 1] y) <float[2, 1] w = {1, 10}>
        { product = MatMul(x, w)  y = Add(product, shift) }""",
        n=1,
    )


def test_dimensions_are_bound_for_each_batch():
    graph = affine()
    for rows in (3, 1, 2, 3):
        x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        result = tg.run(graph, {"x": x, "shift": x[:, :1]})
        np.testing.assert_array_equal(result["y"], x @ [[2], [10]])


def test_weights_can_be_replaced_and_inner_tensors_asked_for():
    graph, batch = affine(), {"x": [[1, 2], [3, 4]], "shift": [[0.5], [0.5]]}
    result = tg.run(graph, batch | {"w": [[1], [1]]}, outputs=["product"])
    assert {name: array.tolist() for name, array in result.items()} == {"y": [[3.5], [7.5]], "product": [[3], [7]]}
    assert tg.run(graph, batch)["y"].tolist() == [[21.5], [43.5]]
    assert tg.run(replace(graph, values={"w": floats([0], [1])}), batch)["y"].tolist() == [[2.5], [4.5]]
    with pytest.raises(tg.TilegradError, match="Did you mean 'product'"):
        tg.run(graph, batch, outputs=["products"])


def test_inputs_may_decide_shapes():
    graph = load("""(float[6] x, int64[2] shape, int64[1] axes) => (float[a, b] y)
        { matrix = Reshape(x, shape)  y = ReduceSum(matrix, axes) }""")
    x = floats(0, 1, 2, 3, 4, 5)
    for shape, axis in (([2, 3], 0), ([3, 2], 0), ([2, 3], 1)):
        result = tg.run(graph, {"x": x, "shape": shape, "axes": [axis]})
        np.testing.assert_array_equal(result["y"], x.reshape(shape).sum(axis, keepdims=True), strict=True)
    with pytest.raises(tg.TilegradError, match="Reshape"):
        tg.run(graph, {"x": x, "shape": [4, 2], "axes": [0]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shift": None}, r"lacks 'shift' \(float32\[n, 1\]\)"),
        ({"shift": None, "shifts": [[1]]}, "'shifts' is not an input of model. Did you mean 'shift'"),
        ({"product": [[1]]}, "'product' is not an input"),
        ({"x": floats(1, 2)}, r"shape \[2\], but model takes float32\[n, 2\]"),
        ({"x": floats([1, 2, 3])}, r"shape \[1, 3\], but model needs \[1, 2\]"),
        ({"x": floats([1, 2], [3, 4])}, r"'shift' .* needs \[2, 1\] when the batch has n=2"),
        ({"x": np.zeros((0, 2), np.float32)}, "Make n at least 1"),
        ({"x": np.array([[1, 2]])}, "int64, but must be float32"),
        ({"x": np.array([[1.0, 2.0]])}, "float64, but must be float32"),
        ({"x": [["a", "b"]]}, "must be float32"),
        ({"x": [[1, 2], [3]]}, "not an array"),
        ({"w": floats(1, 2)}, r"'w' has the shape \[2\]"),
    ],
)
def test_bad_inputs(change, message):
    batch = {name: value for name, value in ({"x": [[1, 2]], "shift": [[1]]} | change).items() if value is not None}
    with pytest.raises(tg.TilegradError, match=message):
        tg.run(affine(), batch)


def test_integers_of_another_width_must_fit():
    graph = load("(int8[1] x) => (int8[1] y) { y = Neg(x) }")
    np.testing.assert_array_equal(tg.run(graph, {"x": np.array([127])})["y"], np.int8([-127]), strict=True)
    with pytest.raises(tg.TilegradError, match="holds 128, which int8 cannot"):
        tg.run(graph, {"x": np.array([128])})


def test_every_result_is_rounded_to_its_type():
    graph = load("(float16[2] x, float16[2] d) => (float16[2] y) { total = Add(x, d)  y = Sub(total, x) }")
    # 2049 is a tie between float16's 2048 and 2050, and 120000 is beyond its 65504.
    result = tg.run(graph, {"x": [2048, 60000], "d": [1, 60000]})
    np.testing.assert_array_equal(result["y"], np.float16([0, np.inf]), strict=True)


def test_results_share_no_memory():
    graph = load("""(float[2, 2] x) => (float[2, 2] same, float[2, 2] turned, float[2, 2] stored, float[2, 2] wide)
        <float[2, 2] w = {1, 2, 3, 4}, float one = {1}, int64[2] shape = {2, 2}>
        { same = Identity(x)  turned = Transpose(x)  stored = Identity(w)  wide = Expand(one, shape) }""")
    x = floats([1, 2], [3, 4])
    for _ in range(2):
        for name, array in tg.run(graph, {"x": x}).items():
            assert array.flags.c_contiguous
            assert array.sum() == (4 if name == "wide" else 10)
            array[...] = 0
    assert x.flags.writeable
    assert x.sum() == 10


def test_an_accumulator_works_in_place():
    graph = load("""(float[2, 2] total, float[2] value, bool overwrite) => (bool[1] done, float[2, 2] after)
        { done, after = com.microsoft.InPlaceAccumulatorV2(total, value, overwrite) }""")
    total = floats([1, 2], [3, 4])
    result = tg.run(graph, {"total": total, "value": [10, 20], "overwrite": False})
    assert total.tolist() == result["after"].tolist() == [[11, 22], [13, 24]]
    tg.run(graph, {"total": total, "value": [5, 6], "overwrite": True})
    assert total.tolist() == [[5, 6], [5, 6]]
    total.flags.writeable = False
    with pytest.raises(tg.TilegradError, match="writable"):
        tg.run(graph, {"total": total, "value": [5, 6], "overwrite": True})


def test_tensors_are_freed_after_their_last_use():
    model, x = Model(), np.ones(1 << 18, np.float32)
    latest = model.input("x", x.shape)
    for _ in range(40):
        latest = model.node("Neg", latest)
    graph = model.load(latest)
    tg.run(graph, {"x": x})
    tracemalloc.start()
    try:
        tg.run(graph, {"x": x})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert x.nbytes < peak_bytes < 2.2 * x.nbytes  # one node's input and output


def test_the_caches_do_not_keep_a_graph_alive():
    graph = affine()
    for rows in (1, 2):
        tg.run(graph, {"x": [[1, 2]] * rows, "shift": [[1]] * rows})
    reference = weakref.ref(graph)
    del graph
    gc.collect()
    assert reference() is None


def test_no_other_runtime_is_underneath():
    script = """
import sys, numpy as np, tilegrad as tg
step = tg.load_workload("mlp")
tg.Trainer(step).step({name: np.zeros(step.tensors[name].shape, step.tensors[name].dtype) for name in step.inputs})
print([name for name in ("torch", "onnxruntime", "onnx.reference") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
