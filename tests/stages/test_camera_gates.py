"""Each of the camera's gates can fail."""

import numpy as np
import pytest

from nearfab.core import reference
from nearfab.core.certainty import Certainty
from nearfab.core.dataset import Split
from nearfab.core.errors import GateFailed
from nearfab.core.network import INPUT, PIXELS, Conv, Network
from nearfab.core.preparation import Preparation
from nearfab.data import LoadedDataset
from nearfab.sim.board import Answer
from nearfab.sim.camera import Watched
from nearfab.stages import camera_gates

SHAPE = (8, 8, 3)


@pytest.fixture
def job_with(make_job, monkeypatch):
    """Its network tells red pictures from blue ones."""
    weights = np.zeros((*SHAPE, 2), np.float32)
    weights[:, :, 0, 0] = weights[:, :, 2, 1] = 1
    dense = Conv(name="dense", inputs=(INPUT,), weights=weights, bias=np.zeros(2, np.float32))
    monkeypatch.setattr(camera_gates, "_network", lambda run: Network(SHAPE, (dense,), PIXELS))
    labels = np.arange(40) % 2
    images = np.random.default_rng(0).integers(0, 100, (40, *SHAPE), np.uint8)
    images[np.arange(40), :, :, 2 * labels] += 100
    split = Split(images, labels)
    dataset = LoadedDataset(("red", "blue"), split, split, split, Preparation(SHAPE), [], "", [])
    return lambda **device: make_job({"device": device}, dataset)


def test_accuracy_must_hold_through_the_sensor(job_with):
    camera_gates.judge_accuracy(job := job_with(camera="ov7670"))
    assert job.figures["camera"]["accuracy"] == 1
    with pytest.raises(GateFailed, match=r"from 100.00% to 50.00%.*sensor is grey"):
        camera_gates.judge_accuracy(job_with(camera="hm01b0"))
    camera_gates.judge_accuracy(job_with(camera="hm01b0", max_camera_loss=50))


def test_a_streaming_core_must_keep_up(job_with):
    run = job_with(camera="ov7670").run
    camera_gates.check_pace(run, {"style": "streaming", "interval_cycles": 1_500_000})
    camera_gates.check_pace(run, {"style": "shared", "interval_cycles": 3_000_000})
    with pytest.raises(GateFailed, match="at least 32 frames/s"):
        camera_gates.check_pace(run, {"style": "streaming", "interval_cycles": 1_600_000})


@pytest.mark.parametrize("spoiled", [None, "scaled frames", "logits", "answers on the pins"])
def test_the_simulated_camera_must_be_exact(job_with, monkeypatch, spoiled):
    job = job_with(camera="ov7670")
    job.sections["device"] = {}

    def through_camera(folder, board, pictures):
        frames = camera_gates.view_of(job.run).through(pictures)
        logits = reference.logits(camera_gates._network(job.run), frames)
        labels = logits.argmax(axis=1) ^ (spoiled == "answers on the pins")
        frames[0, 0, 0] ^= spoiled == "scaled frames"
        logits[0, 0] += spoiled == "logits"
        answers = [Answer(at / 30, label, True) for at, label in enumerate(labels)]
        return Watched(frames, logits, answers, 30)

    monkeypatch.setattr("nearfab.sim.camera.through_camera", through_camera)
    monkeypatch.setattr(camera_gates, "certainty_of", lambda folder: Certainty())
    if spoiled is None:
        assert camera_gates.judge_verilog(job, latency_cycles=100).startswith("30 ")
    else:
        with pytest.raises(GateFailed, match=spoiled):
            camera_gates.judge_verilog(job, latency_cycles=100)
