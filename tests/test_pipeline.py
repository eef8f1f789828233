"""The real stages, through the real command line. All these tests share one small run."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image
from sklearn.datasets import load_digits

from nearfab import api
from nearfab.core.errors import BadInput
from nearfab.stages.pipeline import STAGE_NAMES
from tests.test_docs import examples, run

pytestmark = pytest.mark.xdist_group("road")

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests/tiny.toml"
HEAVY = re.compile(
    r"\| +(tensorflow|keras|tf_keras|hls4ml|amaranth|pandas|numba|matplotlib)$", re.M
)


def python(*arguments, status=0, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def nearfab(*arguments, **options):
    return python("-m", "nearfab", *arguments, **options)


def report(out):
    return json.loads((out / "report.json").read_text())


def artifacts(out):
    files = (path for path in out.rglob("*") if path.is_file())
    named = {path.relative_to(out).as_posix(): path for path in files}
    return {
        name: (path.stat().st_mtime_ns, path.read_bytes())
        for name, path in named.items()
        if not name.startswith((".", "report."))
    }


@pytest.fixture(scope="module")
def journey(tmp_path_factory):
    """A run that is killed in every stage, and moved each time; and what each kill left."""
    home = tmp_path_factory.mktemp("road")
    digits = load_digits()
    np.savez(home / "digits.npz", x_train=digits.images, y_train=digits.target)
    out, options, left = home / "start", ["--data", home / "digits.npz", "--config", TINY], {}
    for stage in STAGE_NAMES:
        arguments = "-m", "tests.killed", stage, "run", "--out", out, *options
        done = python(*arguments, status=-signal.SIGKILL, cwd=ROOT)
        left[stage] = report(out)["stages"], artifacts(out), done.stdout + done.stderr
        out, options = out.rename(home / f"après l'arrêt $de {stage}"), []
    return out, left, nearfab("run", "--out", out)


@pytest.fixture
def out(journey, tmp_path):
    return shutil.copytree(journey[0], tmp_path / "build/default")


@pytest.mark.parametrize("stage", STAGE_NAMES)
def test_a_kill_leaves_the_finished_stages_whole_and_none_is_repeated(journey, stage):
    out, left, _ = journey
    stages, files, _ = left[stage]
    assert tuple(stages) == STAGE_NAMES[: STAGE_NAMES.index(stage)]
    assert stages.items() <= report(out)["stages"].items()
    assert files.items() <= artifacts(out).items()


def test_the_run_ends_with_a_bitstream_and_no_mismatch(journey):
    out, _, last = journey
    found = report(out)
    assert found["format"] == 1
    assert {"classes", "shape", "train", "validation", "test"} <= set(found["data"])
    assert {"weights", "macs", "weight_bytes"} <= set(found["network"])
    firmware = found["firmware"]
    assert {"board", "latency_cycles", "multipliers", "luts", "dsps", "brams"} <= set(firmware)
    assert firmware["clock_mhz"] <= firmware["fmax_mhz"]
    rate = firmware["clock_mhz"] * 1e6 / firmware["interval_cycles"]
    assert firmware["frames_per_second"] == pytest.approx(rate)
    assert (found["device"]["simulated"], found["device"]["level"]) == (True, "rtl")
    assert found["stages"]["quantize"]["accuracy"] > 0.8
    assert [found["stages"][name]["mismatches"] for name in ("compile", "device-test")] == [0, 0]
    assert all(s["passed"] and s["peak_memory_mb"] > 0 for s in found["stages"].values())
    assert (out / "bitstream/top.bin").stat().st_size > 100_000
    assert firmware["latency_ms"] == pytest.approx(
        firmware["latency_cycles"] / firmware["clock_mhz"] / 1000
    )
    assert re.search(r"device-test \(simulated\) +passed +exact", last.stdout)
    assert re.search(r"core [\d,]+ frames/s.*link [\d,]+ frames/s \(simulated\)", last.stdout)


def test_piped_output_is_plain_and_free_of_library_noise(journey):
    _, left, last = journey
    shown = "".join(text for _, _, text in left.values()) + last.stdout + last.stderr
    assert not re.search(r"[\x1b\r]|tensorflow|oneDNN|cuda|absl|WARNING|Info:|Interpreting", shown)


def test_a_run_with_nothing_to_do_changes_nothing_and_loads_nothing_heavy(journey):
    out = journey[0]
    before = artifacts(out), report(out)
    done = python("-X", "importtime", "-m", "nearfab", "run", "--out", out)
    assert done.stdout.count("(up to date)") == 1 + len(STAGE_NAMES)
    assert (artifacts(out), report(out)) == before
    assert not HEAVY.findall(done.stderr)


def test_the_page_is_written(journey):
    assert "<html" in (journey[0] / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def pictures(journey, tmp_path):
    images = np.load(journey[0] / ".nearfab/dataset/test_images.npy")[:5]
    for index, image in enumerate(images):
        Image.fromarray(image[..., 0]).save(tmp_path / f"{index}.png")
    return sorted(map(str, tmp_path.glob("*.png")))


def test_every_artifact_predicts_the_same(journey, pictures):
    out = journey[0]
    done = nearfab("predict", "--out", out, "--on", "quantized", "--json", *pictures)
    expected = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["file"] for each in expected] == pictures
    for target in ("hls", "rtl", "device"):
        assert list(map(vars, api.predict(pictures, out=out, on=target))) == expected
    detail = json.loads((out / ".nearfab/detail.json").read_text())
    frozen = api.predict(pictures, out=out, on="frozen")
    assert [int(each.label) for each in frozen] == detail["freeze"]["predictions"][:5]
    assert [int(each["label"]) for each in expected] == detail["quantize"]["predictions"][:5]


def test_predict_needs_no_tensorflow(journey, pictures):
    script = (
        "import sys, nearfab; nearfab.predict(sys.argv[2], out=sys.argv[1], on='quantized');"
        "assert not {'tensorflow', 'keras', 'hls4ml'} & set(sys.modules)"
    )
    python("-c", script, journey[0], pictures[0])


def change_onnx_weight(path):
    model = onnx.load(path)
    tensor = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    weights = numpy_helper.to_array(tensor).copy()
    weights.flat[np.abs(weights).argmax()] *= -1
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    onnx.save(model, path)


def change_verilog_weight(path):
    text = path.read_text()
    word = re.search(r"\[\d+\] = \d+'h[0-9a-f]*([0-9a-f]);", text)
    flipped = f"{int(word[1], 16) ^ 1:x}"
    path.write_text(text[: word.start(1)] + flipped + text[word.end(1) :])


@pytest.mark.parametrize(
    ("name", "change", "stage", "target"),
    [
        ("frozen.onnx", change_onnx_weight, "freeze", "frozen"),
        ("quantized.onnx", change_onnx_weight, "quantize", "quantized"),
        ("rtl/core.v", change_verilog_weight, "compile", "rtl"),
    ],
)
def test_a_changed_weight_fails_the_right_stage(out, pictures, name, change, stage, target):
    change(out / name)
    changed = (out / name).read_bytes()
    done = nearfab("run", "--out", out, status=1)
    assert done.stderr.startswith(f"{stage} failed.")
    assert [name for name, s in report(out)["stages"].items() if not s["passed"]] == [stage]
    assert list(report(out)["stages"])[-1] == stage
    nearfab("predict", "--out", out, "--on", target, pictures[0], status=1)
    assert (out / name).read_bytes() == changed


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("model.keras", ["freeze"]),
        ("frozen.onnx", ["freeze"]),
        ("quantized.onnx", ["quantize", "compile"]),
    ],
)
def test_a_trained_model_joins_the_road_where_it_belongs(journey, tmp_path, name, stages):
    first = journey[0]
    data = first.parent / "digits.npz"
    result = getattr(api, stages[-1])(data, model=first / name, config=TINY, out=tmp_path)
    assert list(result.report["stages"]) == stages
    assert result.accuracy == report(first)["stages"][stages[0]]["accuracy"]


def test_a_run_cannot_take_its_own_output_as_its_model(out):
    with pytest.raises(BadInput, match="would replace"):
        api.run(out=out, model=out / "frozen.onnx")


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(out, page, monkeypatch):
    """They pass the same digits as arrays, so they continue the shared run."""
    monkeypatch.chdir(out.parents[1])
    assert run(examples(page))["result"].bitstream.exists()


def test_ctrl_c_stops_quietly_and_the_next_run_carries_on(out):
    (out / "frozen.onnx").unlink()
    log = out / ".nearfab/logs/freeze.log"
    log.unlink()
    command = [sys.executable, "-m", "nearfab", "freeze", "--out", out]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not log.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        shown = process.communicate()[0]
    assert process.returncode == 130
    assert "Traceback" not in shown
    assert api.freeze(out=out).report["passed"]
