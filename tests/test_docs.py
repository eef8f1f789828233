"""The manual's Python examples. tests/test_pipeline.py runs those that need a whole run."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nearfab.accelerator.sketch import sketch
from nearfab.board.driver import Device
from nearfab.core.onnx import write_onnx
from nearfab.core.recipe import Dense, Pool, Recipe
from nearfab.runner import artifacts
from nearfab.sim.pseudo_terminal import serve
from tests.stored_runs import unpack_0_2_0

ROOT = Path(__file__).parents[1]


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert blocks
    return "\n".join(blocks)


def run(code, **names):
    exec(code, names)
    return names


@pytest.fixture
def default_models(tmp_path, monkeypatch):
    """What the default run leaves, but for a far smaller network."""
    monkeypatch.chdir(tmp_path)
    out = Path("build/default")
    out.mkdir(parents=True)
    network = Recipe(layers=(Pool(size=14), Dense())).network((28, 28, 1), 2)
    write_onnx(network, out / "frozen.onnx")
    write_onnx(sketch(network, 4, 8), out / "quantized.onnx")


def test_the_models_page(default_models, capsys):
    run(examples("docs/models.md"))
    assert capsys.readouterr().out.count("array(") == 2


def test_the_hls4ml_page(default_models):
    """Without the line that places and routes, which the backend's own tests cover."""
    run(re.sub(r".*\.build\(.*", "", examples("docs/hls4ml.md")))
    assert Path("build/core/core.v").exists()


def test_the_estimator_page(monkeypatch, tiny_dataset):
    """On a few small images in place of the default sample."""
    monkeypatch.setattr("nearfab.data.load_dataset", lambda: tiny_dataset)
    assert run(examples("docs/estimator.md"))["result"].recipe.layers


def test_the_deployment_page(tmp_path, monkeypatch):
    folder, board = artifacts.bitstream(unpack_0_2_0(tmp_path))
    monkeypatch.chdir(folder)
    # A simulation on a busy machine is slow by the wall clock.
    monkeypatch.setattr(Device, "open", partial(Device.open, timeout=60))
    with serve(folder, board) as port:
        code = examples("docs/deployment.md").replace("/dev/ttyUSB1", port)
        assert len(run(code, images=np.zeros((2, 8, 8, 1), np.uint8))["classes"]) == 2
