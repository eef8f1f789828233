"""Puts the weight store's Verilog between a simulated core and the models of its memories."""

import ctypes
from ctypes import c_uint32, c_void_p

from nearfab.board.protocol import DeviceInfo
from nearfab.core.files import HW
from nearfab.sim import compiled
from nearfab.sim.memories import Memories

STORE_MODULE = "nearfab_store"


def open_store(
    verilog: str, info: DeviceInfo, memories: Memories, core: c_void_p, core_cycle: object
) -> tuple[ctypes.CDLL, c_void_p]:
    """The library and handle of hw/sim/store.cpp. The engine's hash is an input of the store, so
    engines with the same memories share one library."""
    defines = {
        "SDRAM": int("sdram_data_i" in verilog),
        "TABLE": int("output table_valid" in verilog),
        "FULL_RATE_FLASH": int(memories.cells.cycles_per_flash_clock == 1),
    }
    library = compiled.load(
        [verilog], STORE_MODULE, HW / "sim/store.cpp", defines, mostly_idle=True
    )
    library.store_open.restype = c_void_p
    engine = c_uint32.from_buffer_copy(bytes.fromhex(info.design))
    return library, c_void_p(library.store_open(core, core_cycle, *memories.cycle, engine))
