"""`tg.Trainer`: its state, its refusals, and that it learns."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
from checkout import shared
from onnx_models import Model
from tilegrad.models import build_model
from tilegrad.ops import OPERATORS


def cnn(route):
    if route == "imported":
        return tg.load_workload(shared("corpus/cnn"))
    return tg.make_training(tg.load_workload(shared("corpus/cnn/forward.onnx")), optimizer=tg.AdamW())


ROUTES = pytest.mark.parametrize("route", ["imported", "autodiff"])


def images(step, seed):
    """Noise, with a brightness and a contrast between channels that tell which of four classes it is."""
    random, shape = np.random.default_rng(seed), step.tensors["input"].shape
    labels = random.integers(4, size=shape[0])
    pixels = random.normal(0, 0.3, shape)
    pixels[:, 0] += (labels % 2 - 0.5)[:, None, None]
    pixels[:, 1] += (labels // 2 - 0.5)[:, None, None]
    return {"input": pixels.astype(np.float32), "labels": labels}


def bits(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}


def assert_same_future(trainer, twin, batch):
    """Moments and counters are not shown, but the next step depends on them."""
    assert bits(trainer.parameters) == bits(twin.parameters)
    assert trainer.step(batch) == twin.step(batch)
    assert bits(trainer.parameters) == bits(twin.parameters)
    assert trainer.history.equals(twin.history)


def started(route):
    step = cnn(route)
    trainer, twin = tg.Trainer(step), tg.Trainer(step)
    for each in (trainer, twin):
        each.step(images(step, 0))
    return trainer, twin, images(step, 1)


def line(**options):
    """y = x w with w = 1, under the mean squared error."""
    model = Model()
    output = model.node("MatMul", model.input("x", ["n", 1]), model.constant(np.float32([[1]]), "fc.weight"))
    return tg.make_training(tg.load_workload(model.proto(output), dims={"n": 1}), loss="mse", **options)


def test_steps_worked_by_hand():
    trainer = tg.Trainer(line(optimizer=tg.SGD(lr=0.125)))
    assert (trainer.learning_rate, len(trainer.history)) == (0.125, 0)
    one, two = {"x": [[1]], "target": [[3]]}, {"x": [[2], [2]], "target": [[0], [0]]}
    # The losses are 4 and 4, and the gradients 2 (1 - 3) = -4 and 2 * 2 * 2 = 8. Each micro-batch counts the same.
    loss, gradients = trainer.gradients([one, two])
    assert (loss, gradients["fc.weight"].item(), trainer.evaluate([one, two])) == (4, 2, 4)
    assert trainer.step([one, two]) == 4
    after_one = trainer.parameters
    trainer.learning_rate = 0.5
    assert trainer.step(one) == 2.25**2
    assert (after_one["fc.weight"].item(), trainer.parameters["fc.weight"].item()) == (0.75, 3)
    assert not after_one["fc.weight"].flags.writeable
    expected = {"step": [0, 1], "loss": [4, 2.25**2], "scale": [1, 1], "skipped": [False, False]}
    assert trainer.history[list(expected)].to_dict("list") == expected


@ROUTES
def test_looking_changes_nothing(route):
    trainer, twin, batch = started(route)
    for gradient in trainer.gradients([batch, batch])[1].values():
        gradient[...] = 0
    trainer.evaluate(batch)
    assert_same_future(trainer, twin, batch)


@ROUTES
def test_running_statistics_chain_through_micro_batches(route):
    step = cnn(route)
    batches = [images(step, seed) for seed in range(3)]
    together, apart = tg.Trainer(step, learning_rate=0), tg.Trainer(step, learning_rate=0)
    together.step(batches)
    for batch in batches:
        apart.step(batch)
    assert bits(together.parameters) == bits(apart.parameters)
    assert not np.array_equal(together.parameters["bn1.running_mean"], step.value("bn1.running_mean"))


@ROUTES
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda batch: {"input": batch["input"], "label": batch["labels"]}, "Did you mean 'labels'"),
        (lambda batch: {"input": batch["input"]}, "lacks 'labels'"),
        (lambda batch: batch | {"fc.weight": 0}, "not an input"),
        (lambda batch: batch | {"input": batch["input"][1:]}, "'input' has the shape"),
        (lambda batch: batch | {"labels": batch["labels"].astype(np.float32)}, "float32, but must be int64"),
        (lambda batch: batch | {"labels": np.full_like(batch["labels"], 5)}, "label 5 is out of range"),
        (lambda batch: [batch, batch | {"labels": batch["labels"] * 0 - 1}], "Micro-batch 2 of 2: .* label -1"),
        (lambda batch: [], "empty"),
        (lambda batch: batch["input"], "dictionary"),
    ],
)
def test_a_bad_batch_changes_nothing(route, spoil, message):
    trainer, twin, batch = started(route)
    with pytest.raises(tg.TilegradError, match=message):
        trainer.step(spoil(batch))
    assert_same_future(trainer, twin, batch)


@ROUTES
def test_an_interrupt_halfway_through_the_update_changes_nothing(route, monkeypatch):
    trainer, twin, batch = started(route)
    adam = OPERATORS["adam_update"]
    kernel, calls = adam.kernel, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return kernel(*arguments)

    monkeypatch.setitem(vars(adam), "kernel", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(batch)
    monkeypatch.undo()
    assert_same_future(trainer, twin, batch)


def test_dropout_draws_a_new_mask_for_each_micro_batch():
    model = Model()
    hidden = model.node("Mul", model.input("x", [1, 64]), model.constant(np.ones((1, 64), np.float32), "fc.weight"))
    graph = model.load(model.node("Dropout", hidden, np.float32(0.5), np.bool_(True)))
    trainer = tg.Trainer(tg.make_training(graph, loss="mse", optimizer=tg.SGD(lr=0.1)), learning_rate=0)
    batch = {"x": [list(range(64))], "target": [[0] * 64]}
    foreseen = trainer.gradients([batch, batch])[0]
    losses = [trainer.step(batch), trainer.step(batch), trainer.step([batch, batch]), trainer.step(batch)]
    assert foreseen == (losses[0] + losses[1]) / 2
    assert len(set(losses)) == 4


def test_what_cannot_be_trained(tmp_path):
    shutil.copyfile(shared("corpus/cnn/training_model.onnx"), tmp_path / "training_model.onnx")
    for step, message in [
        ("cnn", "takes a graph"),
        (tg.load_workload(shared("corpus/cnn/forward.onnx")), "make_training"),
        (tg.load_workload(tmp_path), "has no values for stem.weight"),
        (replace(cnn("imported"), loss=None), "no scalar loss"),
    ]:
        with pytest.raises(tg.TilegradError, match=message):
            tg.Trainer(step)
    for rate in (-1, float("nan"), "0.1"):
        with pytest.raises(tg.TilegradError, match="learning_rate"):
            tg.Trainer(cnn("imported"), learning_rate=rate)


def test_a_model_larger_than_the_machine_is_refused_before_its_weights_are_made():
    model = build_model("mlp", {"features": 1 << 22, "hidden": [1 << 22], "classes": 2})
    with pytest.raises(tg.TilegradError, match="this machine has"):
        tg.Trainer(tg.make_training(model, optimizer=tg.AdamW()))


def test_a_step_without_an_optimizer_gives_only_gradients():
    step, batch = line(optimizer=None), {"x": [[1]], "target": [[3]]}
    assert tg.Trainer(step).gradients(batch)[1]["fc.weight"].item() == -4
    with pytest.raises(tg.TilegradError, match="no optimizer"):
        tg.Trainer(step).step(batch)
    with pytest.raises(tg.TilegradError, match="no optimizer"):
        tg.Trainer(step, learning_rate=0.1)


@ROUTES
def test_a_cnn_converges(route):
    step = cnn(route)
    trainer = tg.Trainer(step, learning_rate=0.01)
    unseen = [images(step, seed) for seed in range(1000, 1010)]
    assert trainer.evaluate(unseen) > 1
    for seed in range(120):
        trainer.learning_rate = 0.01 * (1 - seed / 120)
        trainer.step([images(step, 2 * seed), images(step, 2 * seed + 1)])
    assert trainer.evaluate(unseen) < 0.15


def test_gpt2_tiny_learns_to_repeat_the_first_token():
    """No position but the first can answer without attention."""
    step, random = tg.load_workload("gpt2_tiny"), np.random.default_rng(0)
    tokens_name, labels_name = step.inputs

    def sequences():
        tokens = random.integers(8, size=(16, 6))
        labels = np.repeat(tokens[:, :1], 6, axis=1)
        return {tokens_name: tokens, labels_name: labels if step.tensors[labels_name].rank == 2 else labels.ravel()}

    trainer = tg.Trainer(step, learning_rate=0.003)
    for _ in range(150):
        trainer.step(sequences())
    assert trainer.history.loss[0] > np.log(8)
    assert trainer.evaluate([sequences() for _ in range(4)]) < 0.05
    with pytest.raises(tg.TilegradError, match="index 1000000"):
        trainer.step(sequences() | {tokens_name: np.full((16, 6), 1_000_000)})
