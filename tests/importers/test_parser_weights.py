"""Weights and caches as exporters and quantisers write them."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import tilegrad as tg
from onnx_models import Model


def cached_attention(past):
    model = Model()
    query = model.node("Gather", np.ones((9, 4), np.float32), model.input("tokens", (2, 3), TensorProto.INT64))
    query = model.node("Unsqueeze", query, [1])
    keys = model.node("Concat", model.input("past", (2, 1, past, 4)), query, axis=2)
    return model.proto(model.node("MatMul", query, model.node("Transpose", keys, perm=(0, 1, 3, 2))))


@pytest.mark.parametrize(("past", "dims"), [(0, {}), (5, {}), ("length", {"length": 0})])
def test_a_cache_is_data_and_may_be_empty(past, dims):
    graph = tg.load_workload(cached_attention(past), dims=dims)
    assert graph.inputs == ("tokens", "past")
    assert tg.verify(tg.analyze(tg.make_training(graph, "mse"), "a100")).ok


def test_weights_with_a_zero_point_are_parameters():
    model, x = Model(), ("x", (3, 4), TensorProto.UINT8)
    graph = model.load(model.node("MatMulInteger", model.input(*x), np.ones((4, 5), np.uint8), "", np.uint8(128)))
    assert graph.count(graph.parameters) == 20


def test_a_weight_that_is_only_a_shape_is_trained():
    model = Model()
    weight = model.node("ConstantOfShape", [4, 5], value=numpy_helper.from_array(np.float32([0.5])))
    step = tg.make_training(model.load(model.node("Gemm", model.input("x", (3, 4)), weight)))
    assert (step.trainable, step.value(weight).sum()) == ((weight,), 10)


def test_an_empty_weight_in_half_precision():
    model = Model()
    total = model.node("Add", model.input("x", (2, 0)), model.constant(np.ones((2, 0), np.float32), "a.bias"))
    step = tg.make_training(model.load(model.node("ReduceL1", total, [1])), "mse", tg.SGD())
    assert tg.verify(tg.analyze(tg.with_precision(step, "fp16"), "a100")).ok
