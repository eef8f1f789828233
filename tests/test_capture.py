"""What `capture` does with frames. tests/shell/test_stand_alone.py has the board's side."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from nearfab import api, deployment
from nearfab.board.driver import Device
from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation
from tests.hardware.frames import waves
from tests.stored_runs import unpack_0_2_0


@pytest.fixture
def run(tmp_path):
    return unpack_0_2_0(tmp_path)


@pytest.mark.parametrize("channels", [1, 3])
def test_frames_are_saved_exactly_and_replace_nothing(run, tmp_path, monkeypatch, channels):
    described = json.loads((run / "bitstream/device.json").read_bytes()) | {"camera": "ov7670"}
    (tmp_path / "device.json").write_text(json.dumps(described))
    frames = waves(5, (9, 12, channels), np.random.default_rng(0))
    board = SimpleNamespace(frame=iter(frames).__next__)
    monkeypatch.setattr(deployment, "output", lambda folder, name: tmp_path)
    monkeypatch.setattr(Device, "open", lambda *arguments: nullcontext(board))
    to = tmp_path / "photos"
    saved = [
        path
        for count in (3, 2)
        for path in api.capture("port", "caf\u00e9 1", to, count=count, interval=0, out=run)
    ]
    assert sorted((to / "caf\u00e9 1").iterdir()) == saved
    assert np.array_equal([Preparation(frames.shape[1:]).file(path) for path in saved], frames)


@pytest.mark.parametrize(
    "label", ["", ".", "..", "../up", "a/b", ".hidden", "a\n", "a ", "x" * 256]
)
def test_a_label_that_is_no_folders_name_is_refused(label, tmp_path):
    with pytest.raises(BadInput, match="cannot name"):
        api.capture("port", label, tmp_path / "photos", out=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_design_without_a_camera_is_named(run, tmp_path):
    with pytest.raises(BadInput, match="has no camera"):
        api.capture("port", "cat", tmp_path / "photos", out=run)
