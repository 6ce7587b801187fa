"""Exports beyond the corpus. The goldens in `data/` are in its layout, from ONNX Runtime 1.19.2 or PyTorch 2.13.

`recurrent` is two LSTM and two GRU layers with a symbolic batch. `mixer_opset12` is an MLP-Mixer whose gradient graph
works out its broadcasts as it runs. `padded_embedding` is a dynamo export of an embedding with a padding_idx.
"""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tilegrad as tg
from checkout import ROOT
from onnx_models import Model
from operator_checks import check_gradient, lowered, run

DATA = ROOT / "tests" / "data"
SGD = {"lr": 0.05}
ADAMW = {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0, "arithmetic": "onnxruntime"}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def golden(case, group):
    with np.load(DATA / case / "golden.npz") as arrays:
        return {key.partition("/")[2]: arrays[key] for key in arrays if key.partition("/")[0] == group}


def assert_close(found, expected):
    assert expected
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


def check_training(case, step, learning_rate=None):
    batch = {name: value for name, value in golden(case, "input").items() if name in step.inputs}
    trainer = tg.Trainer(step, learning_rate=learning_rate)
    loss, gradients = trainer.gradients(batch)
    assert_close({"": loss}, golden(case, "loss"))
    assert_close(gradients, golden(case, "grad"))
    for _ in range(3):
        trainer.step(batch)
    assert_close(trainer.parameters, golden(case, "param3"))


@pytest.mark.parametrize("case", ["recurrent", "mixer_opset12"])
def test_onnx_runtime_steps_match_and_schedule(case):
    step = tg.load_workload(DATA / case, dims={"batch": 2})
    check_training(case, step, SGD["lr"])
    assert tg.audit(tg.analyze(step, "edge_npu")) == []


@pytest.mark.parametrize(
    ("case", "dims", "loss", "optimizer", "settings"),
    [
        ("recurrent", {"batch": 2}, "mse", "SGD", SGD),
        ("mixer_opset12", {"batch": 2}, "bce_with_logits", "SGD", SGD),
        ("padded_embedding", None, "cross_entropy", "AdamW", ADAMW),
    ],
)
def test_our_steps_match(case, dims, loss, optimizer, settings):
    graph = tg.load_workload(DATA / case / "forward.onnx", dims=dims)
    optimizer = getattr(tg, optimizer)(**settings)
    check_training(case, tg.make_training(graph, loss=loss, optimizer=optimizer, trainable=list(golden(case, "grad"))))


def recurrent_inputs(kind, directions=1, steps=3):
    """X, W, R and B for a batch of 2, 3 features and a state of 2."""
    rng, rows = np.random.default_rng(0), 2 * GATES[kind]
    shapes = (steps, 2, 3), (directions, rows, 3), (directions, rows, 2), (directions, 2 * rows)
    return [rng.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize(
    ("kind", "attributes"), [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
)
def test_recurrent_layers_match_the_reference(kind, attributes):
    model, (x, *weights) = Model(), (array.astype(np.float32) for array in recurrent_inputs(kind))
    outputs = model.node(kind, model.input("x", x.shape), *weights, outputs=2, hidden_size=2, **attributes)
    expected = ReferenceEvaluator(model.proto(*outputs)).run(None, {"x": x})
    assert_close(tg.run(model.load(*outputs), {"x": x}), dict(zip(outputs, expected, strict=True)))


@pytest.mark.parametrize("kind", GATES)
def test_a_short_sequence_is_read_backwards_from_its_own_end(kind):
    x, *weights = recurrent_inputs(kind, directions=2)
    both = lowered(kind, ..., ..., ..., ..., np.int32([3, 2]), outputs=2, direction="bidirectional")
    sequence, final = run(both, x, *weights)
    alone, alone_final = run(lowered(kind, outputs=2), x[1::-1, 1:], *(weight[1:] for weight in weights))
    np.testing.assert_allclose(sequence[:2, 1, 1], alone[::-1, 0, 0])
    np.testing.assert_allclose(final[1, 1], alone_final[0, 0])
    assert not sequence[2, :, 1].any()


@pytest.mark.parametrize("kind", GATES)
def test_recurrent_gradients(kind):
    check_gradient(lowered(kind, ..., ..., ..., ..., np.int32([2, 1]), outputs=2), *recurrent_inputs(kind, steps=2))


@pytest.mark.parametrize("reset_last", [0, 1])
def test_gru_grad_matches_a_central_difference(reset_last):
    rng, inputs = np.random.default_rng(1), [*recurrent_inputs("GRU"), np.full((1, 2, 2), 0.3)]
    operands, attributes = (..., ..., ..., ..., None), {"linear_before_reset": reset_last}
    forward = lowered("GRUTraining", *operands, outputs=3, **attributes)
    sequence, _, gates = run(forward, *inputs)
    seed = rng.normal(size=sequence.shape)
    gradients = run(lowered("GRUGrad", *operands, outputs=5, **attributes), *inputs, sequence, gates, seed)
    moves = [1e-6 * rng.normal(size=array.shape) for array in inputs]
    ahead, behind = (run(forward, *(a + s * m for a, m in zip(inputs, moves, strict=True)))[0] for s in (1, -1))
    predicted = sum(np.vdot(gradient, move) for gradient, move in zip(gradients, moves, strict=True))
    assert predicted == pytest.approx(np.vdot(seed, ahead - behind) / 2, rel=1e-6)


def test_a_recurrent_layer_refuses_weights_of_the_wrong_shape():
    with pytest.raises(tg.TilegradError, match=r"input 1 is \[1, 6, 3\], but must be \[1, 8, 3\]"):
        run(lowered("LSTM"), *recurrent_inputs("GRU"))


def test_broadcast_axes_and_scaled_sums():
    axes = run(lowered("BroadcastGradientArgs", [2, 1, 1, 5], [3, 1, 1], outputs=2))
    assert [each.tolist() for each in axes] == [[1], [3, 0]]
    x, scales = np.float32([1, 2]), {"scale_0": 2.0, "scale_1": 0.5}
    assert run(lowered("ScaledSum", **scales), x, 4 * x)[0].tolist() == [4, 8]
    assert [each.tolist() for each in run(lowered("BatchScale", outputs=2, **scales), x)] == [[2, 4], [0.5, 1]]
