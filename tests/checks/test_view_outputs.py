"""An output is written off chip and takes room there, even if it is only a view."""

import numpy as np
import pytest

import tilegrad as tg
from chips import chip
from onnx_models import Model

INPUT_BYTES = 6 * 8 * 4
VIEWS = {  # of a [6, 8] tensor, each with its elements
    "transpose": (lambda model, x: model.node("Transpose", x), 48),
    "pad": (lambda model, x: model.node("Pad", x, [1, 1, 1, 1]), 80),
    "expand": (lambda model, x: model.node("Expand", x, [5, 6, 8]), 240),
    "slice": (lambda model, x: model.node("Slice", x, [1], [4]), 24),
    "concat": (lambda model, x: model.node("Concat", x, x, axis=0), 96),
    "reshaped transpose": (lambda model, x: model.node("Reshape", model.node("Transpose", x), [48]), 48),
}


def stored_bytes(result):
    assert tg.verify(result).ok
    assert tg.audit(result) == []
    return result.transfers.size_bytes[result.transfers.kind == "store"].sum()


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_written_whole(name, computed):
    model, (view, elements) = Model(), VIEWS[name]
    x = model.input("x", [6, 8])
    result = tg.analyze(model.load(view(model, model.node("Relu", x) if computed else x)), chip())
    assert stored_bytes(result) == 4 * elements
    assert result.summary["peak_memory_bytes"] >= 4 * elements


@pytest.mark.parametrize("reshaped", [False, True])
def test_an_input_that_is_passed_through_is_copied(reshaped):
    model = Model()
    x = model.input("x", [6, 8])
    result = tg.analyze(model.load(model.node("Reshape", x, [48]) if reshaped else x), chip())
    assert stored_bytes(result) == INPUT_BYTES
    assert result.summary["offchip_bytes"] == 2 * INPUT_BYTES


def test_a_constant_output_is_written():
    model = Model()
    outputs = model.node("Relu", model.input("x", [6, 8])), model.node("Neg", np.float32(2))
    assert stored_bytes(tg.analyze(model.load(*outputs), chip())) == INPUT_BYTES + 4


def test_a_reshape_of_a_result_needs_no_copy():
    model = Model()
    result = tg.analyze(model.load(model.node("Reshape", model.node("Relu", model.input("x", [6, 8])), [48])), chip())
    assert stored_bytes(result) == INPUT_BYTES
    assert "Copy" not in set(result.operators.op_type)


def test_a_mapping_that_does_not_name_the_copy_still_loads():
    model = Model()
    product = model.node("MatMul", model.input("x", [6, 8]), model.input("w", [8, 8]))
    graph = model.load(model.node("Transpose", model.node("Relu", product)))
    mapping = {"format_version": 1, "nodes": {"MatMul0": {"cores": ["core1"]}}, "groups": [["MatMul0", "Relu1"]]}
    result = tg.analyze(graph, chip(cores=2), mapping=mapping)
    assert stored_bytes(result) == INPUT_BYTES
    assert list(result.tasks.core[result.tasks.node == "MatMul0"]) == ["core1"]
    assert tg.analyze(graph, chip(cores=2), mapping=result.mapping).summary == result.summary
