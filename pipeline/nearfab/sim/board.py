"""A simulated board, seen only through its UART's pins, with its memories at theirs."""

import ctypes
import math
import re
import weakref
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Self

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo, baud_step
from nearfab.core.files import HW
from nearfab.core.ports import CORE_MODULE, CORE_VERILOG, LINK_MODULE, LINK_VERILOG
from nearfab.sim import compiled
from nearfab.sim.memories import Memories
from nearfab.sim.store import STORE_MODULE, open_store

SIM = HW / "sim"
# Simulated seconds. Nothing is late in a simulation, so there is no need to wait long.
TIMEOUT = 0.04
_UNLOCKED_CYCLES = 16
_START_UP_CYCLES = 5000


class SimulatedBoard:
    """A driver's Pipe, in simulated time. `library` has the calls of hw/sim/uart.h."""

    poll_seconds = 1e-3
    """The host hears from the board this often, as it does through an FTDI bridge at its best."""

    def __init__(
        self, library: ctypes.CDLL, handle: int, info: DeviceInfo, memories: Memories | None = None
    ) -> None:
        self.info, self.memories = info, memories
        self._library, self._handle, self._cycles = library, c_void_p(handle), 0
        library.board_run.restype = c_size_t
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
        link = compiled.load([modules[LINK_MODULE]], LINK_MODULE, SIM / "link.cpp", defines)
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

    def set_host_baud(self, baud: float) -> None:
        self._library.board_set_rate(self._handle, c_double(self.info.clock_mhz * 1e6 / baud))

    def restart(self) -> None:
        """Drops the PLL's lock for a moment, which resets the whole design."""
        self._run(_UNLOCKED_CYCLES, locked=False)

    def write(self, data: bytes) -> None:
        self._library.board_write(self._handle, c_char_p(data), c_size_t(len(data)))

    def read(self) -> bytes:
        waiting = self._run(math.ceil(self.poll_seconds * self.info.clock_mhz * 1e6))
        data = ctypes.create_string_buffer(waiting)
        self._library.board_read(self._handle, data)
        return data.raw

    def now(self) -> float:
        return self._cycles / (self.info.clock_mhz * 1e6)

    def close(self) -> None:
        """As with a real board, the design runs on, and can be opened again."""

    def _run(self, cycles: int, locked: bool = True) -> int:
        self._cycles += cycles
        waiting = self._library.board_run(self._handle, c_uint64(cycles), c_bool(locked))
        if self.memories:
            self.memories.check()
        return waiting


def baud_step_of(folder: Path) -> tuple[int, int]:
    """The value on the link's `step` port, and its width."""
    info = DeviceInfo.load(folder / DEVICE_FILE)
    (top_bit,) = re.findall(r"input \[(\d+):0\] step;", (folder / LINK_VERILOG).read_text())
    bits = int(top_bit) + 1
    return baud_step(info.baud, info.clock_mhz, bits), bits
