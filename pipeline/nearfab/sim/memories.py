"""A simulated board's flash and SDRAM, which check what happens at their pins."""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import Board
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.files import HW
from nearfab.sim import native
from nearfab.toolchain.families import family_of
from nearfab.toolchain.loader import WEIGHTS_FILE

PIN_GROUPS = (
    *("flash_select", "flash_clock", "flash_clock_late", "flash_data", "flash_data_oe"),
    *("sdram_clock_enable", "sdram_select", "sdram_ras", "sdram_cas", "sdram_write", "sdram_mask"),
    *("sdram_bank", "sdram_address", "sdram_data", "sdram_data_oe"),
    *("flash_data_in", "sdram_data_in"),
)
"""The fields of hw/sim/memory_pins.h."""

_MAKERS = {"winbond": 0xEF, "issi": 0x9D}


@dataclass(frozen=True)
class FlashState:
    """A flash as the design finds it. An iCE40 leaves it asleep, and a new one has QE clear."""

    maker: Literal["winbond", "issi"] = "winbond"
    status: int = 0
    """Winbond's second status register is the high byte."""
    asleep: bool = True
    continuous_lanes: Literal[0, 2, 4] = 0
    """Not 0 if an earlier design left it in a continuous dual or quad read."""


class Memories:
    def __init__(
        self,
        board: Board,
        clock_mhz: float,
        weights: bytes,
        flash: FlashState | None = None,
        stuck_sdram_bits: int = 0,
    ) -> None:
        cells = family_of(board).memory_cells
        if board.flash is None or cells is None:
            raise BadInput(f"The design loads its weights from a flash, and {board.name} has none.")
        self.cells, self._offset = cells, board.flash.weights_offset
        flash = flash or FlashState("issi" if board.flash.part.startswith("IS25") else "winbond")
        library = ctypes.CDLL(str(native.library(HW / "sim/memories.cpp", ["-O2"])))
        library.memories_open.restype = c_void_p
        library.flash_violation.restype = library.sdram_violation.restype = c_char_p
        handle = c_void_p(library.memories_open(c_double(1000 / clock_mhz)))
        weakref.finalize(self, library.memories_close, handle)
        self._library, self._handle = library, handle
        self.cycle = (handle, library.memories_cycle)
        """What a harness calls in every cycle: its first argument, and the function."""

        library.flash_fit(
            handle,
            c_uint32(_MAKERS[flash.maker]),
            c_uint32(flash.status),
            c_bool(flash.asleep),
            c_uint32(flash.continuous_lanes),
            c_double(cells.flash_round_trip_ns),
        )
        self.write_weights(weights)
        if board.sdram:
            sizes = (board.sdram.column_bits, len(board.sdram.address), stuck_sdram_bits)
            library.sdram_fit(handle, *map(c_uint32, sizes))

    @classmethod
    def for_design(cls, folder: Path, board: Board) -> Self | None:
        """With the bitstream folder's weights in the flash. None if the design needs none."""
        info, weights = DeviceInfo.load(folder / DEVICE_FILE), folder / WEIGHTS_FILE
        if not info.weights:
            return None
        if not weights.is_file():
            raise BadInput(f"{weights} is missing. Delete the bitstream folder to build it again.")
        return cls(board, info.clock_mhz, weights.read_bytes())

    def write_weights(self, weights: bytes) -> None:
        """As a programmer does. The rest of the flash is erased."""
        self.weights_bytes = len(weights)
        data = (c_char_p(weights), c_size_t(len(weights)))
        self._library.flash_write(self._handle, c_uint32(self._offset), *data)

    @property
    def flash_status(self) -> int:
        return self._library.flash_status(self._handle)

    @property
    def lasting_status_writes(self) -> int:
        """Those that wear the flash's status register."""
        return self._library.flash_lasting_writes(self._handle)

    def check(self) -> None:
        for name in ("flash", "SDRAM"):
            if violation := getattr(self._library, f"{name.lower()}_violation")(self._handle):
                raise GateFailed(f"The design misuses the simulated {name}: {violation.decode()}.")
