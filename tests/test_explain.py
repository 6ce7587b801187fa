"""Explanations of steps whose bottleneck is known."""

from dataclasses import replace

import pytest

import tilegrad as tg
from chips import chip
from onnx_models import Model
from tilegrad.analysis.waiting import Waits
from tilegrad.plots.rooflines import roofline_points


def product(size=64):
    model = Model()
    return model.load(model.node("MatMul", model.input("a", [size, size]), model.input("b", [size, size])))


def chain():
    model = Model()
    return model.load(model.node("Tanh", model.node("Relu", model.input("x", [64, 64]))))


def test_a_product_behind_a_fast_bus_is_bound_by_its_core():
    result = tg.analyze(product(), chip(bandwidth=1024))
    why = result.explain()
    assert (why.bottleneck, why.kind) == ("core0", "core")
    assert why.share == pytest.approx(64**3 / 16 / result.summary["latency_cycles"])
    assert why.gap_cycles == result.summary["latency_cycles"] - 64**3 // 16
    assert "trials" not in vars(why)
    assert "Doubling the MAC arrays" in str(why)
    assert why.trials.speedup[0] == pytest.approx(2, rel=0.02)


def test_a_core_stalled_on_its_stream_is_not_busy():
    why = tg.analyze(chain(), chip(sram_bytes=4096, bandwidth=1)).explain()
    core = why.utilisation.set_index("kind").loc["core"]
    assert why.bottleneck == "offchip"
    assert core.busy_cycles < core.held_cycles / 10
    assert "off-chip bandwidth" in why.advice


def test_a_link_below_its_rate_is_bound_by_a_port():
    slow = replace(chip(bandwidth=64), offchip=chip(bandwidth=1).offchip)
    why = tg.analyze(chain(), slow).explain()
    assert (why.bottleneck, why.kind) == ("offchip", "port")
    assert why.utilisation.busy_cycles[0] == 2 * 64 * 64 * 4


def test_a_slow_bus_before_a_fast_memory_is_the_bottleneck():
    why = tg.analyze(chain(), replace(chip(bandwidth=1), offchip=chip(bandwidth=64).offchip)).explain()
    assert (why.bottleneck, why.kind) == ("bus", "link")


def test_a_task_waits_for_its_producer():
    result = tg.analyze(chain(), chip(), fusion="off")
    wait = Waits(result).of_task(1)
    assert (wait.reason, wait.cause.kind, wait.cause.number) == ("input", "task", 0)
    with pytest.raises(tg.TilegradError, match="no task 9"):
        Waits(result).of_task(9)


@pytest.mark.parametrize("wiring", ["bus", "star", "chain", "shared"])
def test_the_path_spans_the_step_and_points_stay_under_the_roofs(wiring):
    result = tg.analyze("mlp", chip(cores=2, sram_bytes=1 << 16, wiring=wiring))
    path = result.explain().critical_path
    assert path.cycles.sum() + path.gap_cycles.sum() == result.summary["latency_cycles"]
    assert path.gap_cycles.sum() < 0.05 * result.summary["latency_cycles"]
    points = roofline_points(result)
    assert (points.macs_per_cycle <= (8 * points.macs_per_byte).clip(upper=32) * (1 + 1e-9)).all()


def test_a_reloaded_result_is_explained_and_drawn(tmp_path):
    result = tg.analyze(product(), chip(bandwidth=1024))
    loaded = tg.load_result(result.save(tmp_path / "saved"))
    assert loaded.explain().sentence == result.explain().sentence
    assert "larger cores" in loaded.explain().advice
    _, compute, points = loaded.roofline().data
    assert compute.y == (16, 16)
    assert points.x == pytest.approx([64**3 / (3 * 64 * 64 * 4)])
    assert sum(sum(trace.x) for trace in loaded.energy_plot().data) == pytest.approx(result.summary["energy_j"])


def test_names_stay_text_and_a_step_without_macs_is_drawn():
    plain = chip()
    result = tg.analyze(chain(), replace(plain, channels=(replace(plain.channels[0], name="<script>"),)))
    page = result.explain()._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "no MACs" in result.roofline().layout.title.text
