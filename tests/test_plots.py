"""What the figures hold, against tables written by hand."""

import pytest

import tilegrad as tg
from made_results import empty_result, repeated_result, small_result
from tilegrad.plots.memory import memory_profile
from tilegrad.plots.timeline import gantt_bars


def test_gantt_has_a_lane_for_each_core_and_used_link():
    figure = small_result().gantt()
    lanes = figure.layout.yaxis.ticktext
    assert lanes == ("core0", "core1", "down", "noc", "up")
    assert [trace.name for trace in figure.data] == ["forward", "backward", "optimizer"]
    forward = figure.data[0]
    drawn = [(lanes[lane], *span) for lane, *span in zip(forward.y, forward.base, forward.x, strict=True)]
    assert drawn == [("core0", 8, 12), ("down", 0, 8)]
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
