from dataclasses import replace

import pytest

from nearfab.board.driver import Device, WrongDesign
from nearfab.board.protocol import END, RESET, RESTART, DeviceInfo, Kind, Packet
from nearfab.core import reference
from nearfab.core.errors import BadInput
from tests.strategies import random_images


def check(bench, device, images):
    assert (device.logits(images) == reference.logits(bench.network, images)).all()


def test_extreme_and_random_images_are_exact_with_no_fault(bench, device):
    # More than there are sequence numbers, and more bytes than the buffer holds.
    count = max(100, 2 * device.info.buffer_bytes // device.info.image_bytes)
    check(bench, device, random_images(device.info.shape, count))
    assert not device.faults


def test_pixels_that_look_like_framing_are_exact(bench, device):
    check(bench, device, random_images(device.info.shape, 6) % 4 + END)


def test_the_counters_agree_with_the_report(bench, device):
    for name, cycles in vars(device.counters()).items():
        assert cycles == pytest.approx(bench.cycles[name], rel=0.01)


@pytest.mark.parametrize(
    "junk",
    [bytes([RESET]), Packet(Kind.IMAGE, 0, bytes(3)).encode(), bytes(range(200)) + bytes([END])],
    ids=["reset", "short frame", "noise"],
)
def test_it_recovers_from_junk(bench, device, junk):
    device.pipe.write(junk)
    check(bench, device, random_images(device.info.shape, 4))
    assert device.faults


def test_a_host_that_left_in_mid_frame_does_no_harm(bench, device):
    device.pipe.write(RESTART + Packet(Kind.IDENTIFY, 0).encode() + bytes(9))
    device.close()
    with Device.open(bench.port, bench.device_file, bench.timeout) as again:
        check(bench, again, random_images(device.info.shape, 4))


def test_two_hosts_cannot_share_the_port(bench, device):
    with pytest.raises(BadInput, match="Cannot open"):
        Device.open(bench.port, bench.device_file)


def test_another_design_is_refused(bench, tmp_path):
    replace(DeviceInfo.load(bench.device_file), design="00" * 8).save(tmp_path / "other.json")
    with pytest.raises(WrongDesign):
        Device.open(bench.port, tmp_path / "other.json", bench.timeout)
