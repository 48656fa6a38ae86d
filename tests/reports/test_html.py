"""The page, in headless Chromium."""

import math
import re

import pytest
from playwright.sync_api import sync_playwright

import onnx_amp
from onnx_amp.reports import charts
from onnx_amp.reports.html import to_html
from onnx_amp.reports.report import Report, Stop
from onnx_amp.text import visible
from onnx_amp.tuning.findings import NodeDrift
from tests.analysis.test_proof import MILD, text_model
from tests.programs import find_program
from tests.reports.examples import HOSTILE, full_report


@pytest.fixture(scope="module")
def browser():
    program = find_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report from a file. Any error, or any request beyond the file, fails the test."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True), []
    path = tmp_path / "report.html"
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_report(report):
        path.write_text(to_html(report), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert not faults


@pytest.mark.slow
def test_the_verdict_comes_first_then_each_section(visit):
    page = visit(full_report())
    assert page.inner_text("#verdict strong") == "Passed"
    assert page.locator("#verdict").bounding_box()["y"] < 120
    sections = [section.get_attribute("id") for section in page.locator("section").all()]
    assert sections == [
        "checks",
        "gained",
        "cost",
        "next",
        "precision",
        "kept",
        "depth",
        "ranges",
        "samples",
        "engine",
        "files",
        "terms",
    ]
    assert "budget 1.00e-02" in page.text_content("#depth svg")
    assert "65,504" in page.text_content("#ranges svg")
    assert "photo of net" in page.inner_text("#samples")


@pytest.mark.slow
def test_ten_thousand_nodes_can_be_searched_in_a_small_document(visit):
    page = visit(full_report(nodes=10_000))
    assert page.locator("*").count() < 4000
    assert page.inner_text("#found") == "5 of 3,334"
    page.click("#more")
    assert page.locator("#nodes tbody tr").count() == 105

    page.fill("#search", "SOFTMAX block9999")
    assert page.locator("#nodes td").all_inner_texts() == [
        "net/block9999",
        "Softmax",
        "FP32",
        "'net' reaches 70,049",
    ]
    page.fill("#search", "block9998")
    assert page.inner_text("#found") == "0 of 0"
    page.check("#every")
    assert "on the allow list" in page.inner_text("#nodes")


@pytest.mark.slow
def test_names_stay_text(visit):
    plain = visit(full_report(drift=0.5)).locator("*").count()
    page = visit(full_report(HOSTILE, drift=0.5))
    assert page.evaluate("window.hacked") is None
    assert page.locator("*").count() == plain
    assert page.text_content("h1") == visible(HOSTILE)
    assert page.locator("#nodes td").first.text_content() == f"{visible(HOSTILE)}/block0"


@pytest.mark.slow
def test_it_fits_a_phone(visit):
    page = visit(full_report("long_name" * 12))
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.slow
@pytest.mark.parametrize("drift", [1e-30, math.inf, math.nan])
def test_figures_off_any_scale_are_still_drawn(visit, drift):
    page = visit(full_report(drift=drift))
    assert page.locator("#depth circle").count() == 12
    assert not re.search(r'="(nan|-?inf)', page.inner_html("#depth svg"))


@pytest.mark.slow
def test_a_run_that_got_nowhere_still_has_a_page(visit):
    page = visit(Report(command="run", model="m", stop=Stop(message="There is no m.onnx.", exit_status=2)))
    assert page.inner_text("#verdict").split() == ["Blocked", "There", "is", "no", "m.onnx."]


def test_thinning_keeps_the_one_bad_node():
    depth = [NodeDrift(node=f"n{n}", op="Add", tensor="", drift=1e-4, added=0) for n in range(10_000)]
    depth[4321].drift = math.nan
    chart = charts.drift_chart(depth, None)
    assert len(chart.marks) < 500
    assert [(mark.label, mark.y) for mark in chart.marks if mark.tone == "bad"] == [("n4321 (Add): NaN", charts.TOP)]


@pytest.mark.slow
@pytest.mark.parametrize("data", [None, MILD], ids=["no samples", "samples"])
def test_the_chart_shows_each_bound_above_its_peak(visit, data):
    page = visit(onnx_amp.convert(text_model(), data=data).report)
    marks = page.eval_on_selector_all("#ranges circle", "all => all.map(c => [c.textContent, c.cy.baseVal.value])")
    heights = [height for label, height in marks if label.startswith("b: ")]
    assert len(heights) == (2 if data else 1)
    assert heights == sorted(set(heights))
    assert "ids lie within" in page.inner_text("#checks")
