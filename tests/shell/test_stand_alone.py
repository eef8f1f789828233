"""A design with a camera: its answers with no host, and how it shares the core with one."""

import numpy as np
import pytest

from nearfab.board.bundle import write_bundle
from nearfab.board.driver import Device
from nearfab.core.board import load_board
from nearfab.core.certainty import Certainty
from nearfab.core.preparation import Preparation
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.answer.table import Meaning
from nearfab.shell.design import write_design
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from nearfab.sim.camera import watch
from nearfab.sim.sensor import Fault, FaultKind
from nearfab.sim.test_bench import write_test_bench
from tests.board.arduino import Sketch
from tests.hardware.fake_core import StandIn
from tests.hardware.frames import waves

# It answers before its last pixels, and its frames are too large for a slow link's one field.
CORE = StandIn(shape=(40, 40, 3), classes=5, unused=30)
MEANING = Meaning(Certainty(least_structure=1), ["a", "b", "\u05d2", "d", "e"])
PICTURES = waves(3, (40, 40, 3), np.random.default_rng(0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def board(run):
    folder = run / "bitstream"
    settings = DeviceSettings(camera="hm01b0", baud=1_500_000)
    write_design(
        CORE.write(run / "rtl"),
        load_board("icebreaker"),
        folder,
        settings,
        CORE.latency,
        meaning=MEANING,
    )
    board = SimulatedBoard.from_verilog(folder)
    assert board.info.camera_fields > 1
    watch(board, PICTURES[:1])
    board.tap(False)
    return board


def assert_answers_alone(board, pictures):
    board.read()
    watched = watch(board, pictures)
    classes, _, sure = MEANING.certainty.answers(watched.frames, watched.logits)
    assert [answer[1:] for answer in watched.answers] == list(zip(classes, sure, strict=True))
    lines = [MEANING.names[c] if s else "not sure" for c, s in zip(classes, sure, strict=True)]
    assert board.read().decode().endswith("".join(f"{line}\r\n" for line in lines))
    return sure.tolist()


def test_pins_and_text_answer_each_frame(board):
    assert assert_answers_alone(board, [PICTURES[1], PICTURES[0] * 0]) == [True, False]


def test_a_host_polls_classifies_and_captures_and_then_gives_the_core_back(board):
    images, seen = CORE.images(2), board.sensor.view.through(PICTURES)
    board.sensor.show(PICTURES[2:])
    with Device(board.host_pipe(), board.info, TIMEOUT) as device:
        assert (device.logits(images) == CORE.logits(images)).all()
        assert device.burst(1) == CORE.latency
        answer = device.camera_answer()
        assert (answer.label, answer.sure) == (CORE.logits(seen)[2].argmax(), True)
        scenes = [board.sensor.view.scene(picture) for picture in PICTURES]
        board.sensor.queue(scenes[0], Fault(FaultKind.EXTRA_LINES, 0, 1))
        board.sensor.queue(scenes[1])
        assert (device.frame() == seen[1]).all()
        assert device.camera_status().broken == answer.broken + 1
        assert (device.logits(images) == CORE.logits(images)).all()
        assert not device.faults
    assert assert_answers_alone(board, PICTURES[:1]) == [True]


@pytest.mark.needs("c++")
def test_the_arduino_sketch_prints_the_cameras_answers(board, run, tmp_path):
    images = CORE.images(1)
    write_test_bench(run / "rtl", images, CORE.logits(images))
    (run / "bitstream" / "top.bin").write_bytes(b"not routed")
    Preparation(shape=CORE.shape).save(preparation := run / "preparation.json")
    meaning = (MEANING.names, MEANING.certainty)
    bundle = write_bundle(run, load_board("icebreaker"), preparation, *meaning, tmp_path / "bundle")
    board.sensor.show(PICTURES[2:])
    checked, *answers = Sketch(bundle, board).run(loops=10).splitlines()
    label = CORE.logits(board.sensor.view.through(PICTURES[2:])).argmax()
    assert checked == "The test image got the right logits."
    assert answers[-1] == MEANING.names[label]
