"""The explorer and its pieces, without a browser."""

import asyncio
import json
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tilegrad as tg
from checkout import ROOT, table_rows
from made_results import small_result
from onnx_models import Model
from tilegrad.analysis.pipeline import Request
from tilegrad.cancelling import Cancelled
from tilegrad.widgets import ResultView, TimelineView
from tilegrad.widgets import latest as latest_module
from tilegrad.widgets.latest import DEBOUNCE_S, Latest
from training_models import mlp_recipe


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
    for label in list(explorer.hardware.sliders):
        explorer.hardware.sliders[label].value = 2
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
    rows = table_rows(explorer.comparison.value)
    assert rows["Off-chip traffic"][2] == f"\N{DIVISION SIGN} {old / new:.3g}"
    assert rows["Precision"] == ["fp32", "int8"]
    assert not {"Workload", "Fusion", "Clock"} & set(rows)
    explorer.precision.value, explorer.hardware.sliders["Clock"].value = "", 2
    rows = table_rows(explorer.comparison.value)
    assert (rows["Clock"], "Precision" in rows) == (["1 GHz", "2 GHz"], False)
    assert rows["Peak memory"][2] == "+0.0%"
    explorer.unpin_button.click()
    assert (explorer.baseline, explorer.comparison.value) == (None, "")


def test_every_tab_draws_and_the_numerics_run():
    view = tg.Explorer("mlp", "systolic_quad").view
    pages = {title: view.page(title) for title in view.tabs.titles}
    assert len(pages["Topology"].plot.figure.data[0].x) == 4
    assert {"fc1", "fc2", "fc3"} <= set(pages["Modules"].plot.figure.layout.yaxis.ticktext)
    assert view.page("Graph") is pages["Modules"]
    assert table_rows(pages["Operators"].table.value)["Whole step"][1] == "100.0%"
    pages["Numerics"].train_button.click()
    losses = pages["Numerics"].training.trainer.history.loss
    assert losses.iloc[-1] < losses.iloc[0]


def test_a_change_updates_the_figures_and_closing_frees_them():
    explorer = tg.Explorer()
    first = explorer.view.page("Gantt").gantt
    explorer.accelerator.value = "systolic_quad"
    assert explorer.view.page("Gantt").gantt is first and first.comm is not None
    assert "systolic_quad" in first.figure.layout.title.text
    explorer.close()
    assert first.comm is None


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
        latest = Latest(delivered.append, pytest.fail)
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
    assert sum(len(each.figure.to_json()) for each in (view.gantt, view.memory)) < 5e6
    view.gantt.on_zoom((4_000_010e-9, 4_000_020e-9))
    rows = [row for trace in view.gantt.figure.data for _, row in trace.customdata]
    assert sorted(rows) == [160_000, 160_001, 160_002, 160_003]
    assert view.memory.figure.layout.xaxis.range == pytest.approx((4_000_010e-9, 4_000_020e-9), rel=1e-12)


def test_a_click_marks_its_bar_and_tells_of_it():
    view = TimelineView(small_result())
    view.gantt.on_click(0, ["tasks", 1])
    assert "conv_grad (ConvGrad), backward" in view.details.value
    assert (view.gantt.marks[0]["x0"], view.gantt.marks[0]["x1"]) == (24e-9, 40e-9)
    view.gantt.on_click(0, ["transfers", 0])
    facts = table_rows(view.details.value)
    assert (facts["Size"], facts["Serves"]) == (["64 B, at 8 GB/s"], ["task 0 (conv)"])
    assert (view.gantt.marks[0]["x0"], view.gantt.marks[0]["x1"]) == (0, 8e-9)
    view.colouring.value, view.search.value = "op_type", "update"
    assert {trace.name for trace in view.gantt.figure.data} == {"Conv", "ConvGrad", "SGD"}
    assert "3 of 8 match" in view.gantt.figure.layout.title.subtitle.text  # the task, and both hops of its store


def test_a_click_opens_a_module_and_back_leaves_it():
    page = ResultView(small_result(), tab="Modules").page("Modules")
    page.plot.on_click(0, "conv")
    assert page.plot.figure.layout.yaxis.ticktext == ("Conv",)
    page.back_button.click()
    assert "update" in page.plot.figure.layout.yaxis.ticktext and page.back_button.disabled


CHIP = ROOT / "tests/data/formats/store_v1/chip.yaml"


@pytest.fixture
def small(tmp_path, monkeypatch):
    """An explorer of a small recipe on a chip file that can be edited. Its open tab has no figure to draw."""
    monkeypatch.setattr(latest_module, "DEBOUNCE_S", 0)
    (tmp_path / "mlp.yaml").write_text(json.dumps(mlp_recipe(batch=32, layers=0)))
    (tmp_path / "chip.yaml").write_text(CHIP.read_text().replace("1 KiB", "8 KiB"))
    explorer = tg.Explorer(tmp_path / "mlp.yaml", tmp_path / "chip.yaml")
    assert explorer.error is None
    explorer.view.tabs.selected_index = explorer.view.tabs.titles.index("Numerics")
    yield explorer
    explorer.close()


def move_sliders(explorer):
    explorer.hardware.sliders["Array"].value = 0.5
    explorer.hardware.sliders["Cores"].value = 2


def deepen(explorer):
    """Recomputation takes a fifth off this step's peak."""
    Path(explorer.workload.value).write_text(json.dumps(mlp_recipe(layers=3)))
    explorer.dims.value = {"batch": 512}


def set_budget(explorer):
    deepen(explorer)
    explorer.budget.value = f"{int(0.85 * explorer.result.summary['peak_memory_bytes'])} B"
    assert "caused recomputation" in explorer.view.summary.value


@pytest.mark.parametrize(
    ("prepare", "offered"), [(move_sliders, "a batch of 64"), (deepen, "recomputing"), (set_budget, "no recomputation")]
)
def test_each_piece_of_advice_gives_what_it_promised(small, prepare, offered):
    prepare(small)
    advice, result = small.view.advice, small.result
    advice.button.click()
    why = advice.explanation
    promised = dict(zip(why.trials.change, why.trials.latency_cycles / result.summary["clock_hz"], strict=True))
    promised |= dict(zip(why.step_trials.change, why.step_trials.latency_s, strict=True))
    changes = list(advice.buttons)
    assert all(any(change.startswith(text) for change in changes) for text in (offered, "running in BF16", "the "))
    controls = [small.precision, small.dims, small.budget, small.hardware]
    values, factors, outcome = [control.value for control in controls], small.hardware._factors(), small._outcome
    for change in changes:
        advice.buttons[change].click()
        assert (change, small.error, small.result.summary["latency_s"]) == (change, None, promised[change])
        assert advice.buttons == {}
        with small._quiet:  # back to the advised result, with no further analysis
            small.hardware._place(factors)
            for control, value in zip(controls, values, strict=True):
                control.value = value
        small._show(outcome)
        advice.button.click()


def test_a_notch_of_the_array_doubles_its_macs_and_reset_undoes_it(small):
    first = small.result.summary
    assert small.hardware.reset_button.disabled
    for notch in (1, 2):
        small.hardware.sliders["Array"].index += 1
        assert small.result.summary["peak_macs_per_cycle"] == 2**notch * first["peak_macs_per_cycle"]
    small.hardware.reset_button.click()
    assert (small.hardware.sliders["Array"].value, small.result.summary) == (1, first)


def test_sliders_follow_an_edited_and_a_repaired_file(small, tmp_path):
    def slider():
        return small.hardware.sliders.get("On-chip memory")

    path, broken = tmp_path / "chip.yaml", tmp_path / "broken.yaml"
    text = path.read_text()
    path.write_text(text.replace("8 KiB", "32 KiB"))
    small.button.click()
    assert slider().label == "32 KiB"
    slider().index += 1
    assert (slider().label, small.result.memories.capacity_bytes[0]) == ("64 KiB", 64 << 10)
    broken.write_text("cores: [")
    small.accelerator.value = str(broken)
    assert "broken.yaml" in small.error and slider() is None and is_stale(small)
    broken.write_text(text)
    small.button.click()
    assert (small.error, slider().label, is_stale(small)) == (None, "8 KiB", False)


def test_the_numerics_follow_the_precision(small):
    small.precision.value = "bf16"
    page = small.view.page("Numerics")
    page.train_button.click()
    assert page.training.trainer.graph.precision == "bf16"
    small.precision.value = "fp16"
    assert page.training.trainer.graph.precision == "fp16"
    small.precision.value = "int8"
    assert "INT8 is only costed" in page.status.value


def test_the_code_of_an_upload_runs_after_the_explorer_is_closed(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = json.dumps(mlp_recipe(batch=3)).encode()
    small.workload.upload._receive(None, {"name": "mine.yaml", "size": len(content)}, [content])
    code, names = small.code, {}
    small.close()
    monkeypatch.chdir(tmp_path.parent)
    exec(code, names)
    assert names["result"].summary["macs"] == 3 * (2 * 8 * 8 + 3 * 8 * 2)


def is_stale(explorer):
    return "tilegrad-stale" in explorer._display._dom_classes


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


class Gate:
    """Holds the first analysis at its start until `opened` is set, and notes how each analysis ends."""

    def __init__(self, monkeypatch):
        self.reached, self.opened, self.ends = threading.Event(), threading.Event(), []
        run = Request.run

        def held(request, *arguments):
            self.reached.set()
            assert self.opened.wait(60)
            try:
                result = run(request, *arguments)
            except Cancelled:
                self.ends.append("cancelled")
                raise
            self.ends.append("finished")
            return result

        monkeypatch.setattr(Request, "run", held)


def test_a_superseded_analysis_stops_and_the_old_result_is_dimmed_meanwhile(small, monkeypatch):
    gate = Gate(monkeypatch)

    async def change_twice():
        small.precision.value = "fp16"
        await until(gate.reached.is_set)
        assert is_stale(small) and small.view.result.settings["precision"] == "fp32"
        small.precision.value = "bf16"
        gate.opened.set()
        await until(lambda: not is_stale(small))

    asyncio.run(change_twice())
    assert gate.ends == ["cancelled", "finished"]
    assert (small.error, small.view.result.settings["precision"]) == (None, "bf16")


def test_cancelled_advice_stops_and_can_be_asked_for_again(small, monkeypatch):
    gate, advice = Gate(monkeypatch), small.view.advice

    async def ask_and_cancel():
        advice.button.click()
        await until(gate.reached.is_set)
        assert "Trial 1 of" in advice.status.value
        advice.cancel_button.click()
        gate.opened.set()
        await until(lambda: gate.ends)
        assert (gate.ends, advice.buttons, advice.status.value) == (["cancelled"], {}, "")
        advice.button.click()
        await until(lambda: advice.buttons)

    asyncio.run(ask_and_cancel())
    assert "would help most" in advice.status.value
