"""The link's gateware and the driver together, through the UART's pins."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from nearfab.board import driver, protocol
from nearfab.board.driver import Counters, Device, DeviceError, WrongDesign
from nearfab.board.protocol import Kind, Packet
from nearfab.core.errors import BadInput
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from tests.hardware.fake_core import PLAIN, SLOW, SMALL_BUFFER, TALKATIVE
from tests.hardware.faults import run_faults

CASES = [(PLAIN,), (SLOW, *SMALL_BUFFER), (TALKATIVE, "ulx3s-25f")]
IDS = ["plain", "slow", "talkative"]


def opened(board):
    return Device(board, board.info, TIMEOUT)


@pytest.mark.parametrize(("case", "count"), list(zip(CASES, (300, 20, 70), strict=True)), ids=IDS)
def test_every_logit_comes_back(board_of, case, count):
    core, device = case[0], opened(board_of(*case))
    images = core.images(count)
    images[:8] = np.array([0, 255, *range(protocol.END - 1, protocol.RESET + 2)])[
        :, None, None, None
    ]
    assert (device.logits(images) == core.logits(images)).all()
    assert (device.logits(images[:1]) == core.logits(images[:1])).all()
    assert device.logits(images[:0]).shape == (0, core.classes)
    assert not device.faults


@pytest.mark.parametrize(
    ("case", "count"), [(CASES[0], 300), ((SLOW,), 30), (CASES[2], 60)], ids=IDS
)
def test_reaches_nine_tenths_of_the_slower_of_link_and_core(board_of, case, count):
    core, board = case[0], board_of(*case)
    device, start = opened(board), board.now()
    device.logits(core.images(count))
    limit = min(board.info.link_frames_per_second, board.info.clock_mhz * 1e6 / core.interval)
    assert 0.9 * limit <= count / (board.now() - start) <= limit


@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_counters_measure_the_core(board_of, case):
    core, device = case[0], opened(board_of(*case))
    assert device.counters() == Counters(core.latency, core.interval)
    assert (device.logits(core.images(2)) == core.logits(core.images(2))).all()


def test_works_at_every_clock_with_a_host_that_is_one_percent_off(design_of, tmp_path):
    design, images = design_of(PLAIN), PLAIN.images(3)
    folder = shutil.copytree(design.folder, tmp_path / "copy")
    for timing in design.timings:
        replace(design, folder=folder).save_info(timing)
        board = SimulatedBoard.from_verilog(folder)
        for error in (0.99, 1.01):
            board.set_host_baud(timing.baud * error)
            device = opened(board)
            assert (device.logits(images) == PLAIN.logits(images)).all()
            assert not device.faults, timing


@pytest.mark.parametrize(("case", "count"), [((PLAIN, *SMALL_BUFFER), 1000), (CASES[1], 27)])
def test_faults_never_give_a_wrong_answer_or_a_hang(board_of, case, count):
    core, board, timeout = case[0], board_of(*case), 2e-3
    board.poll_seconds = 2e-5
    images = core.images(16)
    outcomes, slowest = run_faults(board, images, core.logits(images), count, timeout)
    assert outcomes["wrong"] == outcomes["gave up"] == outcomes["missed"] == 0
    assert outcomes["named"] == count // 9
    assert outcomes["recovered"] > 0.8 * count
    assert slowest < timeout + 8 * driver.transit_seconds(board.info)


def test_another_design_is_refused(board_of):
    board = board_of(PLAIN)
    with pytest.raises(WrongDesign, match=board.info.design):
        Device(board, replace(board.info, design="00" * 8), TIMEOUT)


def test_any_change_to_the_core_changes_the_hash(design_of):
    assert design_of(PLAIN).spec.design != design_of(replace(PLAIN, pause=21)).spec.design


def test_the_wrong_baud_rate_is_named(board_of):
    board = board_of(PLAIN, *SMALL_BUFFER)
    board.set_host_baud(board.info.baud * 1.5)
    with pytest.raises(DeviceError, match="bitstream"):
        Device(board, board.info, 1e-3)


@pytest.mark.parametrize("babble", [b"\x00", *(bytes([byte]) for byte in range(0xD4, 0xD8))])
def test_a_board_that_babbles_cannot_hold_the_driver(board_of, babble):
    board = board_of(PLAIN, *SMALL_BUFFER)
    device, read = Device(board, board.info, 1e-3), board.read
    board.read = lambda: read() * 0 + babble * 50
    with pytest.raises(DeviceError, match="no valid reply"):
        device.logits(PLAIN.images(3))


def test_an_interrupted_call_leaves_no_stale_answers(board_of):
    device, images = opened(board_of(PLAIN)), PLAIN.images(30)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        device.logits(images, interrupt)
    assert (device.logits(images[::-1]) == PLAIN.logits(images[::-1])).all()


@pytest.mark.parametrize(
    "packets",
    [
        [Packet(Kind.IMAGE, 0, bytes(144))],
        [Packet(Kind.IDENTIFY, 5), Packet(Kind.IMAGE, 6, bytes(144))],
        [Packet(Kind.IDENTIFY, 5), Packet(Kind.IMAGE, 5, bytes(143))],
        [Packet(Kind.IDENTIFY, 5), Packet(Kind.IMAGE, 5, bytes(145))],
        [Packet(Kind.IDENTIFY, 5), Packet(Kind.BURST, 9)],
    ],
    ids=["unidentified", "skipped", "short", "long", "second control"],
)
def test_the_device_rejects_a_request_with_a_good_crc_that_breaks_the_rules(board_of, packets):
    board = board_of(PLAIN)
    board.write(b"".join(packet.encode() for packet in packets))
    wire = board.read() + board.read()
    assert wire.count(protocol.RESET) == 1
    replies = map(Packet.decode, wire.replace(bytes([protocol.RESET]), b"").split(b"\xd4"))
    assert all(reply.kind == Kind.IDENTIFY for reply in replies if reply)


@pytest.mark.parametrize(
    "images",
    [
        np.zeros((1, 12, 13, 1)),
        np.zeros((12, 12)),
        *(np.full((1, 12, 12), x) for x in (0.5, -1, 256, np.nan)),
    ],
)
def test_images_that_are_not_raw_pixels_are_refused(board_of, images):
    with pytest.raises(BadInput, match="The board takes"):
        opened(board_of(PLAIN)).logits(images)
