"""The notebook under strain: on a very slow machine, and without its kernel. `make test-slow` runs this file."""

import re
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

import tilegrad as tg
from servers import (
    AREAS,
    BARS,
    LINES,
    POINTS,
    Traffic,
    bar_count,
    browser_page,
    explorer_in_jupyterlab,
    explorer_in_voila,
    jupyterlab,
    lab_command,
    open_tab,
    wait_for_kernel,
)
from support import ROOT, shared
from tilegrad.plots.rooflines import roofline_points
from tilegrad.plots.topology import topology_plot

MOST_BYTES_A_CHANGE = 1_500_000
LESSON = "05_fitting_memory.ipynb"  # it has a view with two figures, and a plain figure


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


def expect_every_tab(page, result):
    expect(page.locator(".tilegrad-summary")).to_contain_text(f"{result.summary['latency_cycles']:,} cycles")
    areas = sum(trace.stackgroup is not None for trace in result.memory_plot().data)
    marks = {
        "Gantt": {BARS: bar_count(result.gantt()), AREAS: areas},
        "Memory": {BARS: bar_count(result.address_map())},
        "Modules": {BARS: bar_count(result.module_plot())},
        "Operators": {"tr": min(len(result.operators), 21) + 2},
        "Roofline": {POINTS: len(roofline_points(result))},
        "Energy": {BARS: bar_count(result.energy_plot())},
        "Topology": {BARS: bar_count(topology_plot(result.schedule.tiling.accelerator))},
    }
    for title, counts in marks.items():
        tab = open_tab(page, title)
        for selector, count in counts.items():
            assert count, title
            expect(tab.locator(selector)).to_have_count(count)


@pytest.mark.parametrize("front_end", [explorer_in_jupyterlab, explorer_in_voila])
def test_every_figure_draws_on_a_machine_twenty_times_slower(page, tmp_path, front_end):
    first = tg.analyze("mlp", "edge_npu")
    second = tg.analyze(tg.with_precision(tg.load_workload("mlp"), "bf16"), "edge_npu")
    page.set_viewport_size({"width": 1280, "height": 1300})
    traffic = Traffic(page)
    with front_end(page, tmp_path, slowdown=20):
        expect_every_tab(page, first)
        numerics = open_tab(page, "Numerics")
        numerics.get_by_role("button", name="Train 20 steps").click()
        expect(numerics.locator(".tilegrad-outcome")).to_be_visible()
        expect(numerics.locator(LINES)).to_have_count(2)  # the loss and the scale of FP32
        # Only a notebook that can be saved is sent Plotly's script, packed into 2 MB.
        assert traffic.take() < (3_500_000 if front_end is explorer_in_jupyterlab else 1_000_000)

        page.get_by_label("Precision").select_option("bf16")
        expect(numerics.locator(".legendtext")).to_have_text(["FP32", "BF16"])
        expect(numerics.locator(".tilegrad-outcome")).to_be_visible()
        expect(numerics.locator(LINES)).to_have_count(4)
        expect(numerics.locator(BARS).first).to_be_attached()
        expect_every_tab(page, second)
        assert traffic.take() < MOST_BYTES_A_CHANGE
    assert traffic.hosts <= {"127.0.0.1", None}


def test_large_steps_fill_the_first_screen_and_a_change_is_light(page, tmp_path):
    page.set_viewport_size({"width": 1280, "height": 900})
    traffic = Traffic(page)
    workloads = [shared(f"third_party/stream/workloads/{name}_training.onnx") for name in ("resnet18_full", "gpt2like")]
    with explorer_in_jupyterlab(page, tmp_path):
        expect(page.locator(".nsewdrag").first).to_be_in_viewport(ratio=1)
        for workload in (*map(str, workloads), "gpt2"):
            result = tg.analyze(workload, "edge_npu")
            page.wait_for_timeout(1500)  # for the saved copy
            traffic.take()
            path = page.get_by_placeholder("an .onnx file")
            path.fill(workload)
            path.press("Enter")
            expect(page.locator(BARS)).to_have_count(bar_count(result.gantt()))
            page.wait_for_timeout(1500)
            assert traffic.take() < MOST_BYTES_A_CHANGE, workload
        lab_command(page, "apputils:change-theme", {"theme": "JupyterLab Dark"})
        expect(page.locator(".gtitle").first).to_have_css("fill", "rgb(228, 228, 228)")


def expect_the_lessons_figures(page, headline=".tilegrad-saved-summary"):
    expect(page.locator(headline)).to_contain_text("Peak memory")
    titles = [re.compile("What is live at the peak"), re.compile("Addresses in"), re.compile("against step time")]
    plots = page.locator(".js-plotly-plot, .jp-RenderedPlotly").filter(visible=True)
    for title, selector in zip(titles, (BARS, BARS, POINTS), strict=True):
        plot = plots.filter(has_text=title)
        plot.scroll_into_view_if_needed()
        if plot.locator("img.plot-img").count():  # Plotly's extension shows a picture of it until it is hovered over
            plot.hover()
        expect(plot.locator(selector).first).to_be_attached()
    expect(page.get_by_text(re.compile("model not found|Loading widget")).filter(visible=True)).to_have_count(0)


def expect_an_export(page, notebook):
    subprocess.run([sys.executable, "-m", "nbconvert", "--to=html", "--log-level=ERROR", notebook], check=True)
    page.context.set_offline(True)
    page.goto(notebook.with_suffix(".html").as_uri())
    expect_the_lessons_figures(page)


def test_a_lesson_is_run_saved_reopened_and_exported(page, tmp_path):
    page.set_viewport_size({"width": 1400, "height": 6000})
    with jupyterlab(page, tmp_path) as open_notebook:
        open_notebook(LESSON)
        wait_for_kernel(page)
        for _ in range(2):  # the second run replaces the output that holds Plotly's script
            lab_command(page, "notebook:run-all-cells")
        expect(page.locator(".js-plotly-plot").filter(visible=True)).to_have_count(3)
        expect(page.locator(".tilegrad-saved-summary")).to_be_hidden()
        lab_command(page, "docmanager:save")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        open_notebook(LESSON)
        expect_the_lessons_figures(page)
    notebook = tmp_path / "notebooks" / LESSON
    assert notebook.read_text(encoding="utf-8").count("tilegradRuntime1.offer(") == 1
    expect_an_export(page, notebook)


def test_a_lesson_run_with_no_browser_shows_untrusted_and_exported(page, tmp_path):
    page.set_viewport_size({"width": 1400, "height": 6000})
    notebook, path = nbformat.read(ROOT / "notebooks" / LESSON, as_version=4), tmp_path / "notebooks" / "run.ipynb"
    path.parent.mkdir()
    nbformat.write(NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute(), path)
    with jupyterlab(page, tmp_path) as open_notebook:
        open_notebook(path.name)
        expect_the_lessons_figures(page)
    expect_an_export(page, path)
