"""ONNX Runtime's training graphs on our kernels, against the values that ONNX Runtime and PyTorch computed."""

import json

import numpy as np
import pytest

import tilegrad as tg
from checkout import shared
from tilegrad.importers import UnboundDimensionsError

CASES = [
    *("mlp_mse_1fc", "mlp_mse_2fc", "mlp_sgd", "mlp_adamw_decay_clip", "cnn", "cnn_nobn", "conv1d", "dynamic_batch"),
    *("gpt2_tiny", "gpt2_tiny_dynamic", "gpt2_lora", "bert_tiny", "shape_ops", "shape_ops_graph_only"),
]


def load(name):
    """Symbolic dimensions get a size that no batch has, so that each is bound afresh."""
    try:
        return tg.load_workload(shared(f"corpus/{name}"))
    except UnboundDimensionsError as error:
        return tg.load_workload(shared(f"corpus/{name}"), dims=dict.fromkeys(error.names, 1))


def golden(name, group):
    with np.load(shared(f"corpus/{name}/golden.npz")) as stored:
        return {key.partition("/")[2]: stored[key] for key in stored if key.partition("/")[0] == group}


def assert_close(actual, expected, factor=1):
    assert expected
    for name, value in expected.items():
        np.testing.assert_allclose(factor * actual[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


def test_no_case_is_left_out():
    folders = [path.parent for path in shared("corpus").glob("*/golden.npz")]
    assert {folder.name for folder in folders if (folder / "training_model.onnx").exists()} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_loss_gradients_and_three_steps(name):
    rate = json.loads(shared(f"corpus/{name}/case.json").read_text())["optimizer"]["lr"]
    trainer = tg.Trainer(load(name), learning_rate=rate)
    first, second = golden(name, "input"), golden(name, "input2")

    loss, gradients = trainer.gradients(first)
    assert_close({"": loss}, golden(name, "loss"))
    assert gradients.keys() == golden(name, "grad").keys()
    assert_close(gradients, golden(name, "grad"))

    mean_loss, mean_gradients = trainer.gradients([first, second])
    assert_close({"": 2 * mean_loss - loss}, golden(name, "loss2"))
    assert_close(mean_gradients, golden(name, "grad2"), factor=2)

    assert_close({"": np.array([trainer.step(first) for _ in range(3)])}, golden(name, "step_losses"))
    assert_close(trainer.parameters, golden(name, "param3"))


@pytest.mark.parametrize("name", ["cnn", "gpt2_tiny", "bert_tiny", "shape_ops"])
def test_every_intermediate_tensor(name):
    step = load(name)
    with np.load(shared(f"corpus/{name}/intermediates.npz")) as stored:
        expected = {key[2:]: stored[key] for key in stored if key[2:] in step.tensors and stored[key].dtype.kind == "f"}
    assert_close(tg.run(step, golden(name, "input"), outputs=expected), expected)


def test_run_accumulates_in_the_callers_buffers():
    step = load("mlp_mse_2fc/training_model.onnx")
    totals = {name: np.full(step.tensors[name].shape, 7, np.float32) for name in step.trainable}
    buffers = {f"{name}_grad.accumulation.buffer": total for name, total in totals.items()}
    tg.run(step, golden("mlp_mse_2fc", "input") | buffers)
    assert_close(totals, golden("mlp_mse_2fc", "grad"))
    tg.run(step, golden("mlp_mse_2fc", "input2") | buffers | {"lazy_reset_grad": False})
    assert_close(totals, golden("mlp_mse_2fc", "grad2"))
