"""The shares of a step's time and energy, and the modules that they go to."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tilegrad as tg
from checkout import ROOT, shared
from chips import chip
from made_results import empty_result, small_result
from onnx_models import Model
from tilegrad.results.breakdown import KEYS, TIME_PARTS
from tilegrad.results.modules import UNNAMED, graph_modules, module_by_name
from tilegrad.training import unroll_micro_batches
from training_models import gpt2_recipe, mlp_recipe

NODES = ["conv", "conv_grad", "update"]


def nanos(table, *columns):
    return table.loc[NODES, list(columns)].to_numpy() * 1e9


def test_a_transfer_goes_to_the_operator_that_it_serves():
    """x is loaded for 8 cycles, y moved for 4 and w stored for 8. The five equal bursts share the DRAM's 4 nJ."""
    table = small_result().breakdown()
    assert table.index.tolist() == NODES
    np.testing.assert_allclose(nanos(table, *TIME_PARTS), [[12, 8, 0, 0], [16, 4, 0, 0], [4, 8, 0, 0]])
    np.testing.assert_allclose(nanos(table, "time_s", "energy_j"), [[20, 1 + 0.8], [20, 2 + 1.6], [12, 1 + 1.6]])
    assert table.share.tolist() == pytest.approx([20 / 52, 20 / 52, 12 / 52])


def test_overlap_launches_waiting_and_static_power():
    """The first two tasks share cycles 16 to 20, so the second gets 14 of its 16. Nothing happens from 32 to 40."""
    small = small_result()
    tasks = small.tasks.assign(
        start_cycle=[8, 16, 40], end_cycle=[20, 32, 44], launch_cycles=[0, 4, 0], compute_cycles=[12, 8, 4]
    )
    static = pd.DataFrame([("static", "static", 4.4e-9)], columns=small.energy.columns)
    summary = small.summary | {"latency_cycles": 44, "latency_s": 44e-9, "energy_j": 12.4e-9}
    changes = {"tasks": tasks, "transfers": small.transfers[:1], "energy": pd.concat([small.energy, static])}
    table = replace(small, summary=summary, **changes).breakdown()
    np.testing.assert_allclose(nanos(table, *TIME_PARTS), [[10, 8, 0, 0], [7, 3.5, 3.5, 0], [4, 0, 0, 8]])
    np.testing.assert_allclose(nanos(table, "energy_j").ravel(), [1 + 4 + 1.8, 2 + 1.4, 1 + 1.2])


def test_fused_operators_share_their_task_by_cycles_even_with_commas_in_their_names():
    small = small_result()
    operators = pd.concat([small.operators, small.operators[:1].assign(node="relu, 6", cycles=4)])
    tasks = small.tasks.assign(fused=["conv, relu, 6", "conv_grad", "update"])
    times = replace(small, operators=operators, tasks=tasks).breakdown().time_s * 1e9
    assert times.to_dict() == pytest.approx({"conv": 15, "relu, 6": 5, "conv_grad": 20, "update": 12})


def test_a_name_that_begins_with_another_name_and_a_comma_keeps_its_share():
    model = Model()
    last = model.node("Relu", model.node("Relu", model.node("Relu", model.input("x", [8, 8]))))
    for node, name in zip(model.nodes, ["a", "a, b", "b"], strict=True):
        node.name = name
    result = tg.analyze(model.load(last), chip())
    assert len(result.tasks) == 1
    assert result.breakdown().share.to_dict() == pytest.approx(dict.fromkeys(["a", "a, b", "b"], 1 / 3))


def recomputing():
    step = tg.load_workload(mlp_recipe(batch=256, width=16, layers=4))
    small = chip(sram_bytes=1 << 15)
    result = tg.analyze(step, small, memory_budget=int(0.9 * tg.analyze(step, small).summary["peak_memory_bytes"]))
    assert "recompute" in set(result.operators.phase)
    return result


def accumulating():
    step = tg.make_training(tg.load_workload(mlp_recipe()).model, accumulate=2)
    return tg.analyze(tg.with_precision(step, "fp16"), chip())


CASES = {
    "fused": lambda: tg.analyze(gpt2_recipe(), chip(cores=2, wiring="chain")),
    "unfused": lambda: tg.analyze(mlp_recipe(), chip(cores=2, sram_bytes=512, wiring="star"), fusion="off"),
    "micro-batches": accumulating,
    "recomputation": recomputing,
    "gpu": lambda: tg.analyze(mlp_recipe(), "a100"),
    "version 1": lambda: tg.load_result(ROOT / "tests/data/formats/result_v1.result"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_parts_add_up_to_the_headline_also_when_reloaded(case, tmp_path):
    result = CASES[case]()
    loaded = tg.load_result(result.save(tmp_path / "saved"))
    for by in KEYS:
        table = result.breakdown(by)
        expected = [result.summary[key] for key in ("latency_s", "energy_j", "macs")]
        np.testing.assert_allclose(table[["time_s", "energy_j", "macs", "share"]].sum(), [*expected, 1], rtol=1e-9)
        np.testing.assert_allclose(table[TIME_PARTS].sum(axis=1), table.time_s, rtol=1e-9)
        assert (table >= 0).all().all() and table.time_s.is_monotonic_decreasing
        pd.testing.assert_frame_equal(loaded.breakdown(by), table)


def test_the_energy_of_the_bursts_is_what_the_operators_leave():
    result = CASES["unfused"]()
    parts_j = result.transfers.energy_j.sum() + result.operators.energy_j.sum()
    assert parts_j == pytest.approx(result.summary["energy_j"], rel=1e-9, abs=0)


def test_a_step_with_no_work_has_no_rows():
    assert empty_result().breakdown("module").empty


def test_depth_cuts_the_paths():
    result = tg.analyze(gpt2_recipe(), chip())
    whole, cut = result.breakdown("module"), result.breakdown("module", depth=1)
    assert set(cut.index) == {"transformer", "lm_head", "loss", "optimizer"}
    assert cut.share["transformer"] == pytest.approx(whole.share.filter(like="transformer.").sum())
    assert set(result.buffers.module[result.buffers.tensor == "transformer.ln_f.weight"]) == {"transformer.ln_f"}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"by": "modules"}, "Did you mean 'module'"),
        ({"depth": 1}, "by='module'"),
        ({"by": "module", "depth": 0}, "depth"),
    ],
)
def test_bad_arguments(arguments, said):
    with pytest.raises(tg.TilegradError, match=said):
        small_result().breakdown(**arguments)


@pytest.mark.parametrize(
    ("node", "module"),
    [
        ("h.0.mlp.fc/recompute@1", "h.0.mlp.fc"),
        ("fc1/lora/grad", "fc1.lora"),
        ("/fc1/Gemm/lora", "fc1.lora"),
        ("/layer1/layer1.0/Add", "layer1.0"),
        ("/h.0/ln_1/Mul/LayerNormFusion/_Grad/LayerNormalizationGrad_0", "h.0.ln_1"),
        ("AccumulateGrad_/h.1/Add_output_0_grad", "h.1"),
        ("onnx::SoftmaxCrossEntropyLoss::4_identity", "loss"),
        ("onnx::AdamWOptimizer::6/stem.weight", "stem"),
        ("unscale/fc1.weight#2", "fc1"),
        ("optimizer/clip", "optimizer"),
        *((name, None) for name in ("/Relu", "GPT2Gelu", "node_linear_3", "fc.weight_grad/accumulate@1", "")),
    ],
)
def test_what_a_name_spells(node, module):
    assert module_by_name(node) == module


def modules_of(graph):
    return graph_modules(unroll_micro_batches(graph))[0]


def test_all_that_a_training_step_adds_goes_to_the_layers_of_the_model():
    step = tg.make_training(tg.load_workload("mlp").model, clip_norm=1.0, accumulate=2)
    modules = modules_of(tg.with_precision(step, "fp16"))
    assert set(modules.values()) == {"fc1", "act1", "fc2", "act2", "fc3", "loss", "optimizer"}
    assert {module for node, module in modules.items() if "fc2" in node} == {"fc2"}


@pytest.mark.parametrize(
    ("name", "tops"),
    [
        ("gpt2", "transformer lm_head"),
        ("bert_base", "bert cls"),
        ("resnet18", "conv1 bn1 relu maxpool layer1 layer2 layer3 layer4 avgpool flatten fc"),
    ],
)
def test_bundled_models_have_pytorchs_modules(name, tops):
    step = tg.load_workload(name)
    modules = modules_of(step)
    assert {module.split(".")[0] for module in modules.values()} == {*tops.split(), "loss", "optimizer"}
    assert all(modules[node] == modules[node.removesuffix("/grad")] for node in modules)


RESNET = "conv1 layer1 layer2 layer3 layer4 linear loss"


@pytest.mark.parametrize(
    ("source", "tops"),
    [
        ("third_party/stream/workloads/gpt2like_training.onnx", "embedding pos_encoder transformer fc_out loss"),
        ("third_party/stream/workloads/resnet18_full_training.onnx", RESNET),
        ("third_party/stream/workloads/resnet18_lora_training.onnx", RESNET),
        ("corpus/cnn", "stem bn1 dw pw bn2 conv fc loss optimizer"),
        ("corpus/gpt2_tiny", "m loss optimizer"),
    ],
)
def test_onnx_runtimes_graphs_have_the_models_modules_alone(source, tops):
    modules = modules_of(tg.load_workload(shared(source)))
    assert {module.split(".")[0] for module in modules.values()} == set(tops.split())
    assert not [module for module in modules.values() if "Fusion" in module or "_output_" in module]


def test_an_update_spelled_out_in_operators_stays_with_its_weight():
    modules = modules_of(tg.load_workload(shared("third_party/stream/workloads/resnet18_lora_training.onnx")))
    assert {module for node, module in modules.items() if "layer2.1.conv2.delta_weight" in node} == {"layer2.1.conv2"}


def test_further_calls_of_a_module_are_that_module_but_ln_1_is_its_own():
    called_four_times = modules_of(tg.load_workload(shared("third_party/stream/workloads/gpt2like_training.onnx")))
    inner = {module for module in called_four_times.values() if module.startswith("transformer")}
    assert inner == {f"transformer.layers.0{part}" for part in ("", ".self_attn", ".linear1", ".linear2")}
    gpt2 = set(modules_of(tg.load_workload(shared("corpus/gpt2_tiny"))).values())
    assert {f"m.transformer.h.0.{part}" for part in ("ln_1", "ln_2", "mlp.act")} <= gpt2


def test_a_dynamo_export_is_placed_by_its_weights():
    """Its nodes are only numbered, and the weights of its linear layers have lost their names too."""
    llama = tg.load_workload(shared("corpus/dynamo_llama/forward.onnx"))
    linears = Counter(module for node, module in modules_of(llama).items() if node.startswith("node_linear"))
    assert linears == {"m.model.layers.0": 7, "m.model.layers.1": 7, "m.model": 1}
    vit = tg.load_workload(shared("corpus/dynamo_vit/forward.onnx"), {"batch": 2})
    modules = modules_of(tg.make_training(vit))
    products = {modules[node.source] for node in vit.nodes if node.op_type == "MatMul"}
    parts = ("attention", *(f"attention.{letter}_proj" for letter in "qkvo"), "mlp.fc1", "mlp.fc2")
    assert products == {f"m.vit.layers.{layer}.{part}" for layer in (0, 1) for part in parts}
    assert all(modules[node] == modules[node.removesuffix("/grad")] for node in modules)


def test_nodes_with_nothing_to_go_by():
    model = Model()
    assert modules_of(model.load(model.node("Relu", model.input("x", [2])))) == {"Relu0": UNNAMED}
