"""The report and the explorer in Chromium. Plotly can draw empty axes with no error, so the marks are counted."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import tilegrad as tg
from made_results import small_result
from servers import AREAS, BARS, browser_page, click_at, explorer_in_jupyterlab, explorer_in_voila, open_tab
from tilegrad.plots.timeline import gantt_bars
from tilegrad.widgets.upload import MAX_UPLOAD_BYTES


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


def test_the_report_draws_offline_and_names_stay_text(page, tmp_path):
    name = "</script><b>a&b$x$"
    result = replace(small_result(), workload=name, notes=(name,))
    result.tasks.loc[0, ["node", "core"]] = name
    result.operators.loc[0, "node"] = name
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    address = result.report(tmp_path / "report.html").as_uri()
    page.goto(address)
    expect(page.locator(f"#gantt {BARS}")).to_have_count(8)
    expect(page.locator(AREAS)).to_have_count(2)
    page.select_option("#memory-choice", "sram1")
    expect(page.locator(AREAS)).to_have_count(4)

    page.locator(BARS).first.scroll_into_view_if_needed()
    page.locator(BARS).first.hover(force=True)
    for place in ("h3", "li >> nth=0", "#gantt .ytick >> nth=0", "#gantt .hovertext"):
        expect(page.locator(place)).to_contain_text(name)
    assert page.locator("b", has_text="a&b").count() == 0
    assert requests == [address]

    buttons = page.locator("#gantt .modebar-btn").evaluate_all("all => all.map(each => each.dataset.title)")
    assert "Zoom" in buttons and not [title for title in buttons if re.search("share|cloud|studio", title, re.I)]
    expect(page.locator("#gantt .gtitle")).to_have_css("fill", "rgb(34, 34, 34)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("#gantt .gtitle")).to_have_css("fill", "rgb(228, 228, 228)")


@pytest.mark.parametrize("front_end", [explorer_in_jupyterlab, explorer_in_voila])
def test_the_explorer_in_a_real_front_end(page, tmp_path, front_end):
    def expect_result(result):
        expect(page.locator(".tilegrad-summary")).to_contain_text(f"{result.summary['latency_cycles']:,} cycles")
        expect(page.locator(f".tilegrad-timeline {BARS}")).to_have_count(len(gantt_bars(result)))

    recipe, huge = tmp_path / "mine.yaml", tmp_path / "huge.onnx"
    recipe.write_text("model: mlp\ndims: {batch: 512}\noptimizer: {kind: sgd}\n")
    huge.write_bytes(bytes(MAX_UPLOAD_BYTES + 2**21))
    (tmp_path / "other.yaml").write_text("model: mlp\ndims: {batch: 2}\n")
    (tmp_path / "explorer.ipynb").write_text("a user's file, which is not to be run")
    alert, details = page.locator(".widget-html [role=alert]"), page.locator(".tilegrad-details")
    with front_end(page, tmp_path):
        expect_result(tg.analyze("mlp", "edge_npu"))
        expect(page.locator(AREAS).first).to_be_attached()
        page.wait_for_function(
            "document.querySelector('.main-svg').clientWidth === document.querySelector('.tilegrad-figure').clientWidth"
        )

        upload = page.locator(".jupyter-widgets input[type=file]").first
        upload.set_input_files(huge)
        expect(alert).to_contain_text("limit for an upload")
        upload.set_input_files(recipe)
        expect_result(tg.analyze(recipe, "edge_npu"))

        page.locator(".widget-slider", has_text="Off-chip bandwidth").locator(".noUi-handle").press("ArrowRight")
        faster = tg.analyze(
            recipe, tg.with_changes(tg.load_accelerator("edge_npu"), {"offchip.bandwidth": "51.2 GB/s"})
        )
        expect_result(faster)

        click_at(page, page.locator(BARS).first)
        expect(details).to_contain_text("Waited for")
        expect(details).to_contain_text(faster.tasks.node[0])
        expect(page.locator(".layer-above .shapelayer path")).to_have_count(2 + 1)  # its marks, and the memory's peak
        click_at(page, page.locator(".nsewdrag").last)
        expect(details).to_contain_text("Live in offchip")

        lanes = page.locator(".nsewdrag").first.bounding_box()
        page.mouse.move(lanes["x"] + lanes["width"] / 2, lanes["y"] + 5)
        page.mouse.down()
        page.mouse.move(lanes["x"] + lanes["width"] * 0.6, lanes["y"] + 5, steps=4)
        page.mouse.up()
        expect(page.locator(BARS)).not_to_have_count(len(gantt_bars(faster)))
        page.get_by_role("button", name="Whole step").click()
        expect_result(faster)

        modules = open_tab(page, "Modules")
        click_at(page, modules.locator(BARS).first)
        expect(modules.locator(".gtitle")).to_have_text(re.compile(r"fc\d, by module"))
        open_tab(page, "Gantt")

        path = page.get_by_placeholder("an .onnx file")
        path.fill("absent.onnx")
        path.press("Enter")
        expect(alert).to_contain_text("absent.onnx")
        expect_result(faster)

        # The page's paths start from the shell's folder, and a notebook's from its own.
        path.fill("other.yaml" if front_end is explorer_in_voila else "../other.yaml")
        path.press("Enter")
        expect(page.locator(".tilegrad-summary")).to_contain_text("other on edge_npu")
    expect(page.locator(".tilegrad-lost")).to_contain_text("connection to Python is lost")
