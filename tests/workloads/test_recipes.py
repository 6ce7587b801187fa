"""Recipes, as files and as dictionaries."""

import numpy as np
import onnx
import pytest

import tilegrad as tg
from onnx_models import Model
from tilegrad.graph import Phase, Role


def state_elements(step):
    return sum(t.size for name in step.updates if (t := step.tensors[name]).role is Role.STATE and t.rank)


def test_dims_override_the_recipe_key_by_key():
    step = tg.load_workload("gpt2_tiny", dims={"seq": 5})
    assert (step.dims, step.tensors["labels"].shape) == ({"batch": 4, "seq": 5}, (20,))
    with pytest.raises(tg.TilegradError, match="Did you mean 'batch'"):
        tg.load_workload("gpt2_tiny", dims={"bach": 5})


@pytest.mark.parametrize(
    ("optimizer", "copies"), [("none", 0), (None, 0), ("SGD", 0), ({"kind": "sgd", "momentum": 0.9}, 1), ("lamb", 2)]
)
def test_optimizers(optimizer, copies):
    step = tg.load_workload({"model": "mlp", "optimizer": optimizer})
    assert state_elements(step) == copies * step.count(step.parameters)
    assert ("fc1.weight" in step.updates) == (optimizer not in ("none", None))


def test_no_loss_gives_the_forward_model():
    graph = tg.load_workload({"model": "mlp", "loss": "none"})
    assert (graph.outputs, {node.phase for node in graph.nodes}) == (("logits",), {Phase.FORWARD})


def test_training_keys_reach_the_step():
    recipe = {"model": "mlp", "loss": "mse", "trainable": "fc[23].*", "frozen": ["*.bias"], "accumulate": 4}
    step = tg.load_workload(recipe)
    assert (step.trainable, step.inputs, step.micro_batches) == (("fc2.weight", "fc3.weight"), ("input", "target"), 4)
    assert len(tg.load_workload(recipe | {"clip_norm": 1}).nodes) > len(step.nodes)
    adapted = tg.load_workload({"model": "mlp", "lora": {"rank": 2, "targets": "fc1"}})
    assert adapted.count(adapted.trainable) == 2 * (784 + 256)


def test_an_export_is_found_beside_its_recipe(tmp_path):
    m = Model()
    onnx.save(m.proto(m.node("MatMul", m.input("x", ["n", 4]), np.ones((4, 3), np.float32))), tmp_path / "net.onnx")
    (tmp_path / "tuned.yml").write_text("model: net.onnx\ndims: {n: 2}\n")
    step = tg.load_workload(tg.load_workload(tmp_path / "tuned.yml"), {"n": 6})
    assert (step.name, step.tensors["labels"].shape, step.count(step.trainable)) == ("tuned", (6,), 12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: gpt2\noptimiser: adam", "line 2: optimiser: unknown key. Did you mean 'optimizer'"),
        ("model: gpt2\nconfig:\n  layers: 1\n  hiden: 8", "line 4: config.hiden: unknown key. Did you mean 'hidden'"),
        ("model: gpt2\nconfig: {hidden: 10, heads: 3}", "line 2: config: hidden=10 does not divide into heads=3"),
        ("model: gpt2\nconfig: {layers: 100000}", "line 2: config.layers: .*limit of 1,024"),
        ("model: gpt2\ndims: {seq: 2000}", "line 2: dims: seq is 2,000, but r has 1,024 positions"),
        ("model: mlp\ndims:\n  bach: 2", "line 3: dims.bach: .*'batch'"),
        ("model: mlp\ndims: {batch: 0}", "line 2: dims.batch"),
        ("model: resnet\nconfig: {depth: 20}", "line 2: config.depth: there is no ResNet-20"),
        ("model: bert\nconfig: {head: qa, predictions: 2}", "line 2: config: `predictions` is for"),
        ("model: lama", "line 1: model: .*Did you mean 'llama'"),
        ("model: absent.onnx", "line 1: model: .*absent.onnx"),
        ("model: mlp\noptimizer:\n  kind: adam\n  momentum: 0.9", "line 4: optimizer.momentum: .*takes lr, betas"),
        ("model: mlp\noptimizer: {kind: adam, betas: [0.9, 2]}", "line 2: optimizer: .*betas"),
        ("model: mlp\nloss: none\noptimizer: adam", "line 3: optimizer: with `loss: none`"),
        ("model: mlp\nfrozen: fc9.*", "line 2: frozen: .*fc9"),
        ("format_version: 2\nmodel: mlp", "line 1: format_version: version 2 is newer"),
        ("dims: {batch: 1}", "model: this key is required"),
        ("- mlp", "should be a mapping"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_key(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(tg.TilegradError, match=f"r.yaml.*{message}"):
        tg.load_workload(tmp_path / "r.yaml")
