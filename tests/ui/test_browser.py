"""The report in Chromium. Plotly can draw empty axes with no error, so the marks are counted."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from made_results import small_result
from servers import AREAS, BARS, browser_page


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
