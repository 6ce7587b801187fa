"""What the figures hold, against tables written by hand."""

from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
from checkout import shared, table_rows
from chips import chip
from made_results import empty_result, repeated_result, small_result
from tilegrad.accelerator import bundled_accelerators
from tilegrad.plots.memory import memory_profile
from tilegrad.plots.timeline import bar_outline, gantt_bars
from tilegrad.plots.topology import topology_plot
from training_models import gpt2_recipe, mlp_recipe


def test_gantt_has_a_lane_for_each_core_and_used_link():
    figure = small_result().gantt()
    lanes = figure.layout.yaxis.ticktext
    assert lanes == ("core0", "core1", "down", "noc", "up")
    assert [trace.name for trace in figure.data] == ["forward", "backward", "optimizer"]
    forward = figure.data[0]
    drawn = [(lanes[lane], *span) for lane, *span in zip(forward.y, forward.base, forward.x, strict=True)]
    assert drawn == [("core0", 8e-9, 12e-9), ("down", 0, 8e-9)]
    assert "40 MACs, 83% of peak" in forward.hovertext[0]  # of 12 cycles at 4 a cycle


def test_merged_bars_keep_every_row_and_a_window_refines_them():
    result = repeated_result(25_000)
    bars = gantt_bars(result)
    assert 2500 < len(bars) <= 5000
    assert bars["count"].sum() == 200_000
    assert bars.busy_cycles[bars.table == "tasks"].sum() == 25_000 * (12 + 16 + 4)
    assert len(result.gantt().to_json()) < 2_000_000
    assert gantt_bars(result, window=(52_000, 52_052))["count"].tolist() == [1] * 8


def test_the_memory_profile_is_stacked_by_role():
    profile = memory_profile(small_result(), "sram0")
    assert profile.index.tolist() == [0, 8, 20, 24, 52]
    assert profile.to_dict("list") == {"input": [64, 64, 0, 0, 0], "activation": [0, 64, 64, 0, 0]}
    assert memory_profile(small_result(), "sram0", window=(10, 22)).sum(axis=1).to_dict() == {10: 128, 20: 64, 22: 64}


def test_thinning_keeps_a_peak_of_one_cycle():
    result = repeated_result(5000)
    result.buffers.loc[len(result.buffers)] = (-2, "spike", "scratch", "sram0", 128, 100, 52_010, 52_011, "")
    totals = memory_profile(result, "sram0").sum(axis=1)
    assert len(totals) <= 1500
    assert totals.max() == 228
    assert totals.asof(52_010) == 228
    assert all(totals.asof(cycle) >= 128 for cycle in range(8, 260_000, 52 * 37))  # never below what is live


def test_capacity_is_a_line_when_near_and_a_label_when_far():
    near, far = small_result().memory_plot("sram1").layout, small_result().memory_plot().layout
    assert [line.y0 for line in near.shapes] == [192, 256]
    assert far.yaxis.range[1] < 2 * 128
    assert "125 KiB, 1,000 times the peak" in far.annotations[1].text


def test_bad_arguments():
    with pytest.raises(tg.TilegradError, match="Did you mean 'sram1'"):
        small_result().memory_plot("SRAM1")
    for window in ((5, 5), 3, (0, float("nan"))):
        with pytest.raises(tg.TilegradError, match="range of cycles"):
            small_result().gantt(window)


def test_a_result_with_no_work_still_has_a_report(tmp_path):
    assert "tiny on pair" in empty_result().report(tmp_path / "empty.html").read_text(encoding="utf-8")


def bars_of(figure):
    """The trace's name and the opacity of each bar, by its table and row."""
    return {
        tuple(bar): (trace.name, opacity)
        for trace in figure.data
        for bar, opacity in zip(trace.customdata, np.broadcast_to(trace.marker.opacity, len(trace.x)), strict=True)
    }


def with_modules():
    small = small_result()
    operators = small.operators.assign(module=["net.0.conv", "net.1.conv", "head"])
    return replace(small, operators=operators, buffers=small.buffers.assign(module="head"))


@pytest.mark.parametrize(
    ("by", "names"), [("op_type", ["Conv", "ConvGrad", "SGD"]), ("module", ["net.*.conv", "net.*.conv", "head"])]
)
def test_a_transfer_has_the_colour_of_the_task_that_it_serves(by, names):
    bars = bars_of(with_modules().gantt(by=by))
    assert [bars["tasks", row][0] for row in range(3)] == names
    assert [bars["transfers", row][0] for row in range(5)] == [names[task] for task in (0, 1, 1, 2, 2)]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("CONV", {("tasks", 0), ("tasks", 1), ("transfers", 0), ("transfers", 1), ("transfers", 2)}),
        ("sgd", {("tasks", 2), ("transfers", 3), ("transfers", 4)}),
        ("y", {("transfers", 1)}),
        (".*", set()),
    ],
)
def test_a_search_fades_all_else(text, found):
    figure = small_result().gantt(find=text)
    assert {bar for bar, (_, opacity) in bars_of(figure).items() if opacity == 1} == found
    assert f"{len(found)} of 8 match" in figure.layout.title.subtitle.text


def test_the_outline_lies_on_its_bar():
    outline, _ = bar_outline(small_result(), "transfers", 1)  # on the fourth lane
    assert (outline["x0"], outline["x1"], outline["y0"] + outline["y1"]) == (20e-9, 24e-9, pytest.approx(2 * 3))


def nanoseconds_by_row(figure):
    times = dict.fromkeys(figure.layout.yaxis.ticktext, 0)
    for trace in (trace for trace in figure.data if trace.xaxis == "x"):
        for row, time_s in zip(trace.y, trace.x, strict=True):
            times[figure.layout.yaxis.ticktext[row]] += time_s * 1e9
    return times


def test_modules_can_be_drilled_into():
    """The three operators take 20, 20 and 12 ns."""
    result = with_modules()
    top = result.module_plot()
    assert nanoseconds_by_row(top) == pytest.approx({"net.*.conv": 40, "head": 12})
    assert {module for trace in top.data for module in trace.customdata} == {"net.*.conv", "head"}
    assert sum(sum(trace.x) for trace in top.data if trace.xaxis == "x2") == pytest.approx(8e-9, rel=1e-9, abs=0)
    assert sum(sum(trace.x) for trace in top.data if trace.xaxis == "x3") == 128
    assert nanoseconds_by_row(result.module_plot("net.*.conv")) == pytest.approx({"Conv": 20, "ConvGrad": 20})
    assert nanoseconds_by_row(result.module_plot("net.1")) == pytest.approx({"conv": 20})
    apart = nanoseconds_by_row(result.module_plot(join_repeats=False))
    assert apart == pytest.approx({"net.0.conv": 20, "net.1.conv": 20, "head": 12})
    with pytest.raises(tg.TilegradError, match="Did you mean 'head'"):
        result.module_plot("heads")


def boxes_of(figure):
    """The place of each core and of each memory, by its name."""
    return [
        {text.split("</b>")[0][3:]: (x, y) for text, x, y in zip(trace.hovertext, trace.x, trace.base, strict=True)}
        for trace in figure.data[:2]
    ]


def test_simbas_mesh_is_a_grid_of_six_by_six():
    simba = tg.load_accelerator(shared("third_party/stream/hardware_2026/simba.yaml"))
    places = boxes_of(topology_plot(simba))[0]
    mesh = {home: places[core.name] for core in simba.cores[:36] for home in core.homes}
    assert len(set(mesh.values())) == 36
    assert [len({place[axis] for place in mesh.values()}) for axis in (0, 1)] == [6, 6]
    ends = ({mesh.get(name) for name in (*each.senders, *each.receivers)} for each in simba.channels)
    links = {frozenset(pair) for pair in ends if len(pair) == 2 and None not in pair}
    assert [np.abs(np.subtract(*link)).sum() for link in links] == [1] * (2 * 6 * 5)


def test_every_accelerator_is_drawn_with_a_place_for_each_box():
    patterns = ("stream/hardware_*/*.yaml", "zigzag/*.yaml")
    paths = [path for each in patterns for path in shared("third_party").glob(each) if ".mapping" not in path.name]
    assert len(paths) >= 15
    made = [chip(cores=5, wiring=wiring) for wiring in ("bus", "star", "chain", "shared")]
    for accelerator in map(tg.load_accelerator, [*bundled_accelerators(), *paths, *made]):
        cores, memories = boxes_of(topology_plot(accelerator))
        assert len(cores) == len(accelerator.cores) and accelerator.offchip.name in memories, accelerator.name
        assert len({*cores.values(), *memories.values()}) == len(cores) + len(memories), accelerator.name


def report_text(result, folder):
    return result.report(folder / "report.html").read_text(encoding="utf-8").partition("<body>")[2]


def test_the_report_stands_alone(tmp_path):
    result = tg.analyze(gpt2_recipe() | {"precision": "bf16"}, chip(), fusion="off", memory_budget="1 MiB")
    page = report_text(result, tmp_path)
    rows = table_rows(page)
    settings = {"Dimension batch": "2", "Dimension seq": "4", "Precision": "bf16", "Fusion": "off"}
    settings |= {"Memory budget": "1 MiB", "tilegrad version": tg.__version__}
    assert {key: rows[key][0] for key in settings} == settings
    assert {"forward", "backward", "MFU", "MAC", "Critical path"} <= set(rows)
    assert rows["Whole step"][1] == "100.0%"
    assert "predictions" in page and "bus of 1 was never scored" in page and result.explain().sentence in page
    assert "trials" not in vars(result.explain())


def test_the_report_has_the_advice_once_it_is_measured(tmp_path):
    result = tg.analyze(mlp_recipe(layers=0), chip())
    why = result.explain()
    assert "would help most" not in report_text(result, tmp_path)
    advice = why.sentences()[-2:]
    loaded = tg.load_result(result.save(tmp_path / "saved"))
    assert all(sentence in report_text(loaded, tmp_path) for sentence in advice)
