"""A saved graph reads back to the same tables and numbers, and a damaged one is refused."""

from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest

import tilegrad as tg
from checkout import ROOT
from tilegrad.importers.onnx import export

FORMATS = ROOT / "tests/data" / "formats"


@pytest.fixture(scope="module")
def step():
    return tg.load_workload("mlp")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.onnx"


def assert_same_values(graph, other):
    assert graph.values.keys() == other.values.keys()
    for name in graph.values:
        np.testing.assert_array_equal(graph.value(name), other.value(name), strict=True)


@pytest.mark.parametrize("name", [str(ROOT / "tests/data" / "mixer_opset12"), "gpt2_tiny"], ids=["imported", "built"])
def test_a_step_reads_back_to_the_same_tables_and_bits(name, path):
    step = tg.load_workload(name, dims={"batch": 2})
    tg.save_onnx(step, path)
    onnx.checker.check_model(path, full_check=True)
    again = tg.load_workload(path)
    assert (again.nodes, again.tensors, again.updates) == (step.nodes, step.tensors, step.updates)
    first, second = (tg.analyze(graph, "edge_npu") for graph in (step, again))
    assert dict(first.summary) == dict(second.summary)
    for table in ("operators", "tasks", "dependencies", "transfers", "buffers", "memories"):
        pd.testing.assert_frame_equal(getattr(first, table), getattr(second, table))

    rng, tensors = np.random.default_rng(0), [step.tensors[name] for name in step.inputs]
    batch = {tensor.name: rng.uniform(0, 2, tensor.shape).astype(tensor.dtype) for tensor in tensors}
    trainers = [tg.Trainer(step), tg.Trainer(again)]
    for trainer in trainers * 2:
        trainer.step(batch)
    for parameter in step.trainable:
        np.testing.assert_array_equal(trainers[0].parameters[parameter], trainers[1].parameters[parameter])


def test_absent_weights_stay_absent(step, path):
    bare = replace(step, values={name: value for name, value in step.values.items() if name not in step.parameters})
    tg.save_onnx(bare, path)
    onnx.checker.check_model(path)
    again = tg.load_workload(path)
    assert_same_values(bare, again)
    assert (again.inputs, again.parameters) == (step.inputs, step.parameters)


def test_large_weights_go_beside_the_model(step, path, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 1000)
    tg.save_onnx(step, path)
    onnx.checker.check_model(path)
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".data", ".onnx"]
    assert_same_values(step, tg.load_workload(path))


def test_a_failed_save_leaves_the_earlier_file(step, path, monkeypatch):
    def unreadable():
        raise OSError(5, "the disk is gone")

    monkeypatch.setattr(export, "MAX_FILE_BYTES", 1000)
    path.write_text("earlier")
    largest = max(step.parameters, key=lambda name: step.tensors[name].size)
    with pytest.raises(tg.TilegradError, match="the disk is gone"):
        tg.save_onnx(replace(step, values={**step.values, largest: unreadable}), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: setattr(model.opset_import[1], "version", 99), "format version 99"),
        (lambda model: model.ClearField("metadata_props"), "metadata tilegrad.graph"),
        (lambda model: setattr(model.graph.node[0], "op_type", "relu"), "have changed since"),
        (
            lambda model: setattr(model.graph.value_info[0].type.tensor_type.shape.dim[0], "dim_value", 77),
            "have changed since",
        ),
        (lambda model: model.graph.node[0].ClearField("attribute"), "have changed since"),
    ],
)
def test_a_damaged_file_is_refused(step, path, damage, message):
    tg.save_onnx(step, path)
    model = onnx.load(path)
    damage(model)
    with pytest.raises(tg.TilegradError, match=message):
        tg.load_workload(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "user:Lost"}, "Call register_operator"),
        ({"op": "later"}, "Upgrade tilegrad"),
        ({"op": "relu", "attrs": {}, "inputs": ("input",)}, "but the operator gives"),
        ({"attrs": {}}, "not in the format of save_onnx"),
    ],
)
def test_an_intact_file_whose_nodes_this_release_cannot_use(step, path, change, message):
    first, *rest = step.nodes
    tg.save_onnx(replace(step, nodes=(replace(first, **change), *rest)), path)
    with pytest.raises(tg.TilegradError, match=message):
        tg.load_workload(path)


def test_its_sizes_are_fixed(step, path):
    tg.save_onnx(step, path)
    with pytest.raises(tg.TilegradError, match="fixed sizes"):
        tg.load_workload(path, dims={"batch": 77})


def test_saving_again_spares_the_data_of_a_loaded_graph(step, path, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 1000)
    tg.save_onnx(step, path)
    loaded = tg.load_workload(path)
    tg.save_onnx(loaded, path)
    tg.save_onnx(tg.with_precision(loaded, "bf16"), path)
    assert_same_values(step, loaded)
    assert tg.load_workload(path).precision == "bf16"


def test_data_is_taken_back_if_the_model_cannot_be_written(step, path, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 1000)
    path.mkdir()
    with pytest.raises(tg.TilegradError, match="it is a folder"):
        tg.save_onnx(step, path)
    assert list(path.parent.iterdir()) == [path]


def test_a_step_of_version_1():
    """`y = x @ w` with `w = [[1], [2]]` and the mean squared error, trained in fp16 by SGD with a rate of 1/8."""
    step = tg.load_workload(FORMATS / "step_v1.onnx")
    assert (step.inputs, step.trainable, step.loss, step.precision) == (("x", "target"), ("w",), "loss", "fp16")
    trainer, batch = tg.Trainer(step, loss_scale=4), {"x": [[1.0, 3.0]], "target": [[5.0]]}
    loss, gradients = trainer.gradients(batch)
    assert (loss, gradients["w"].tolist()) == ((7 - 5) ** 2, [[4], [12]])
    trainer.step(batch)
    assert trainer.parameters["w"].tolist() == [[1 - 4 / 8], [2 - 12 / 8]]


def test_layers_of_version_1():
    """A step with the usual layers. `layers_v1.npz` has a batch, and the loss that ONNX Runtime gives for it."""
    step, expected = tg.load_workload(FORMATS / "layers_v1.onnx"), dict(np.load(FORMATS / "layers_v1.npz"))
    loss = expected.pop("loss")
    assert tg.Trainer(step).gradients(expected)[0] == pytest.approx(loss, rel=1e-5)
    assert tg.verify(tg.analyze(step, "edge_npu"), expected).ok
