"""The SPI port's gateware and both drivers together, through its pins."""

import ctypes
import fcntl
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from nearfab.board import driver, pipes, protocol
from nearfab.board.driver import Counters, Device, DeviceError
from nearfab.board.pipes import SpiPipe
from nearfab.board.protocol import DEVICE_FILE
from nearfab.core.board import load_board
from nearfab.core.errors import BadInput
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.design import write_design
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from nearfab.sim.connect import open_device
from tests.board.test_deployment import OK, CDriver, bundle_of  # noqa: F401
from tests.hardware.fake_core import PLAIN, TALKATIVE
from tests.hardware.faults import RoughWires, run_faults
from tests.hardware.reading_core import FROM_FLASH

SMALL = (PLAIN, "icebreaker", 256, "spi")


@pytest.mark.parametrize("case", [SMALL, (TALKATIVE, "ulx3s-25f", None, "spi")])
def test_every_logit_comes_back_at_any_clock_up_to_the_limit(board_of, case):
    core, board = case[0], board_of(*case)
    images = core.images(12)
    images[:10] = np.arange(protocol.DEVICE_IDLE - 1, protocol.RESET + 2)[:, None, None, None]
    for share in (1, 0.987, 0.71, 0.13):
        mhz = share * board.info.spi_hz / 1e6
        pipe = SpiPipe(lambda data, mhz=mhz: board.transfer(data, mhz), board.now)
        device = Device(pipe, board.info, TIMEOUT, 1 / share)
        assert (device.logits(images) == core.logits(images)).all()
        assert device.counters() == Counters(core.latency, core.interval)
        assert not device.faults


def test_it_serves_a_core_that_loads_its_weights(tmp_path):
    board, images = load_board("icebreaker"), FROM_FLASH.images(3)
    write_design(FROM_FLASH.write(tmp_path), board, tmp_path, DeviceSettings(host="spi"), 50_000)
    assert (open_device(tmp_path, board).logits(images) == FROM_FLASH.logits(images)).all()


def test_the_host_may_send_a_byte_at_a_time(board_of):
    board, images = board_of(*SMALL), PLAIN.images(3)
    pipe = SpiPipe(lambda data: b"".join(board.transfer(bytes([b])) for b in data), board.now)
    device = Device(pipe, board.info, TIMEOUT)
    assert (device.logits(images) == PLAIN.logits(images)).all()
    assert not device.faults


def test_faults_never_give_a_wrong_answer_or_a_hang(board_of):
    board, images, timeout = board_of(*SMALL), PLAIN.images(16), 2e-3
    outcomes, slowest = run_faults(board, images, PLAIN.logits(images), 1000, timeout)
    assert outcomes["wrong"] == outcomes["gave up"] == outcomes["missed"] == 0
    assert outcomes["named"] == 111
    assert outcomes["recovered"] > 800
    assert slowest < timeout + 8 * driver.transit_seconds(board.info)


def test_slipped_bits_and_broken_bytes_are_recovered_from(board_of):
    board, images = board_of(*SMALL), PLAIN.images(300)
    wires = RoughWires(board, seed=0)
    device = Device(SpiPipe(wires.transfer, board.now), board.info, 4e-3)
    assert (device.logits(images) == PLAIN.logits(images)).all()
    assert len(device.faults) > 10


def test_the_c_driver_recovers_from_them_too(bundle_of):  # noqa: F811
    run, bundle = bundle_of(*SMALL)
    board, images = SimulatedBoard.from_verilog(run / "bitstream"), PLAIN.images(100)
    wires, c = RoughWires(board, seed=1), CDriver(bundle, board, timeout_ms=1)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint16)
    def transfer(_, address, count):
        ctypes.memmove(address, wires.transfer(ctypes.string_at(address, count)), count)

    assert c.library.host_open_spi(transfer, *c._calls[2:]) == OK
    for image, expected in zip(images, PLAIN.logits(images), strict=True):
        status, logits = c.classify(image, PLAIN.classes)
        assert status == OK and (logits == expected).all()
    assert wires.faults > 3


@pytest.mark.parametrize("level", [0x00, 0xFF])
def test_a_board_that_is_not_wired_is_named(board_of, level):
    board = board_of(*SMALL)
    pipe = SpiPipe(lambda data: bytes([level]) * len(board.transfer(data)), board.now)
    with pytest.raises(DeviceError, match="check the wiring"):
        Device(pipe, board.info, 1e-3)


SPIDEV_REQUEST = """
#include <linux/spi/spidev.h>
#include <sys/ioctl.h>
const unsigned long numbers[] = {SPI_IOC_MESSAGE(1), SPI_IOC_WR_MODE};
void take_apart(const struct spi_ioc_transfer *t, unsigned long long *to) {
    to[0] = t->tx_buf, to[1] = t->rx_buf, to[2] = t->len, to[3] = t->speed_hz;
    to[4] = t->bits_per_word, to[5] = t->cs_change | t->delay_usecs;
}
"""


@pytest.mark.needs("/usr/include/linux/spi/spidev.h")
def test_spidev_gets_the_requests_that_the_kernels_header_describes(
    design_of, board_of, tmp_path, monkeypatch
):
    (tmp_path / "a.c").write_text(SPIDEV_REQUEST)
    subprocess.run(["cc", "-shared", "-fPIC", "a.c", "-o", "a.so"], cwd=tmp_path, check=True)
    header, board = ctypes.CDLL(tmp_path / "a.so"), board_of(*SMALL)
    message, set_mode = (ctypes.c_ulong * 2).in_dll(header, "numbers")
    seen = set()

    def kernel(file, number, request):
        if number == set_mode:
            return seen.add(("mode", *request))
        assert number == message and len(request) == message >> 16 & 0x3FFF
        header.take_apart(request, fields := (ctypes.c_ulonglong * 6)())
        outgoing, incoming, size, *settings = fields
        assert size <= pipes.SPIDEV_BUFFER_BYTES
        seen.add(tuple(settings))
        ctypes.memmove(incoming, board.transfer(ctypes.string_at(outgoing, size), 8), size)

    monkeypatch.setattr(fcntl, "ioctl", kernel)
    (port := tmp_path / "spidev0.0").touch()
    described, images = design_of(*SMALL).folder / DEVICE_FILE, PLAIN.images(5)
    with Device.open(f"{port}@8", described, timeout=80) as device:
        assert (device.logits(images) == PLAIN.logits(images)).all()
        with pytest.raises(BadInput, match="Cannot open"):
            Device.open(str(port), described)
    assert seen == {("mode", 0), (8_000_000, 8, 0)}
    for rate in ("25", "0", "fast", "nan", "inf", ""):
        with pytest.raises(BadInput, match="up to 24"):
            Device.open(f"{port}@{rate}", described)


def test_a_serial_design_is_described_as_it_was_in_0_2_0(design_of, tmp_path):
    info = protocol.DeviceInfo.load(design_of(*SMALL).folder / DEVICE_FILE)
    replace(info, host="uart").save(tmp_path / DEVICE_FILE)
    assert "host" not in (tmp_path / DEVICE_FILE).read_text()
    assert info.design != design_of(*SMALL[:3]).spec.design.hex()
