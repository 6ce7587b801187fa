"""The explorer and its pieces, without a browser."""

import asyncio
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tilegrad as tg
from made_results import small_result
from onnx_models import Model
from tilegrad.widgets import ResultView, TimelineView
from tilegrad.widgets.latest import DEBOUNCE_S, Latest


def forward_model(path):
    model = Model()
    weight = model.constant(np.ones((6, 4), np.float32), "fc.weight")
    path.write_bytes(model.proto(model.node("MatMul", model.input("x", ["batch", 6]), weight)).SerializeToString())
    return path


def test_a_forward_model_becomes_a_step_and_the_code_gives_it_again(tmp_path):
    explorer = tg.Explorer(forward_model(tmp_path / "it's.onnx"), "systolic_quad", dims={"batch": 5})
    assert explorer.result.summary["macs"] == 5 * 6 * 4
    explorer.loss.value = "mse"
    assert explorer.result.summary["macs"] == 2 * 5 * 6 * 4
    explorer.lora.value, explorer.precision.value, explorer.budget.value = 2, "fp16", "1 MiB"
    for slider in explorer.hardware.sliders.values():
        slider.value = 2
    assert explorer.error is None
    assert explorer.result.summary["trainable_parameters"] == 2 * (6 + 4)
    names = {}
    exec(explorer.code, names)
    assert names["result"].summary == explorer.result.summary
    assert (len(names["chip"].cores), names["chip"].clock_hz) == (8, 2e9)
    assert {memory.capacity_bytes for memory in names["chip"].memories} == {16 << 20}


def test_a_baseline_shows_each_change():
    explorer = tg.Explorer("mlp", "edge_npu")
    explorer.pin_button.click()
    explorer.precision.value = "int8"
    old, new = (each.summary["offchip_bytes"] for each in (explorer.baseline, explorer.result))
    assert new < old / 3
    assert f"{new / old - 1:+.1%}" in explorer.comparison.value


def test_every_tab_draws_and_the_numerics_run():
    view = tg.Explorer("mlp", "systolic_quad").view
    pages = {title: view.page(title) for title in view.tabs.titles}
    assert len(pages["Topology"].data[1].x) == 4
    assert len(pages["Graph"].data[1].x) > 1
    pages["Numerics"].train_button.click()
    losses = pages["Numerics"].training.trainer.history.loss
    assert losses.iloc[-1] < losses.iloc[0]


def test_a_view_that_is_replaced_or_closed_frees_its_figures():
    explorer = tg.Explorer()
    first = explorer.view.page("Gantt").gantt
    explorer.fusion.value = "off"
    second = explorer.view.page("Gantt").gantt
    assert first.comm is None and second.comm is not None
    explorer.close()
    assert second.comm is None


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: tg.Explorer(dims=8), "not a dictionary"),
        (lambda: tg.Explorer(dims={"batch": "8"}), "whole number"),
        (lambda: TimelineView("mlp"), "tilegrad.analyze"),
        (lambda: TimelineView(small_result(), "SRAM1"), "Did you mean 'sram1'"),
        (lambda: ResultView(None), "tilegrad.analyze"),
        (lambda: ResultView(small_result(), tab="gant"), "Did you mean 'Gantt'"),
        (lambda: tg.save_figure(small_result(), "a.svg"), "takes a figure"),
    ],
)
def test_bad_arguments_are_refused(call, said):
    with pytest.raises(tg.TilegradError, match=said):
        call()


def test_only_the_newest_request_runs():
    ran, delivered = [], []

    async def drag():
        latest = Latest(lambda future: delivered.append(future.result()))
        for position in range(5):
            latest.request(lambda position=position: ran.append(position) or position)
        assert ran == []
        while not delivered:
            await asyncio.sleep(DEBOUNCE_S / 4)

    asyncio.run(drag())
    assert ran == delivered == [4]


def test_a_schedule_of_200000_tasks_is_light_and_zooms_to_one_task():
    result, count = tg.analyze("mlp", "systolic_quad"), 200_000
    starts = np.arange(count) // 4 * 100
    tasks = result.tasks.iloc[np.arange(count) % len(result.tasks)].reset_index(drop=True)
    tasks = tasks.assign(task=np.arange(count), start_cycle=starts, end_cycle=starts + 90)
    tasks["core"] = pd.Series(np.arange(count) % 4).map("core{}".format)
    summary = {**result.summary, "latency_cycles": int(starts[-1]) + 90}
    view = TimelineView(replace(result, tasks=tasks, summary=summary))
    assert sum(len(figure.to_json()) for figure in (view.gantt, view.memory)) < 5e6
    view.gantt.layout.xaxis.range = (4_000_010, 4_000_020)
    rows = [row for trace in view.gantt.data for _, row in trace.customdata]
    assert sorted(rows) == [160_000, 160_001, 160_002, 160_003]
    assert view.memory.layout.xaxis.range == (4_000_010, 4_000_020)
