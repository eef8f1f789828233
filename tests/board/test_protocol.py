import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.board import protocol
from nearfab.board.protocol import DeviceInfo, Kind, Packet
from nearfab.core.errors import BadInput

payloads = st.lists(st.integers(0, 255) | st.integers(0xD4, 0xD7), max_size=40).map(bytes)
packets = st.builds(Packet, st.sampled_from(Kind), st.integers(0, 63), payloads)


def test_the_wire_bytes_are_those_of_the_manual():
    assert Packet(Kind.IDENTIFY, 5).encode().hex(" ") == "85 20 dd d4"
    assert (
        Packet(Kind.IMAGE, 5, bytes([0, 0xD5, 0xFF, 7])).encode().hex(" ")
        == "05 00 d5 f5 ff 07 cf 27 d4"
    )


@given(packets)
def test_packets_survive_the_wire(packet):
    *wire, end = packet.encode()
    assert end == protocol.END
    assert not {protocol.END, protocol.CREDIT, protocol.RESET} & set(wire)
    assert Packet.decode(bytes(wire)) == packet


@given(packets, st.data())
def test_a_changed_byte_is_noticed(packet, data):
    wire = bytearray(packet.encode()[:-1])
    wire[data.draw(st.integers(0, len(wire) - 1))] ^= data.draw(st.integers(1, 255))
    assert Packet.decode(bytes(wire)) is None


def test_device_files_round_trip_and_newer_ones_are_refused(tmp_path):
    sizes = {"sample_bytes": 1, "classes": 10, "logit_bytes": 2, "logit_exponent": -4}
    link = {"baud": 8_000_000, "clock_mhz": 42.0, "buffer_bytes": 256}
    info, path = (
        DeviceInfo(design="ab", board="b", shape=(28, 28, 1), **sizes, **link),
        tmp_path / "d",
    )
    info.save(path)
    assert DeviceInfo.load(path) == info
    assert info.link_frames_per_second == 800_000 / 788
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(BadInput, match="format is 2"):
        DeviceInfo.load(path)
