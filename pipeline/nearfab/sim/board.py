"""A simulated board, seen only through its pins, with its memories and its sensor at theirs."""

import ctypes
import math
import re
import weakref
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from nearfab.board.pipes import Pipe, SpiPipe
from nearfab.board.protocol import DEVICE_FILE, DeviceInfo, baud_step
from nearfab.core.camera import SENSORS, Fit, View
from nearfab.core.files import HW
from nearfab.core.ports import CORE_MODULE, CORE_VERILOG, LINK_MODULE, LINK_VERILOG
from nearfab.sim import compiled
from nearfab.sim.memories import Memories
from nearfab.sim.sensor import SimulatedSensor, handed_over
from nearfab.sim.store import STORE_MODULE, open_store

SIM = HW / "sim"
# Simulated seconds. Nothing is late in a simulation, so there is no need to wait long.
TIMEOUT = 0.04
_UNLOCKED_CYCLES = 16
_START_UP_CYCLES = 5000


class Answer(NamedTuple):
    seconds: float
    label: int
    sure: bool


class SimulatedBoard:
    """A driver's Pipe, in simulated time. `library` has the calls of hw/sim/board.h."""

    poll_seconds = 1e-3
    """The host hears from the board this often, as it does through an FTDI bridge at its best."""

    def __init__(
        self, library: ctypes.CDLL, handle: int, info: DeviceInfo, memories: Memories | None = None
    ) -> None:
        self.info, self.memories = info, memories
        self._library, self._handle = library, c_void_p(handle)
        library.board_cycles.restype = c_uint64
        if info.camera:
            self.sensor = SimulatedSensor(library, self._handle, view_of(info), info.clock_mhz)
        weakref.finalize(self, library.board_close, self._handle)
        self.set_host_baud(info.baud)
        self.restart()
        self._run(_START_UP_CYCLES)

    @classmethod
    def from_verilog(cls, folder: Path, memories: Memories | None = None) -> Self:
        """The design in a bitstream folder, at the bitstream's clock and baud rate.

        One that loads its weights needs `memories`.
        """
        info = DeviceInfo.load(folder / DEVICE_FILE)
        found = re.finditer(
            r"^module (\w+).*?^endmodule", (folder / LINK_VERILOG).read_text(), re.M | re.S
        )
        modules = {module[1]: module[0] for module in found}
        defines = {"PROGRAM": int(bool(info.weights))}
        core = compiled.load([folder / CORE_VERILOG], CORE_MODULE, SIM / "core_pins.cpp", defines)
        defines |= {"CAMERA": int(bool(info.camera)), "SPI": int(info.host == "spi")}
        link = compiled.load(
            [modules[LINK_MODULE]], LINK_MODULE, SIM / "link.cpp", defines, mostly_idle=True
        )
        core.core_open.restype = link.board_open.restype = c_void_p
        state = c_void_p(core.core_open())
        inner, closings = (state, core.core_cycle), [(core.core_close, state)]
        if info.weights:
            assert memories is not None
            store, state = open_store(modules[STORE_MODULE], info, memories, *inner)
            inner = (state, store.store_cycle)
            closings.append((store.store_close, state))
        step, _ = baud_step_of(folder)
        board = cls(link, link.board_open(*inner, c_uint32(step)), info, memories)
        for close, handle in closings:
            weakref.finalize(board, close, handle)
        return board

    def host_pipe(self) -> Pipe:
        """To whichever port the design gives its host."""
        return SpiPipe(self.transfer, self.now) if self.info.host == "spi" else self

    def set_host_baud(self, baud: float) -> None:
        self._library.board_set_rate(self._handle, c_double(self.info.clock_mhz * 1e6 / baud))

    def restart(self) -> None:
        """Drops the PLL's lock for a moment, which resets the whole design."""
        self._run(_UNLOCKED_CYCLES, locked=False)

    def write(self, data: bytes) -> None:
        self._library.board_write(self._handle, c_char_p(data), c_size_t(len(data)))

    def read(self) -> bytes:
        self.wait(self.poll_seconds)
        return handed_over(self._library.board_read, self._handle, np.uint8).tobytes()

    def transfer(self, data: bytes, sck_mhz: float | None = None, bits: int | None = None) -> bytes:
        """One SPI transfer, by default at the fastest SCK. `bits` ends it early."""
        both = ctypes.create_string_buffer(data, len(data))
        cycles = self.info.clock_mhz / (sck_mhz or self.info.spi_hz / 1e6)
        count = 8 * len(data) if bits is None else min(bits, 8 * len(data))
        self._library.board_transfer(self._handle, both, c_size_t(count), c_double(cycles))
        self._run(0)
        return both.raw

    def wait(self, seconds: float) -> None:
        self._run(math.ceil(seconds * self.info.clock_mhz * 1e6))

    def answers(self) -> list[Answer]:
        """The answer pins at each rise of their strobe, since the last call."""
        rows = handed_over(self._library.board_answers, self._handle, "f8, i8, i8").tolist()
        hertz = self.info.clock_mhz * 1e6
        return [Answer(cycles / hertz, label, bool(sure)) for cycles, label, sure in rows]

    def tap(self, on: bool = True) -> NDArray[np.int64]:
        """What passed the core's ports since the last call, if that turned it on. Only in RTL."""
        self._library.board_tap(self._handle, c_bool(on))
        return handed_over(self._library.board_tapped, self._handle, np.int64).reshape(-1, 3)

    def now(self) -> float:
        return self._library.board_cycles(self._handle) / (self.info.clock_mhz * 1e6)

    def close(self) -> None:
        """As with a real board, the design runs on, and can be opened again."""

    def _run(self, cycles: int, locked: bool = True) -> None:
        self._library.board_run(self._handle, c_uint64(cycles), c_bool(locked))
        if self.memories:
            self.memories.check()


def view_of(info: DeviceInfo) -> View:
    assert info.camera
    return View(SENSORS[info.camera], info.shape, cast(Fit, info.camera_fit))


def baud_step_of(folder: Path) -> tuple[int, int]:
    """The value on the link's `step` port, and its width."""
    info = DeviceInfo.load(folder / DEVICE_FILE)
    (top_bit,) = re.findall(r"input \[(\d+):0\] step;", (folder / LINK_VERILOG).read_text())
    bits = int(top_bit) + 1
    return baud_step(info.baud, info.clock_mhz, bits), bits
