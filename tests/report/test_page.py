import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.report.chart import axis
from nearfab.report.figures import add_derived_figures
from nearfab.report.page import write_report
from nearfab.terminal import show_summary
from tests.report.browser import open_tab
from tests.report.made_up import AWKWARD, STAGES, design, make_run, with_shared_engine

DESKTOP, PHONE = 1280, 360
in_chromium = pytest.mark.needs("chromium")


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with open_tab(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@in_chromium
def test_the_browser_would_notice_a_request(tab, tmp_path):
    page = write_report(make_run(tmp_path))
    page.write_text(page.read_text("utf-8").replace("<main>", '<main><img src="a.png">'), "utf-8")
    assert (tmp_path / "a.png").as_uri() in tab.open(page, DESKTOP)


@in_chromium
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
@pytest.mark.parametrize("classes", [2, 20, 100])
def test_the_page_has_its_figures_and_asks_for_nothing(tab, tmp_path, classes, width):
    page = write_report(make_run(tmp_path, classes))
    requests = tab.open(page, width)
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
    assert tab.value("document.documentElement.scrollWidth") <= width

    assert tab.text("h1") == "Passed: exact on a simulated board"
    for figure in (
        "90.30%",
        "12,346",
        "48 MHz, simulated",
        "346",
        "baud, simulated",
        "4,321 / 5,280",
    ):
        assert figure in tab.text("#figures")
    assert "latency 0.0208 ms" in tab.text("#figures")
    assert re.findall(r"90\.(\d)0%", tab.text("#stages")) == list("0123")
    assert tab.value("[...document.querySelectorAll('.agreement')].map(c => c.innerText)") == (
        ["", "", "", "", "exact", "", "exact"]
    )
    found, network, plan = design()
    assert tab.count("#estimate .chosen") == len(found.survey.levels)
    assert f"{found.survey.levels[0].units} units" in tab.text("#estimate .mark")
    assert tab.count("#training polyline") == 7
    assert tab.text("#network").count("4.3%") == len(network.layers)
    assert max(plan.layers, key=lambda layer: layer.cycles).name in tab.text("#limit")
    assert f"{2 * classes + 1} of {10 * classes + 1:,} test images" in tab.text("#mistakes")
    assert tab.count(".gallery img") == min(2 * classes + 1, 36)
    assert tab.count(".confusion") + tab.count("img.matrix") == 1
    assert tab.value("[...document.images].every(image => image.naturalWidth > 0)")
    assert tab.value(
        "[...document.querySelectorAll('.plot svg')].every(svg => svg.clientWidth > 120)"
    )


@in_chromium
def test_the_confusion_matrix_has_true_classes_down_and_names_stay_text(tab, tmp_path):
    tab.open(write_report(make_run(tmp_path, classes=2)), DESKTOP)
    cells = "[...document.querySelectorAll('.confusion td[style]')].map(cell => cell.innerText)"
    assert tab.value(cells) == ["8", "3", "2", "8"]
    assert tab.text(".confusion th") == tab.text(".gallery b") == tab.text("#warnings") == AWKWARD
    assert tab.value("document.images[0].alt") == f"{AWKWARD}/0.png"


@in_chromium
def test_uneven_classes_and_left_out_copies_are_shown(tab, tmp_path, capsys):
    path = make_run(tmp_path, last="compile") / "report.json"
    report = json.loads(path.read_text())
    report["stages"]["quantize"] |= {"uneven_classes": True, "balanced_accuracy": 0.6125}
    report["data"]["left_out_of_test"] = 1234
    report["firmware"] = {"board": "own", "style": "shared", "luts": 4321, "planned_clock_mhz": 48}
    report["firmware"] |= {"interval_cycles": 4_800_000, "latency_cycles": 6_000_000}
    add_derived_figures(report)
    path.write_text(json.dumps(report))
    tab.open(write_report(tmp_path), DESKTOP)
    show_summary(report, {})
    for shown in (tab.text("main"), capsys.readouterr().out):
        for words in ("61.25%", "1,234", "shared core", "10 frames/s", "125 ms", "4,321 LUTs"):
            assert words in shown


@in_chromium
def test_a_shared_engine_shows_what_its_multipliers_wait_for(tab, tmp_path):
    plan = with_shared_engine(make_run(tmp_path))
    tab.open(write_report(tmp_path), PHONE)
    assert plan.reason in tab.text("#hardware")
    parts = [cycles for layer in plan.layers for cycles in layer.spent.values() if cycles]
    assert tab.count(".stacked i") == len(parts)
    last = plan.layers[-1]
    busy = last.macs / (plan.multipliers * last.cycles)
    assert tab.text("#hardware tr:last-child .busy") == f"{busy:.0%}"


@in_chromium
def test_a_failed_run_opens_on_what_failed(tab, tmp_path):
    message = f"It loses 3 points on {AWKWARD}. Try more bits."
    tab.open(write_report(make_run(tmp_path, last="quantize", failure=message)), PHONE)
    assert (tab.text("h1"), tab.text("header .message")) == ("quantize failed", message)
    assert "after freeze" in tab.text("#figures")


@pytest.mark.parametrize("failure", [None, "It went wrong."])
@pytest.mark.parametrize("last", STAGES)
def test_a_run_that_stops_anywhere_has_a_page(tmp_path, last, failure):
    text = write_report(make_run(tmp_path, last=last, failure=failure, epochs=1)).read_text("utf-8")
    assert (f"<h1>{last} failed" in text) == bool(failure)
    assert ('id="mistakes"' in text) == (STAGES.index(last) - bool(failure) >= 1)
    assert AWKWARD not in text
    assert ">None" not in text


def test_signals_and_a_damaged_model_still_give_a_page(tmp_path):
    make_run(tmp_path, shape=(1, 40, 5))
    (tmp_path / "quantized.onnx").write_text("damaged")
    assert "data:image/png" in write_report(tmp_path).read_text("utf-8")


def test_report_json_alone_is_enough(tmp_path):
    report = {"format": 1, "stages": {"train": {"passed": True, "accuracy": 0.5, "images": 8}}}
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert "50.00%" in write_report(tmp_path).read_text("utf-8")


@given(st.lists(st.floats(-1e6, 1e6).map(lambda value: round(value, 4)), min_size=1))
def test_an_axis_encloses_its_values_with_a_few_ticks(values):
    found = axis(values)
    assert all(0 <= found.at(value) <= 100 for value in values)
    assert 2 <= len(found.ticks) <= 8
