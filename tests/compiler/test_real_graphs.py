"""Whole analyses of files that other people made."""

import os
import subprocess
import sys

import pytest

import tilegrad as tg
from checkout import shared

# Stream's figures, from the description of its training graphs.
MACS = {"resnet18_full": 6_657_994_752, "resnet18_lora": 4_899_708_928, "gpt2like": 9_927_917_568}
OTHER_HARDWARE = [
    *(f"stream/hardware_2025/eyeriss_like_{size}_core" for size in ("single", "quad")),
    *(f"stream/hardware_2026/eyeriss_like_{size}_core" for size in ("single", "dual", "quad")),
    *(f"stream/hardware_2026/{name}" for name in ("fusemax", "simba", "simba_small", "tpu_v7_ironwood")),
    "stream/hardware_2026/meta_prototype_dual_core_simd_offchip",
    *(f"zigzag/{name}" for name in ("eyeriss_like", "meta_prototype", "tpu_like")),
]


@pytest.mark.parametrize(
    ("workload", "hardware"),
    [(name, f"stream/hardware_{year}/tpu_like_quad_core") for name in MACS for year in (2025, 2026)]
    + [("resnet18_full", hardware) for hardware in OTHER_HARDWARE],
)
def test_streams_training_graphs_have_clean_audits(workload, hardware):
    graph = tg.load_workload(shared(f"third_party/stream/workloads/{workload}_training.onnx"))
    result = tg.analyze(graph, tg.load_accelerator(shared(f"third_party/{hardware}.yaml")))
    assert tg.audit(result) == []
    assert result.summary["macs"] == MACS[workload]
    assert set(result.operators.phase) == {"forward", "backward", "optimizer"}


def test_nothing_that_costs_is_dropped():
    operators = tg.analyze(tg.load_workload(shared("corpus/cnn")), "edge_npu").operators
    cycles = operators.groupby("op_type").cycles.min()
    costed = ["SoftmaxCrossEntropyLoss", "ConvGrad", "BatchNormInternal", "BatchNormalizationGrad", "AdamWOptimizer"]
    assert (cycles[costed] > 0).all()


def test_results_do_not_depend_on_the_hash_seed():
    script = (
        "import sys, tilegrad as tg\n"
        "r = tg.analyze(tg.load_workload(sys.argv[1]), tg.load_accelerator(sys.argv[2]))\n"
        "tables = r.operators, r.tasks, r.dependencies, r.transfers, r.buffers\n"
        "print(r.summary, r.notes, *(table.to_csv() for table in tables))"
    )
    files = ("workloads/gpt2like_training.onnx", "hardware_2026/tpu_like_quad_core.yaml")
    command = [sys.executable, "-c", script, *(shared(f"third_party/stream/{name}") for name in files)]
    outputs = {
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, check=True).stdout
        for seed in ("0", "1", "4242")
    }
    assert len(outputs) == 1
