"""Accumulation, the evaluation graph and LoRA."""

from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
from checkout import shared
from operator_checks import lowered
from tilegrad.graph import Role
from tilegrad.ops.elementwise.dropout import dropout
from tilegrad.ops.products.convolution import conv
from tilegrad.ops.products.matmul import linear, matmul
from tilegrad.ops.reductions.normalization import batch_norm
from tilegrad.training import micro_batch_name, unroll_micro_batches
from training_models import batch_for, model, two_layers

MEAN, VARIANCE = np.array([0.1, -0.2, 0.3, 0.0]), np.array([1.0, 2.0, 0.5, 4.0])


def noisy_model():
    def build(builder, x, w, scale, bias):
        mean = builder.declare("mean", (4,), x.dtype, Role.FROZEN, MEAN)
        variance = builder.declare("variance", (4,), x.dtype, Role.FROZEN, VARIANCE)
        return dropout(builder, batch_norm(builder, matmul(builder, x, w), scale, bias, mean, variance), 0.5)

    return model(build, (6, 3), {"w": (3, 4), "scale": (4,), "bias": (4,)})


def test_the_unrolled_step_equals_the_trainer_on_a_list():
    step = tg.make_training(noisy_model(), optimizer=tg.SGD(0.1, momentum=0.9), clip_norm=0.5, accumulate=3)
    batches, trainer = [batch_for(step, seed) for seed in range(3)], tg.Trainer(step)
    trainer.step(batches)
    unrolled = unroll_micro_batches(step)
    fed = {micro_batch_name(name, i): value for i, batch in enumerate(batches) for name, value in batch.items()}
    results = tg.run(replace(unrolled, outputs=("loss", *unrolled.updates.values())), fed)
    assert results["loss"] == pytest.approx(trainer.history["loss"][0], rel=1e-12)
    for name in step.trainable:
        np.testing.assert_allclose(results[unrolled.updates[name]], trainer.parameters[name], rtol=1e-10)
    expected = MEAN
    for batch in batches:
        expected = 0.9 * expected + 0.1 * (batch["x"] @ step.value("w")).mean(0)
    np.testing.assert_allclose(results[unrolled.updates["mean"]], expected)


@pytest.mark.parametrize("optimizer", [None, tg.LAMB()])
def test_accumulation_multiplies_macs_but_not_activations(optimizer):
    graph = tg.load_workload(shared("corpus/cnn/forward.onnx"))
    one, three = (tg.analyze(tg.make_training(graph, optimizer=optimizer, accumulate=n), "edge_npu") for n in (1, 3))
    assert three.summary["macs"] == 3 * one.summary["macs"]
    assert tg.audit(three) == []
    products = three.tasks[three.tasks["macs"] > 0]
    order = [int(name.rpartition("@")[2]) for name in products["node"]]
    assert order == sorted(order)


def test_evaluation_has_no_dropout_and_uses_running_statistics():
    graph = noisy_model()
    evaluation = tg.evaluation_graph(tg.make_training(graph))
    assert (evaluation.inputs, evaluation.outputs, evaluation.updates) == (("x",), graph.outputs, {})
    batch, (w, scale, bias) = batch_for(graph), map(graph.value, graph.parameters)
    expected = (batch["x"] @ w - MEAN) / np.sqrt(VARIANCE + 1e-5) * scale + bias
    np.testing.assert_allclose(tg.run(evaluation, batch)[graph.outputs[0]], expected)


def test_evaluation_of_an_imported_step():
    folder = shared("corpus/cnn_nobn")
    evaluation, golden = tg.evaluation_graph(tg.load_workload(folder)), np.load(folder / "golden.npz")
    (loss,) = tg.run(evaluation, {name: golden[f"input/{name}"] for name in evaluation.inputs}).values()
    np.testing.assert_allclose(loss, golden["eval_loss"], rtol=1e-5)


def test_statistics_are_never_trained():
    with pytest.raises(tg.TilegradError, match="never trained"):
        tg.make_training(noisy_model(), trainable="mean")


# The layer, its input's and weight's shapes, and the change to the weight that A and B stand for.
LAYERS = {
    "linear": (linear, (2, 5, 3), (4, 3), "rc,kr->kc"),
    "matmul": (matmul, (5, 3), (3, 4), "rc,kr->ck"),
    "view": (lambda b, x, w: matmul(b, x, b.transpose(w, (1, 0))), (5, 3), (4, 3), "rc,kr->kc"),
    "left": (lambda b, x, w: matmul(b, w, x), (3, 5), (4, 3), "rc,kr->kc"),
    "gemm": (lowered("Gemm", alpha=0.5, transA=1, transB=1), (3, 5), (4, 3), "rc,kr->kc"),
    "conv": (lambda *a: conv(*a, stride=2, padding=1), (2, 3, 7, 7), (4, 3, 3, 3), "rchw,krxy->kchw"),
    "grouped": (lambda *a: conv(*a, groups=2), (2, 6, 7), (4, 3, 3), "grcw,gkrx->gkcw"),
    "transposed": (lowered("ConvTranspose", strides=(2,)), (2, 3, 7), (3, 4, 3), "crw,krx->ckw"),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_lora_is_a_low_rank_change_of_the_weight(kind):
    build, shape, weight_shape, merge = LAYERS[kind]
    graph = model(build, shape, {"fc.weight": weight_shape})
    adapted, batch, (output,) = tg.add_lora(graph, rank=2, alpha=6), batch_for(graph), graph.outputs
    np.testing.assert_array_equal(tg.run(adapted, batch)[output], tg.run(graph, batch)[output])
    down, up = "fc.lora_A.weight", "fc.lora_B.weight"
    assert tg.make_training(adapted, "mse").trainable == (down, up)
    values = np.random.default_rng(2).standard_normal(adapted.tensors[up].shape)
    merged = graph.value("fc.weight") + 3 * np.einsum(merge, adapted.value(down), values).reshape(weight_shape)
    expected = tg.run(graph, batch | {"fc.weight": merged})[output]
    np.testing.assert_allclose(tg.run(adapted, batch | {up: values})[output], expected, atol=1e-12)


@pytest.mark.parametrize("target", ["fc2", "fc2.weight", "*2"])
def test_lora_targets_and_seeds(target):
    first, same, other = (tg.add_lora(two_layers(), 2, targets=target, seed=seed) for seed in (0, 0, 1))
    assert first.trainable == ("fc2.lora_A.weight", "fc2.lora_B.weight")
    down = first.trainable[0]
    assert callable(first.values[down])
    assert (first.value(down) == same.value(down)).all()
    assert (first.value(down) != other.value(down)).all()
