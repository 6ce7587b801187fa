"""The bundled GPUs against published figures, and the model of a kernel against cases worked by hand."""

import csv
import runpy

import onnx.parser
import pytest

import tilegrad as tg
from checkout import ROOT, shared
from tilegrad.cost.data_types import peak_macs_per_cycle

DEVICES = {
    "v100": "V100-SXM2",
    "v100_pcie": "V100-PCIe",
    "a100": "A100-SXM4-80GB",
    "a100_pcie": "A100-PCIe-80GB",
    "h100": "H100-SXM5-80GB",
    "l4": "L4",
    "t4": "T4",
}


def published(name):
    with shared("measurements/gpu_specs.csv").open(newline="") as file:
        return next(row for row in csv.DictReader(file) if row["device"] == DEVICES[name])


@pytest.mark.parametrize("name", DEVICES)
def test_figures_are_the_published_ones(name):
    row, chip = published(name), tg.load_accelerator(name)
    (core,), (l2,) = chip.cores, chip.memories
    assert core.datapath.count == int(row["sms"])
    assert chip.clock_hz == pytest.approx(float(row["clock_mhz"]) * 1e6)
    assert chip.offchip.read_bytes_per_cycle * chip.clock_hz == pytest.approx(float(row["dram_gb_s"]) * 1e9)
    assert l2.capacity_bytes == int(row["l2_mib"]) * 2**20
    for data_type in (each for each in ("fp32", "tf32", "fp16") if row[f"{each}_tflops"]):
        tflops = 2 * peak_macs_per_cycle(core.datapath, data_type) * chip.clock_hz / 1e12
        assert tflops == pytest.approx(float(row[f"{data_type}_tflops"]), rel=1e-3, abs=0.05)  # printed to one decimal


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("name", ["a100", "h100"])
def test_large_products_approach_the_peak_of_their_type_and_never_pass_it(name, precision):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        "product (float[8192, 8192] a, float[8192, 8192] b) => (float[8192, 8192] y) { y = MatMul(a, b) }"
    )
    step = tg.with_precision(tg.load_workload(model), precision)
    result = tg.analyze(step, name)
    tflops = 2 * result.summary["macs"] / result.summary["latency_s"] / 1e12
    assert 0.5 < tflops / float(published(name)[f"{precision}_tflops"]) <= 1
    assert tg.audit(result) == []


def toy(**keys):
    """Four units of 256 MACs at 1 GHz, and 1,000 B a cycle off chip."""
    l2 = {"size": "1 MiB", "bandwidth": "8192 B/cycle"}
    core = {"count": 4, "array": {"size": "16 x 16"}, "vector": {"lanes": 256}, "memories": {"l2": l2}, **keys}
    offchip = {"size": "1 GiB", "bandwidth": "1000 GB/s", "efficiency": 0.5}
    return tg.load_accelerator({"offchip": offchip, "cores": {"sm": core}})


def run(chip, text):
    result = tg.analyze(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {text}'), chip, "off")
    assert tg.audit(result) == []
    return result


def product(chip, m, n, k):
    return run(chip, f"(float[{m}, {k}] a, float[{k}, {n}] b) => (float[{m}, {n}] y) {{ y = MatMul(a, b) }}")


def test_a_product_takes_its_launch_and_its_macs_at_the_sustained_rate():
    result = product(toy(launch="2 us", efficiency={"fp32": 0.5}, thread_blocks={}), 512, 512, 512)
    assert result.summary["latency_cycles"] == 2000 + 2 * 512**3 // 1024
    assert result.summary["lower_bound_cycles"] == 512**3 // 1024


def test_a_fifth_tile_on_four_units_takes_a_second_wave():
    chip = toy(thread_blocks={"prologue": {"fp32": 3}})
    cycles = [product(chip, 16 * tiles, 16, 1).tasks["compute_cycles"].sum() for tiles in (4, 5)]
    assert cycles == [1 + 3, 2 * (1 + 3)]


def test_a_long_reduction_is_split_between_idle_units():
    (task,) = product(toy(thread_blocks={}), 16, 16, 4096).tasks.itertuples()
    assert task.compute_cycles == 4096 / 4 + 4 * 16 * 16 * 8 / 8192  # four partial results, written and read


@pytest.mark.parametrize(("op", "share"), [("Relu", 1), ("Softmax", 0.8)])
def test_streaming_kernels_take_their_bytes_at_the_sustained_bandwidth(op, share):
    chip = toy(launch="2 us", thread_blocks={"bandwidth_share": {"reduction": 0.8}})
    result = run(chip, f"(float[2000, 1000] x) => (float[2000, 1000] y) {{ y = {op}(x) }}")
    assert result.summary["latency_cycles"] == pytest.approx(2000 + 16e6 / 500 / share, abs=2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"launch": 5}, "no unit"),
        ({"efficiency": {"fp32": 1.2}}, "efficiency"),
        ({"rates": {"fp32": 1}, "efficiency": {"fp16": 0.5}}, "no rate for fp16"),
        ({"array": {"size": "4 x 4", "systolic": True}, "thread_blocks": {}}, "thread blocks replace"),
    ],
)
def test_bad_figures_are_refused(keys, message):
    with pytest.raises(tg.TilegradError, match=message):
        toy(**keys)


def test_a_training_step_on_a_gpu_is_legal_and_computes_the_right_numbers():
    result = tg.analyze("mlp", "t4", fusion="off")
    assert tg.audit(result) == []
    assert tg.verify(result).ok


def test_held_out_deepbench_products_are_within_the_target():
    folder = shared("measurements/deepbench_gemm.csv").parent
    script = runpy.run_path(str(ROOT / "benchmarks" / "fit_gpus.py"))
    assert script["held_out_residuals"](folder)["error"].abs().mean() < 0.12
