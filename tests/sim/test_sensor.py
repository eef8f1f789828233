"""A sensor's model sends the picture only if it was set up correctly."""

import ctypes
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nearfab.core.camera import SENSORS
from nearfab.core.files import HW
from nearfab.shell.camera.registers import script_for
from nearfab.sim import native

SCL, SDA = 2, 1
MILLISECOND = 760
"""In steps of the waveform."""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("sensor"), Path(__file__).with_name("sensor_bench.cpp")
    native.compile_cpp(["-O2", "-shared", f"-I{HW / 'sim'}", str(source), "-o", "bench.so"], folder)
    return ctypes.CDLL(str(folder / "bench.so"))


def waveform(message):
    bits = [bit for byte in message for bit in (*np.unpackbits(np.uint8([byte])), 1)]
    clocked = [level for bit in bits for level in (bit, SCL | bit)]
    return [SCL | SDA, SCL, *clocked, 0, SCL, SCL | SDA]


def sends_picture(bench, name, script, pause=MILLISECOND, xclk_cycles=None):
    sensor = SENSORS[name]
    size = (sensor.rows, sensor.columns, 3 if sensor.has_colour else 1)
    scene = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    expected = scene
    if sensor.has_colour:
        red, green, blue = np.moveaxis(scene.astype(int), 2, 0)
        expected = (red >> 3 << 11 | green >> 2 << 5 | blue >> 3).astype(">u2")
    levels = [SCL | SDA, *waveform(script.message(script.reset)), *[SCL | SDA] * pause]
    levels += [level for write in script.writes for level in waveform(script.message(write))]
    room = ctypes.create_string_buffer(2**20)
    count = bench.record(
        name == "ov7670",
        xclk_cycles or sensor.xclk_cycles,
        *(bytes(levels), ctypes.c_size_t(len(levels))),
        *(scene.tobytes(), np.int32(size).tobytes()),
        *(room, ctypes.c_size_t(len(room))),
    )
    return room.raw[:count] == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "needed"),
    [("ov7670", (0x0C, 0x12, 0x18, 0x3E, 0x40, 0x73)), ("hm01b0", (0x3010, 0x0100))],
)
def test_every_part_of_the_set_up_is_needed(bench, name, needed):
    script = script_for(name, colour=True)
    works = partial(sends_picture, bench, name)
    assert works(script)
    assert not works(script, pause=0)
    assert not works(script, xclk_cycles=20)
    assert not works(replace(script, address=script.address + 1))
    for register in needed:
        writes = tuple(write for write in script.writes if write[0] != register)
        assert not works(replace(script, writes=writes)), hex(register)
