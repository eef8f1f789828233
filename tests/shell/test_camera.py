"""The camera's gateware in a whole design, behind a sensor's model."""

import numpy as np
import pytest

from nearfab.board.driver import Device
from nearfab.core.board import load_board
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.design import write_design
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from nearfab.sim.camera import watch
from tests.hardware.fake_core import StandIn
from tests.hardware.sensor_faults import Campaign


def board_with(folder, core, camera, fit):
    settings, board = DeviceSettings(camera=camera), load_board("icebreaker")
    write_design(core.write(folder), board, folder, settings, core.latency, fit=fit)
    return SimulatedBoard.from_verilog(folder)


def test_colour_frames_are_exact_and_those_that_find_the_core_busy_are_counted(tmp_path):
    core = StandIn(shape=(70, 64, 3), logit_bytes=3, pause=400_000)
    board = board_with(tmp_path, core, "ov7670", "pad")
    pictures = np.random.default_rng(0).integers(0, 256, (3, 240, 320, 3), np.uint8)
    watched, frames = watch(board, pictures), board.sensor.view.through(pictures)
    assert (watched.frames == frames).all() and (watched.logits == core.logits(frames)).all()
    assert [answer.label for answer in watched.answers] == core.logits(frames).argmax(1).tolist()
    assert watched.frames_per_second == pytest.approx(15, rel=0.01)
    status = Device(board.host_pipe(), board.info, TIMEOUT).camera_status()
    assert (status.dropped, status.broken) == (3, 0)


def test_no_broken_frame_is_answered_and_the_next_is_right(tmp_path):
    core = StandIn(shape=(12, 12, 1))
    board = board_with(tmp_path, core, "hm01b0", "stretch")
    tally = Campaign(board, core.logits, seed=0).run(count=13, outages=1)
    assert (tally.failures, tally.faults.total()) == (0, 13)
    assert Device(board.host_pipe(), board.info, TIMEOUT).camera_status().broken == 13

    # A module with an oscillator of its own may outrun the scaler, though no pixel is lost.
    board.sensor.set_drift(2.2)
    board.wait(0.005)
    board.answers()
    board.wait(0.03)
    assert not board.answers()
