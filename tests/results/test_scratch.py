"""Layer-scope tensors: their roles and lifetimes in the graph, and their buffers in the plan."""

import runpy

import numpy as np
import pytest

import tilegrad as tg
from checkout import ROOT, shared
from chips import chip
from onnx_models import Model
from tilegrad.graph import producers
from tilegrad.ops.core.scratch import declared_scratch

FORWARD, BACKWARD, SAVED = "forward only", "backward only", "forward to backward"


def weight(model, name, *shape):
    return model.constant(np.random.default_rng(0).normal(0, 0.3, shape).astype(np.float32), name)


@pytest.fixture(scope="module")
def step():
    m = Model()
    x = m.node("Conv", m.input("x", [4, 4, 10, 10]), weight(m, "conv.weight", 8, 4, 3, 3))
    x = m.node("Conv", x, weight(m, "depthwise.weight", 8, 1, 3, 3), group=8, pads=[1] * 4)
    x = m.node("Flatten", m.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    x = m.node("Add", m.node("MatMul", x, weight(m, "fc.weight", 128, 16)), weight(m, "fc.bias", 16))
    x = m.node("Dropout", m.node("Gelu", x, domain="com.microsoft"), np.float32(0.25), np.array(True))
    x = m.node("LayerNormalization", x, weight(m, "norm.weight", 16), weight(m, "norm.bias", 16))
    return tg.make_training(m.load(m.node("Softmax", x)), optimizer=tg.SGD(lr=0.1))


def kinds(source):
    table = tg.scratch_table(source)
    return set(zip(table.op_type, table.purpose, table.lifetime, table.size_bytes, strict=True))


def test_the_examples_have_their_lifetimes_and_sizes(step):
    assert kinds(step) >= {
        ("MaxPool", "argmax", SAVED, 4 * 8 * 4 * 4 * 8),
        ("Dropout", "mask", SAVED, 4 * 16),
        ("LayerNormalization", "statistics", SAVED, 4 * 4),
        ("LayerNormalization", "statistics", FORWARD, 4 * 4),
        ("LayerNormalizationGrad", "gradient sums", BACKWARD, 4 * 4),
        ("Softmax", "statistics", FORWARD, 4 * 4),
        ("SoftmaxGrad", "gradient sums", BACKWARD, 4 * 4),
        ("SoftmaxCrossEntropyLoss", "statistics", SAVED, 4 * 4),
        ("BiasGelu", "intermediate", SAVED, 4 * 16 * 4),
        ("BiasGeluGrad", "gradient before the activation", BACKWARD, 4 * 16 * 4),
    }
    assert {step.tensors[name].role for name in step.gradients.values()} == {"gradient"}
    assert {step.tensors[name].role for name in ("Conv0.0", "MaxPool2.0", "Dropout7.0")} == {"activation"}
    assert set(tg.scratch_table(step.model).lifetime) == {FORWARD}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("cnn", {("argmax", SAVED), ("statistics", SAVED)}),
        ("bert_tiny", {("statistics", SAVED), ("gradient sums", BACKWARD)}),
    ],
)
def test_imported_graphs_keep_to_the_declarations(case, expected):
    graph = tg.load_workload(shared(f"corpus/{case}"))
    assert {kind[1:3] for kind in kinds(graph)} >= expected
    makers = producers(graph.nodes)
    for row in tg.scratch_table(graph).itertuples():
        if declared := declared_scratch(makers[row.tensor], row.tensor):
            assert row.lifetime == declared.lifetime or (row.lifetime, declared.lifetime) == (FORWARD, SAVED)


def test_roles_survive_precision_saving_and_recomputation(step, tmp_path):
    table = tg.scratch_table(step)
    layers = table[table.lifetime != "optimizer only"]
    half = tg.scratch_table(tg.with_precision(step, "fp16")).set_index("tensor")
    assert half.lifetime[layers.tensor].tolist() == layers.lifetime.tolist()
    tg.save_onnx(step, tmp_path / "step.onnx")
    assert tg.scratch_table(tg.load_workload(tmp_path / "step.onnx")).equals(table)
    again = tg.scratch_table(tg.with_recomputation(step, table[table.purpose == "mask"].tensor))
    assert again[again.purpose == "mask"].lifetime.tolist() == [FORWARD, BACKWARD]


@pytest.mark.parametrize("sram_bytes", [1 << 10, 1 << 20])
def test_buffers_end_at_their_last_use(step, sram_bytes):
    result = tg.analyze(step, chip(2, sram_bytes), fusion="off")
    scratch = result.buffers[result.buffers.role == "scratch"].set_index("buffer")
    table = tg.scratch_table(result)
    assert set(table[table.lifetime == SAVED].tensor) <= set(scratch.tensor) <= set(table.tensor)
    ends = [result.accesses.merge(result.tasks).groupby("buffer").end_cycle.max()]
    ends += [result.transfers.groupby(side).end_cycle.max() for side in ("source_buffer", "target_buffer")]
    last_use = np.max([each.reindex(scratch.index, fill_value=0) for each in ends], axis=0)
    assert scratch.end_cycle.tolist() == last_use.tolist()
    assert scratch.end_cycle.max() <= result.summary["latency_cycles"]


def test_gradients_of_products_have_a_workspace_and_no_transposed_copy(step):
    table = tg.scratch_table(tg.analyze(step, chip(1, 1 << 10), fusion="off"))
    for node in ("Conv0/grad", "Conv1/grad", "MatMul4/grad"):
        own = table[table.node == node]
        assert set(zip(own.purpose, own.lifetime, strict=True)) == {("workspace", BACKWARD)}
        assert 0 < own.size_bytes.max() <= 1 << 10


def test_saved_bytes_count_saved_scratch():
    m = Model()
    x = m.node("Mul", m.input("x", [4, 16]), weight(m, "gain.weight", 16))
    step = tg.make_training(m.load(m.node("Dropout", x, np.float32(0.5), np.array(True))), "mse", None)
    floats, mask = 3 * 4 * 16 * 4, 4 * 16  # the input, the prediction and the target
    assert tg.analyze(step, chip()).summary["saved_for_backward_bytes"] == floats + mask


@pytest.mark.parametrize("fusion", ["off", "auto"])
def test_a_registered_operator_declares_its_own(fusion):
    def unit(x):
        length = np.sqrt((x * x).sum(-1))
        return x / length[..., None], length

    def gradient(dy, x, length):
        y = x / length[..., None]
        return (dy - y * (dy * y).sum(-1, keepdims=True)) / length[..., None]

    extra = {"saved": ["..."], "workspace": ["...i"], "gradient_workspace": ["...i", "..."]}
    tg.register_operator("UnitLength", unit, gradient, signature="...i->...i", **extra)
    steps = []
    for op_type in ("UnitLength", "LpNormalization"):
        m = Model()
        x = m.node("MatMul", m.input("x", [32, 8]), weight(m, "fc.weight", 8, 16))
        steps.append(tg.make_training(m.load(m.node(op_type, x)), "mse", None))
    declared = {
        ("UnitLength", "saved value", SAVED, 32 * 4),
        ("UnitLength", "declared workspace", FORWARD, 32 * 16 * 4),
        ("UnitLengthGrad", "declared workspace", BACKWARD, 32 * 16 * 4),
        ("UnitLengthGrad", "declared workspace", BACKWARD, 32 * 4),
    }
    assert kinds(steps[0]) == declared
    random = np.random.default_rng(1)
    batch = {"x": random.random((32, 8), np.float32), "target": random.random((32, 16), np.float32)}
    ours, built_in = (tg.Trainer(each).gradients(batch)[1]["fc.weight"] for each in steps)
    np.testing.assert_allclose(ours, built_in, rtol=1e-4, atol=1e-7)
    result = tg.analyze(steps[0], chip(2, 1 << 11), fusion=fusion)
    assert set(tg.scratch_table(steps[0]).tensor) <= set(result.buffers[result.buffers.role == "scratch"].tensor)
    assert tg.audit(result) == []
    assert tg.verify(result, batch).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"saved": "..."}, "must list the axes"),
        ({"workspace": ["k"], "signature": "i->i"}, r"workspace has 'k'.*\[i\]"),
        ({"workspace": ["..."], "shape": lambda x: x}, "Add a signature"),
        ({"saved": ["i"], "signature": "ik->i", "reduced": "k"}, "partial results"),
    ],
)
def test_bad_declarations(arguments, message):
    with pytest.raises(tg.TilegradError, match=message):
        tg.register_operator("BadScratch", np.negative, **arguments)


def test_the_table_needs_a_graph():
    with pytest.raises(tg.TilegradError, match="not a str"):
        tg.scratch_table("mlp")


def test_the_benchmark_counts_what_the_summary_does(step):
    saved_by_maker = runpy.run_path(str(ROOT / "benchmarks/saved_bytes.py"))["saved_by_maker"]
    assert saved_by_maker(step).total() == tg.analyze(step, chip()).summary["saved_for_backward_bytes"]
