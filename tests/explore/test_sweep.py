"""One real sweep, on a scheduler and two workers on loopback. One of them is killed at work."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from nearfab import api
from nearfab.core.board import BOARDS
from nearfab.core.errors import BadInput, GateFailed
from nearfab.explore import cluster
from nearfab.explore.compare import compare
from nearfab.explore.sweep import explore
from nearfab.terminal import show_sweep
from tests.explore.clusters import Processes, killed_at_work
from tests.report.browser import open_tab
from tests.runner.toy_pipeline import artifacts_in
from tests.synthetic import write_npz

pytestmark = pytest.mark.xdist_group("sweep")

NAME = '<b>&"é/..'
SETTINGS = {
    "estimate.max_macs": 2_000,
    "estimate.frames_per_second": 100_000,
    "train.epochs": 5,
    "train.shift": 0,
    "train.flip": "none",
    "quantize.method": "post-training",
    "quantize.weight_bits": 6,
}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home = tmp_path_factory.mktemp("sweep")
    out, data, own = home / "out", write_npz(home / "data.npz"), home / "own.toml"
    own.write_text(f"name = {json.dumps(NAME)}\n" + (BOARDS / "icebreaker.toml").read_text("utf-8"))
    with Processes() as processes:
        client = processes.scheduler(home)
        _, doomed = (processes.worker(client, name, home / name) for name in ("kept", "doomed"))
        client.wait_for_workers(2, timeout=120)
        with killed_at_work(client, "doomed", doomed, lambda: any(out.glob(".nearfab/results/*"))):
            arguments = {"settings": SETTINGS}, 3, client.scheduler.address
            report = explore(data, ["icebreaker", own], out, *arguments)
        assert doomed.poll() is not None
        assert not list(home.glob("kept/**/dataset"))
    return out, report


@pytest.fixture
def out(swept, tmp_path):
    return shutil.copytree(swept[0], tmp_path / "out")


class InProcess:
    """Stands in for Dask, and notes what it is asked for."""

    def __init__(self, dataset):
        self.dataset, self.asked, self.fails = dataset, [], False

    def submit(self, then, task, *arguments, **hints):
        self.asked.append(arguments[1:] or task.__name__)
        then(cluster.TaskFailed("Out of memory.") if self.fails else task(self.dataset, *arguments))

    def finish(self):
        pass


@pytest.fixture
def pool(out, monkeypatch):
    pool = InProcess(out / ".nearfab/base/.nearfab/dataset")
    monkeypatch.setattr(cluster, "connected", contextmanager(lambda *_: (yield pool)))
    return pool


def test_no_trial_is_lost_and_each_network_is_trained_once(swept):
    out, report = swept
    assert json.loads((out / "explore.json").read_text()) == report
    trials = report["trials"]
    assert (report["format"], len(trials), report["failed"]) == (1, 3, [])
    assert {trial["board"] for trial in trials} == {"icebreaker", NAME}
    assert all(trial["validation_accuracy"] > 0.9 for trial in trials)
    best = max(trials, key=lambda trial: (trial["frames_per_second"], trial["validation_accuracy"]))
    assert best["on_front"]
    runs = [artifacts_in(out / trial["folder"]) for trial in trials]
    networks = {run["architecture.toml"] for run in runs}
    assert len({run["model.keras"] for run in runs}) == len(networks) < len(trials)


def test_a_trial_is_an_ordinary_run_with_nothing_to_redo(out, swept):
    for trial in swept[1]["trials"]:
        folder = out / trial["folder"]
        before = artifacts_in(folder), api.report(folder).report["stages"]
        result = api.quantize(out=folder)
        assert (artifacts_in(folder), result.report["stages"]) == before
        assert result.accuracy == trial["accuracy"]


def test_a_sweep_resumes_and_repeats_only_what_is_missing(out, swept, pool):
    assert (explore(None, [], out, {}), pool.asked) == (swept[1], [])
    lost = swept[1]["trials"][0]["folder"]
    shutil.rmtree(out / lost)
    pool.fails = True
    report = explore(None, [], out, {})
    assert len(report["trials"]) == 2
    assert [(f["folder"], f["message"]) for f in report["failed"]] == [(lost, "Out of memory.")]
    pool.fails = False
    assert explore(None, [], out, {}) == swept[1]
    assert pool.asked == [(lost, "quantize")] * 2


def test_trials_that_fail_a_gate_are_reported_and_keep_their_reports(out, pool):
    with pytest.raises(GateFailed, match="No trial passed"):
        explore(None, [], out, {"settings": {"quantize.max_weight_bytes": 1}}, trials=1)
    (failed,) = json.loads((out / "explore.json").read_text())["failed"]
    assert "bytes of weights" in failed["message"]
    assert (out / failed["folder"] / "model.keras").exists()


@pytest.mark.parametrize(
    ("boards", "options", "message"),
    [
        (["icebraker"], {}, "did you mean"),
        (["zcu104"], {}, "HLS-only"),
        ([], {"settings": {"model": "lenet5"}}, "its own networks"),
        ([], {"test_data": "missing.npz"}, "missing.npz"),
    ],
)
def test_bad_input_leaves_no_folder(tmp_path, boards, options, message):
    with pytest.raises(BadInput, match=message):
        explore(write_npz(tmp_path / "data.npz"), boards, tmp_path / "out", options)
    assert not (tmp_path / "out").exists()


def test_a_sweep_does_not_go_in_a_runs_folder(out, swept):
    with pytest.raises(BadInput, match="holds a run"):
        explore(None, [], out / swept[1]["trials"][0]["folder"], {})


def test_trials_can_be_shown_and_compared(swept, capsys):
    out, report = swept
    show_sweep(report, out / "explore.html")
    assert NAME in capsys.readouterr().out
    rows = {row[0]: row[1:] for row in compare([out / t["folder"] for t in report["trials"]])}
    assert rows["Frames/s"] == [f"{t['frames_per_second']:,.0f}" for t in report["trials"]]
    assert rows["Shared with the first"] == ["", "60", "60"]


@pytest.mark.needs("chromium")
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_links_each_point_to_its_report_and_names_stay_text(swept, tmp_path, width):
    out, report = swept
    page = out / "explore.html"
    with open_tab(tmp_path) as tab:
        assert [url for url in tab.open(page, width) if url[:5] != "data:"] == [page.as_uri()]
        assert tab.value("document.documentElement.scrollWidth") <= width
        links = tab.value("[...document.querySelectorAll('.point')].map(point => point.href)")
        reports = [out / trial["folder"] / "report.html" for trial in report["trials"]]
        assert links == list(map(Path.as_uri, filter(Path.is_file, reports)))
        assert tab.count(".point.front") == sum(trial["on_front"] for trial in report["trials"])
        assert NAME in tab.text("#trials")
        assert NAME in tab.text(".legend")
        assert tab.count("#trials b, .legend b") == 0
