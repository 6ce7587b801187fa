"""Schedules of graphs small enough to work out by hand."""

import numpy as np
import pytest
from onnx import TensorProto

import tilegrad as tg
from chips import chip
from onnx_models import Model


def analysed(graph, accelerator, **options):
    result = tg.analyze(graph, accelerator, **options)
    assert tg.audit(result) == []
    return result


def product(rows, inner, columns):
    model = Model()
    return model.load(model.node("MatMul", model.input("a", [rows, inner]), model.input("b", [inner, columns])))


def test_an_intermediate_that_fits_stays_on_chip():
    model = Model()
    graph = model.load(model.node("Tanh", model.node("Relu", model.input("x", [64, 64]))))
    result = analysed(graph, chip(), fusion="off")
    assert len(result.tasks) == 2
    assert result.summary["offchip_bytes"] == 2 * 64 * 64 * 4
    assert result.summary["lower_bound_cycles"] == 2 * 64 * 64 * 4 // 8


def test_an_intermediate_that_does_not_fit_is_written_and_read_back():
    model = Model()
    graph = model.load(model.node("Tanh", model.node("Relu", model.input("x", [64, 64]))))
    assert analysed(graph, chip(sram_bytes=4096), fusion="off").summary["offchip_bytes"] == 4 * 64 * 64 * 4
    assert analysed(graph, chip(sram_bytes=4096), fusion="auto").summary["offchip_bytes"] == 2 * 64 * 64 * 4


def test_loads_overlap_compute():
    compute, traffic = 256**3 // 16, 3 * 256 * 256 * 4 // 2
    latency = analysed(product(256, 256, 256), chip(bandwidth=2)).summary["latency_cycles"]
    assert max(compute, traffic) <= latency < compute + traffic / 2


def test_a_small_memory_costs_traffic_near_the_known_bound():
    # With M words on chip, a product moves at least 2 n^3 / sqrt(M) - 2 M words (Smith and van de Geijn, 2017).
    least_bytes = 4 * (2 * 512**3 / 4096**0.5 - 2 * 4096)
    moved = analysed(product(512, 512, 512), chip(sram_bytes=4 * 4096)).summary["offchip_bytes"]
    assert least_bytes <= moved < 3 * least_bytes


@pytest.mark.parametrize("wiring", ["bus", "star", "chain", "shared"])
def test_edge_tiles_are_exact(wiring):
    result = analysed(product(101, 67, 53), chip(cores=3, sram_bytes=3000, wiring=wiring, bandwidth=256))
    assert result.tasks.core.nunique() == 3
    assert result.tasks.macs.sum() == 101 * 67 * 53


def test_a_bus_multicasts_a_shared_operand():
    result = analysed(product(256, 64, 64), chip(cores=4, bandwidth=64))
    assert result.tasks.core.nunique() == 4
    assert result.summary["offchip_bytes"] == 4 * (256 * 64 + 64 * 64 + 256 * 64)


def test_a_transfer_has_a_row_for_each_hop():
    transfers = analysed(product(256, 64, 64), chip(cores=2, wiring="chain", bandwidth=64)).transfers
    far = transfers[(transfers.source == "offchip") & (transfers.target == "core1.sram")]
    assert set(zip(far.hop, far.link, strict=True)) == {(0, "offchip->core0.sram"), (1, "core0.sram->core1.sram")}


def test_links_share_the_offchip_port():
    model = Model()
    graph = model.load(model.node("Relu", model.input("x", [4096, 16])))
    latency = analysed(graph, chip(cores=4, array=(1,), wiring="star", bandwidth=16)).summary["latency_cycles"]
    assert latency >= 2 * 4096 * 16 * 4 / 16


def test_a_reduction_to_a_scalar_splits_into_partial_sums():
    model = Model()
    graph = model.load(model.node("ReduceSum", model.input("x", [100003]), keepdims=0))
    result = analysed(graph, chip(cores=4, array=(1,), sram_bytes=2048, bandwidth=1024))
    assert len(result.tasks) == 5
    assert result.dependencies.values.tolist() == [[0, 4], [1, 4], [2, 4], [3, 4]]


def test_only_the_elements_touched_are_moved():
    model = Model()
    every_fourth = model.node("Slice", model.input("x", [1000, 8]), [0], [1000], [0], [4])
    assert analysed(model.load(model.node("Relu", every_fourth)), chip()).summary["offchip_bytes"] == 2 * 250 * 8 * 4

    model = Model()
    rows = model.node("Gather", np.zeros((5000, 16), np.float32), model.input("rows", [3], TensorProto.INT64))
    assert analysed(model.load(rows), chip()).summary["offchip_bytes"] == 3 * 8 + 2 * 3 * 16 * 4


def test_a_step_too_large_is_a_finding():
    with pytest.warns(tg.TilegradWarning, match=r"\(9,152 B\) more than"):
        result = analysed(product(64, 64, 64), chip(offchip_bytes=40000, sram_bytes=2048))
    assert not result.summary["fits"]
    assert result.summary["peak_memory_bytes"] == 3 * 64 * 64 * 4


def test_a_tile_that_cannot_fit_is_refused():
    with pytest.raises(tg.TilegradError, match=r"MatMul0 \(MatMul\) needs 56 B in core0.sram .* holds 16 B"):
        tg.analyze(product(8, 8, 8), chip(sram_bytes=16))


def test_tiles_for_another_chip_are_refused():
    with pytest.raises(tg.TilegradError, match="Call tile with the new chip"):
        tg.schedule(tg.tile(product(8, 8, 8), chip()), chip(cores=2))


@pytest.mark.parametrize("cores", [1, 4])
def test_with_ample_memory_no_halo_is_read_twice(cores):
    model = Model()
    smooth = model.node("Conv", model.input("x", [1, 4, 64, 64]), np.ones((4, 4, 3, 3), np.float32), pads=[1] * 4)
    moved = analysed(model.load(smooth), chip(cores, 1 << 26)).summary["offchip_bytes"]
    assert moved == 4 * (2 * 4 * 64 * 64 + 4 * 4 * 9)
