"""Runs a bundle's sketch on this machine, with its pins wired to a simulated board."""

import ctypes
import subprocess
from ctypes import CFUNCTYPE, c_int, c_uint8, c_uint32, c_void_p
from pathlib import Path

API = Path(__file__).with_name("arduino_api")
_LONGEST_DELAY_SECONDS = 5e-3


class Wires(ctypes.Structure):
    _fields_ = (
        ("transfer", CFUNCTYPE(None, c_void_p, c_int, c_uint32)),
        ("write", CFUNCTYPE(None, c_uint8)),
        ("read", CFUNCTYPE(c_int)),
        ("millis", CFUNCTYPE(c_uint32)),
        ("delay", CFUNCTYPE(None, c_uint32)),
    )


class Sketch:
    def __init__(self, bundle, board):
        folder, flags = bundle / "arduino" / "classify", ["-Wall", "-Wextra", "-Werror", "-fPIC"]
        # As the Arduino IDE does: the sketch is C++ with Arduino.h before it, and the driver is C.
        sketch = ["-std=c++17", f"-I{API}", "-include", "Arduino.h", "-x", "c++", "classify.ino"]
        for command in (
            ["cc", *flags, "-c", "nearfab.c"],
            ["c++", *flags, "-fno-gnu-unique", "-shared", "nearfab.o", *sketch, "-o", "sketch.so"],
        ):
            subprocess.run(command, cwd=folder, check=True)
        self._library, self._board, self._received = ctypes.CDLL(folder / "sketch.so"), board, []
        board.poll_seconds = 2e-6

    def run(self, loops):
        """What it prints."""
        board = self._board
        calls = (
            self._transfer,
            lambda byte: board.write(bytes([byte])),
            self._read,
            lambda: int(board.now() * 1000),
            lambda ms: board.wait(min(ms / 1000, _LONGEST_DELAY_SECONDS)),
        )
        wires = Wires(*(kind(call) for (_, kind), call in zip(Wires._fields_, calls, strict=True)))
        self._library.run_sketch.restype = ctypes.c_char_p
        return self._library.run_sketch(wires, loops).decode()

    def _transfer(self, address, count, hz):
        received = self._board.transfer(ctypes.string_at(address, count), hz / 1e6)
        ctypes.memmove(address, received, count)

    def _read(self):
        self._received = self._received or list(self._board.read())
        return self._received.pop(0) if self._received else -1
