"""The model builders, against the sizes of the published models."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest

import tilegrad as tg
from checkout import shared
from mac_counts import macs
from tilegrad.graph import Phase
from tilegrad.models import build_model
from tilegrad.workloads import bundled_workloads

# As torchvision and transformers count them.
PUBLISHED = {
    "mlp": 785 * 256 + 257 * 128 + 129 * 10,
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "gpt2_tiny": (256 + 128 + 2) * 64 + 2 * (12 * 64**2 + 13 * 64),
    "gpt2": 124_439_808,
    "bert_base": 109_514_298,
    "bert_large": 335_174_458,
    "vit_base": 86_567_656,
    "llama_7b": 6_738_415_616,
    "llama_70b": 68_976_648_192,
}
SMALL = {"layers": 1, "hidden": 16, "heads": 4, "ffn": 24}
TEXT = SMALL | {"vocab": 11, "positions": 8}
TINY = [
    ("mlp", {"features": 5, "hidden": 7, "classes": 4}),
    ("resnet", {"image": 40, "width": 2, "classes": 4}),
    ("vit", SMALL | {"image": 8, "patch": 4, "classes": 4}),
    ("gpt2", TEXT | {"dropout": 0.1}),
    ("bert", TEXT),
    ("bert", TEXT | {"head": "qa"}),
    ("bert", TEXT | {"predictions": 2}),
    ("llama", TEXT | {"kv_heads": 2}),
]


def random_batch(graph):
    rng, tensors = np.random.default_rng(0), [graph.tensors[name] for name in graph.inputs]
    return {
        t.name: rng.integers(0, 4, t.shape) if t.dtype.kind == "i" else rng.standard_normal(t.shape, np.float32)
        for t in tensors
    }


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts_are_the_published_ones(name):
    step = tg.load_workload(name, dims={"batch": 2})
    assert step.count(step.parameters) == step.count(step.trainable) == PUBLISHED[name]
    assert (step.name, step.tensors[step.inputs[0]].shape[0]) == (name, 2)


def test_the_lora_recipe_trains_only_adapters():
    assert set(bundled_workloads()) >= {*PUBLISHED, "resnet18_lora"}
    step = tg.load_workload("resnet18_lora")
    assert step.count(step.parameters) - step.count(step.trainable) == PUBLISHED["resnet18"]


@pytest.mark.parametrize(("depth", "count"), [(34, 21_797_672), (101, 44_549_160), (152, 60_192_808)])
def test_other_resnets(depth, count):
    graph = build_model("resnet", {"depth": depth})
    assert graph.count(graph.parameters) == count


@pytest.mark.parametrize(
    ("case", "model", "config"),
    [
        ("full_resnet18", "resnet", {}),
        ("full_gpt2_124m", "gpt2", {}),
        ("full_bert_base", "bert", {"head": "classification"}),
        ("full_bert_large", "bert", {"head": "classification", "layers": 24, "hidden": 1024, "heads": 16}),
    ],
)
def test_macs_are_those_that_pytorch_counts(case, model, config):
    facts = json.loads(shared(f"corpus/{case}/case.json").read_text())
    for measured in facts["measurements"]:
        dims = {key: measured[key] for key in ("batch", "seq") if measured[key]}
        step = tg.load_workload({"model": model, "config": config, "dims": dims})
        assert 2 * macs(step, [Phase.FORWARD]) == measured["flops_forward"]
        assert 2 * macs(step) == measured["flops_forward_backward"]
    assert (step.count(step.parameters), len(step.parameters)) == (facts["parameter_count"], facts["parameter_tensors"])


def test_loading_allocates_no_weight_or_mask():
    tracemalloc.start()
    build_model("llama", {"layers": 2}, {"seq": 4096})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4096 * 4096  # a quarter of the mask


@pytest.mark.parametrize(("model", "config"), TINY)
def test_each_family_learns_and_can_be_costed(model, config):
    step = tg.load_workload(
        {"model": model, "config": config, "dims": {"batch": 3}, "optimizer": {"kind": "adam", "lr": 0.01}}
    )
    trainer, batch = tg.Trainer(pickle.loads(pickle.dumps(step))), random_batch(step)
    for _ in range(25):
        trainer.step(batch)
    assert trainer.history.loss.iloc[-1] < 0.8 * trainer.history.loss.iloc[0]
    assert tg.analyze(step, "edge_npu").summary["macs"] == macs(step)


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_prefix_has_the_same_logits_at_any_batch_and_length(model):
    graph = build_model(model, TEXT, {"batch": 2, "seq": 8})
    tokens = random_batch(graph)["input_ids"]
    whole, prefix = (tg.run(graph, {"input_ids": ids})["logits"] for ids in (tokens, tokens[1:, :3]))
    np.testing.assert_allclose(prefix, whole[8:11], rtol=1e-5, atol=1e-6)
    with pytest.raises(tg.TilegradError, match=r"seq is 9, but \w+ has 8 positions"):
        tg.load_workload(graph, {"seq": 9})


def test_predictions_are_the_rows_of_the_chosen_positions():
    full, some = (build_model("bert", TEXT | {"dropout": 0} | more, {"batch": 2}) for more in ({}, {"predictions": 2}))
    batch = random_batch(full)
    found = tg.run(some, batch | {"masked_positions": np.array([[5, 1], [0, 7]])})["logits"]
    np.testing.assert_allclose(found, tg.run(full, batch)["logits"][[5, 1, 8, 15]], rtol=1e-5, atol=1e-6)


def test_weights_follow_the_seed():
    first, again, other = (build_model("mlp", seed=seed).value("fc1.weight") for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
