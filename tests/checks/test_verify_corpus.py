"""Replays every corpus case that has weights. TILEGRAD_EXHAUSTIVE=1 runs each on every accelerator and precision."""

import itertools
import os

import numpy as np
import pytest

import tilegrad as tg
from checkout import shared
from chips import chip
from tilegrad.backend.feeding import bind
from tilegrad.importers import UnboundDimensionsError
from tilegrad.search.budget import BudgetError

CASES = [
    *("mlp_mse_1fc", "mlp_mse_2fc", "mlp_sgd", "mlp_adamw_decay_clip", "cnn", "cnn_nobn", "conv1d", "dynamic_batch"),
    *("gpt2_tiny", "gpt2_tiny_dynamic", "gpt2_lora", "bert_tiny", "shape_ops", "shape_ops_graph_only", "shape_ops_all"),
    *("dynamo_cnn", "dynamo_cnn_unoptimized", "dynamo_llama", "dynamo_llama_opset23", "dynamo_vit"),
]
SETTINGS = list(itertools.product(["tiny", "edge_npu", "systolic_quad"], ["fp32", "fp16"]))
if os.environ.get("TILEGRAD_EXHAUSTIVE"):
    RUNS = [(case, *setting) for case in CASES for setting in SETTINGS]
else:  # each case once, and the small ones on the tiny chip, which is the slowest to replay
    RUNS = [(case, *setting) for case, setting in zip(CASES[:8], itertools.cycle(SETTINGS[:2]))]
    RUNS += [(case, *setting) for case, setting in zip(CASES[8:], itertools.cycle(SETTINGS[2:]))]


def step_and_batch(folder):
    with np.load(folder / "golden.npz") as stored:
        batch = {key.removeprefix("input/"): stored[key] for key in stored if key.startswith("input/")}
    imported = (folder / "training_model.onnx").exists()
    source = folder if imported else folder / "forward.onnx"
    try:
        step = tg.load_workload(source)
    except UnboundDimensionsError as error:
        step = tg.load_workload(source, dims=dict.fromkeys(error.names, 2))
    if not imported:
        step = tg.make_training(step, "cross_entropy" if "labels" in batch else "mse")
    batch = {name: batch[name] for name in step.inputs if name in batch}
    return bind(step, batch)[0], batch


def tiny_chip(step):
    """Each core holds half of the step's largest tensor, or the least above that in which every node can run."""
    sram_bytes = max(64, max(tensor.size_bytes for tensor in step.tensors.values()) // 2)
    while True:
        try:
            tg.tile(step, small := chip(cores=2, sram_bytes=sram_bytes))
            return small
        except tg.TilegradError as error:
            if "for its smallest tile" not in str(error):
                raise
            sram_bytes = sram_bytes * 3 // 2


def assert_proven(result, batch):
    verdict = tg.verify(result, batch)
    assert verdict.ok, verdict.message
    assert not verdict.unproven
    assert tg.audit(result) == []


def check_case(folder, accelerator, precision):
    """Returns whether the budget made it recompute."""
    step, batch = step_and_batch(folder)
    step = tg.with_precision(step, precision)
    hardware = tiny_chip(step) if accelerator == "tiny" else tg.load_accelerator(accelerator)
    plain = tg.analyze(step, hardware)
    assert_proven(plain, batch)
    if accelerator == "tiny":
        assert any(task.blocking.steps > 1 for task in plain.schedule.tasks)
        stored = set(plain.transfers.tensor[plain.transfers.kind == "store"])
        assert stored & set(plain.transfers.tensor[plain.transfers.kind == "load"]), "nothing is spilled and read back"

    with pytest.raises(BudgetError) as refusal:
        tg.analyze(step, hardware, memory_budget=1)
    budget = refusal.value.smallest_bytes
    lean = tg.analyze(step, hardware, memory_budget=budget)
    assert lean.summary["peak_memory_bytes"] <= budget
    recomputes = "recompute" in set(lean.operators.phase)
    assert recomputes == (budget < plain.summary["peak_memory_bytes"])
    if recomputes:
        assert_proven(lean, batch)
    else:
        assert lean.summary == plain.summary
    return recomputes


def test_no_case_is_left_out():
    assert {path.parent.name for path in shared("corpus").glob("*/golden.npz")} == set(CASES)


@pytest.mark.parametrize(("case", "accelerator", "precision"), RUNS)
def test_schedules_are_legal_and_right(case, accelerator, precision):
    recomputes = check_case(shared(f"corpus/{case}"), accelerator, precision)
    if (case, accelerator, precision) == ("cnn", "tiny", "fp32"):  # a step that stays on chip has nothing to gain
        assert recomputes
