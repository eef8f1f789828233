"""The weight store and the driver together, through the pins of the UART and the memories."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest

from nearfab.board import protocol
from nearfab.board.c_header import c_header
from nearfab.board.driver import BadWeights, Device, WrongDesign
from nearfab.board.protocol import DEVICE_FILE, DeviceInfo, Kind, Packet, Weights
from nearfab.core.board import load_board
from nearfab.core.certainty import Certainty
from nearfab.core.errors import BadInput, DoesNotFit, GateFailed
from nearfab.core.files import HW
from nearfab.core.preparation import Preparation
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.design import SOURCES, write_design
from nearfab.shell.store import image, sdram
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from nearfab.sim.connect import open_device
from nearfab.sim.memories import FlashState, Memories
from nearfab.toolchain.loader import WEIGHTS_FILE
from tests.board.test_deployment import OK, WRONG_DESIGN, CDriver
from tests.hardware.fake_core import PLAIN
from tests.hardware.reading_core import FROM_FLASH, FROM_SDRAM

BOTH = pytest.mark.parametrize("core", [FROM_FLASH, FROM_SDRAM], ids=["flash", "sdram"])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(core):
        folder = tmp_path_factory.mktemp("design")
        rtl = core.write(folder / "rtl")
        return write_design(rtl, load_board(core.board), folder / "bitstream", None, 50_000)

    return write


def weights_of(design, core):
    """For the design's engine, with another core's program."""
    parts = (part.tobytes() for part in core.parts())
    return image.weights_image(design.spec.design, design.spec.ports, *parts)


def switched_on(design, weights=None, clock_mhz=None, **setup):
    """`clock_mhz` is the clock as the memories see it."""
    weights = (design.folder / WEIGHTS_FILE).read_bytes() if weights is None else weights
    clock_mhz = clock_mhz or design.planned.pll.mhz
    memories = Memories(design.family.board, clock_mhz, weights, **setup)
    return SimulatedBoard.from_verilog(design.folder, memories)


def assert_exact(board, core, weights=None, count=6):
    info = replace(board.info, weights=image.identity(weights).hex()) if weights else board.info
    device, images = Device(board, info, TIMEOUT), core.images(count, core.seed)
    assert (device.logits(images) == core.logits(images)).all()
    assert not device.faults


def test_the_checksum_is_crc_32_mpeg_2():
    assert image.checksum(b"123456789").hex() == "0376e6e7"


@BOTH
def test_both_streams_go_round_and_start_over_with_each_session(written, core):
    design = written(core)
    device = open_device(design.folder, design.family.board)
    for seed in range(3):
        images = core.images(10, seed)
        assert (device.logits(images) == core.logits(images)).all()
        assert device.burst(2) > device.burst(1)
    assert not device.faults


@BOTH
@pytest.mark.parametrize(
    ("resident", "streamed"), [(1, 0), (1, 1), (2, 2), (3, 127), (1200, 128), (513, 257)]
)
def test_one_bitstream_serves_programs_of_any_length(written, core, resident, streamed):
    other = replace(core, resident_words=resident, streamed_words=streamed, seed=resident)
    weights = weights_of(written(core), other)
    assert_exact(switched_on(written(core), weights), other, weights)


def test_the_sources_and_the_hash_do_not_depend_on_the_model(written):
    first = written(FROM_FLASH)
    second = written(replace(FROM_FLASH, streamed_words=5, seed=1, logit_exponent=-3))
    for name in (*SOURCES, first.family.constraints_file):
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes()
    assert first.weights != second.weights
    ports = first.spec.ports.model_copy(update={"logit_exponent": 1})
    assert weights_of(first, FROM_FLASH) != weights_of(
        replace(first, spec=replace(first.spec, ports=ports)), FROM_FLASH
    )


@pytest.mark.parametrize(
    ("core", "bits"), [(FROM_FLASH, 4), (FROM_SDRAM, sdram.BITS_PER_CYCLE)], ids=["flash", "sdram"]
)
def test_the_streamed_part_comes_at_the_pace_in_the_board_file(written, core, bits):
    design = written(core)
    weights = weights_of(design, replace(core, streamed_words=8192))
    board = switched_on(design, weights)
    device = Device(board, replace(board.info, weights=image.identity(weights).hex()), TIMEOUT)
    # A blank frame reads `least_words`, and the pause between two frames is hidden by the FIFO.
    cycles = (device.burst(9) - device.burst(1)) / 8
    assert 8 * core.program.word_bytes * core.least_words / cycles == pytest.approx(bits, rel=0.01)
    described = getattr(design.family.board.chip, core.program.streamed_from)
    assert described.bits_per_cycle == pytest.approx(bits, rel=0.002)


@BOTH
@pytest.mark.parametrize(
    ("flash", "status", "writes"),
    [
        (FlashState("winbond", 0x401C), 0x421C, 0),
        (FlashState("winbond", 0x0200, asleep=False, continuous_lanes=4), 0x0200, 0),
        (FlashState("winbond", asleep=False, continuous_lanes=2), 0x0200, 0),
        (FlashState("issi", 0x9C), 0xDC, 1),
        (FlashState("issi", 0x44, asleep=False, continuous_lanes=4), 0x44, 0),
    ],
)
def test_any_flash_wakes_and_only_its_qe_bit_changes(written, core, flash, status, writes):
    board = switched_on(written(core), flash=flash)
    for _ in range(2):
        assert_exact(board, core, count=1)
        board.restart()
        board.read()
    assert (board.memories.flash_status, board.memories.lasting_status_writes) == (status, writes)


@BOTH
def test_the_memories_timing_holds_at_the_slowest_and_fastest_clocks(written, core):
    design = written(core)
    for timing in (design.timings[0], design.timings[-1]):
        assert_exact(switched_on(design, clock_mhz=timing.pll.mhz), core)


@pytest.mark.parametrize(
    ("core", "mhz", "complaint"),
    [
        (FROM_FLASH, 60, "flash: it was selected while it was waking"),
        (FROM_SDRAM, 135, "SDRAM: the clock is too fast"),
        (FROM_SDRAM, 33, "SDRAM: a word was read after a refresh had come late"),
    ],
)
def test_the_models_object_to_a_clock_outside_that_range(written, core, mhz, complaint):
    with pytest.raises(GateFailed, match=complaint):
        assert_exact(switched_on(written(core), clock_mhz=mhz), core)


def resident_length_at(weights):
    return 24 + 4 * int.from_bytes(weights[16:20], "little")


def flipped(weights, at, bits=1):
    return weights[:at] + bytes([weights[at] ^ bits]) + weights[at:][1:]


@BOTH
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: b"", "are missing"),
        (lambda weights: bytes(len(weights)), "are missing"),
        (lambda weights: flipped(weights, 3), "for another engine"),
        (lambda weights: flipped(weights, 7, 0x80), "for another engine"),
        (lambda weights: flipped(weights, 11), "are damaged"),
        (lambda weights: flipped(weights, resident_length_at(weights)), "are damaged"),
        (lambda weights: flipped(weights, 2000), "are damaged"),
        (lambda weights: flipped(weights, -9, 0x10), "are damaged"),
        (lambda weights: flipped(weights, -1), "are damaged"),
        (lambda weights: weights[: len(weights) // 2], "are damaged"),
    ],
)
def test_bad_weights_are_named_and_never_answered_from(written, core, spoil, message):
    design = written(core)
    board = switched_on(design, spoil((design.folder / WEIGHTS_FILE).read_bytes()))
    with pytest.raises(BadWeights, match=message):
        Device(board, board.info, TIMEOUT)
    assert_refuses_images(board)


def assert_refuses_images(board):
    """Even from a host that takes no notice of the status."""
    for control in (Kind.IDENTIFY, Kind.BURST):
        requests = Packet(control, 1).encode() + Packet(Kind.IMAGE, 1, b"\1").encode()
        board.write(protocol.RESTART + requests)
        wire = board.read()
        assert wire.count(protocol.RESET) == 1
        packets = wire.replace(bytes([protocol.RESET]), b"").split(bytes([protocol.END]))
        (status,) = filter(None, map(Packet.decode, packets))
        assert status.kind == control and status.payload[-1] != Weights.READY


def test_another_models_weights_are_refused(written):
    design = written(FROM_FLASH)
    board = switched_on(design, weights_of(design, replace(FROM_FLASH, seed=1)))
    with pytest.raises(BadWeights, match=f"another model: .*, not {design.weights.hex()}"):
        Device(board, board.info, TIMEOUT)


def test_a_faulty_sdram_is_named(written):
    board = switched_on(written(FROM_SDRAM), stuck_sdram_bits=1 << 9)
    with pytest.raises(BadWeights, match="copy in the SDRAM"):
        Device(board, board.info, TIMEOUT)
    assert_refuses_images(board)


def test_the_driver_waits_out_a_start_that_is_far_longer_than_its_timeout(written):
    design, large = written(FROM_FLASH), replace(FROM_FLASH, streamed_words=200_000)
    weights = weights_of(design, large)
    board = switched_on(design, weights)
    assert_refuses_images(board)
    info = replace(board.info, weights=image.identity(weights).hex(), latency_cycles=0)
    device = Device(board, info, 1e-3)
    assert board.now() > 0.03 and not device.faults


def test_the_c_driver_waits_for_the_weights_and_names_bad_ones(written, board_of, tmp_path):
    design, (missing, foreign, damaged) = written(FROM_FLASH), range(5, 8)
    good, board = (design.folder / WEIGHTS_FILE).read_bytes(), switched_on(design)
    shutil.copytree(HW / "c", tmp_path / "c")
    header = c_header(board.info, "ab", Preparation(shape=board.info.shape), Certainty())
    (tmp_path / "c" / "nearfab_design.h").write_text(header)
    board.poll_seconds = 2e-6
    driver, pixel = CDriver(tmp_path, board, timeout_ms=2), FROM_FLASH.images(1)
    another = weights_of(design, replace(FROM_FLASH, seed=1))
    for weights, status in {
        b"": missing,
        flipped(good, 5): foreign,
        another: foreign,
        flipped(good, 99): damaged,
        good: OK,
    }.items():
        board.memories.write_weights(weights)
        board.restart()
        assert driver.open() == status
        assert driver.classify(pixel, 2)[0] == status
    assert driver.open() == OK
    assert (8 * driver.classify(pixel, 2)[1] == FROM_FLASH.logits(pixel)).all()

    streaming = board_of(PLAIN)
    streaming.poll_seconds = 2e-6
    assert CDriver(tmp_path, streaming, timeout_ms=2).open() == WRONG_DESIGN


def test_each_kind_of_design_is_refused_by_the_other_kinds_driver(written, board_of):
    streaming, shared = board_of(PLAIN), switched_on(written(FROM_FLASH))
    for board, other in ((streaming, shared), (shared, streaming)):
        with pytest.raises(WrongDesign):
            Device(board, other.info, TIMEOUT)


def test_only_a_design_with_a_store_has_a_new_key_in_its_device_file(written, design_of):
    assert "weights" not in json.loads((design_of(PLAIN).folder / DEVICE_FILE).read_bytes())
    design = written(FROM_FLASH)
    info = DeviceInfo.load(design.folder / DEVICE_FILE)
    assert (design.folder / WEIGHTS_FILE).read_bytes().hex().endswith(info.weights)
    assert info.buffer_bytes == 2048


def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path):
    def refused(error, message, core, board=None, settings=None):
        with pytest.raises(error, match=message):
            board = board or load_board(core.board)
            write_design(core.write(tmp_path / "rtl"), board, tmp_path / "out", settings)
        assert not (tmp_path / "out").exists()

    refused(BadInput, "from 35.1 to 125 MHz", FROM_SDRAM, settings=DeviceSettings(max_clock_mhz=30))
    refused(BadInput, r"needs a \[sdram\]", FROM_SDRAM, load_board("icebreaker"))
    refused(BadInput, "does not suit", replace(FROM_SDRAM, resident_words=1201))
    refused(DoesNotFit, "the flash has room", replace(FROM_FLASH, streamed_words=2**22))
