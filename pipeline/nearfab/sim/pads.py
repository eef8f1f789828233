"""Finds a board's pins in a flat netlist."""

from collections import defaultdict

from nearfab.core.errors import GateFailed
from nearfab.sim.memories import PIN_GROUPS
from nearfab.sim.netlist_cpp import Bits, Json

PAD = "nearfab_pad"
"""See hw/sim/pads.v."""
CLOCK_CELLS = ("USRMCLK", "ODDRX1F")
"""The ECP5's ways out for the flash's clock and the SDRAM's. They have no models."""

INPUTS = (
    *("locked", "rx_in", "spi_sck_in", "spi_cs_in", "spi_mosi_in"),
    *("camera_pclk_in", "camera_href_in", "camera_vsync_in", "camera_data_in"),
    *PIN_GROUPS[-2:],
)
OUTPUTS = (
    *PIN_GROUPS[:-2],
    *("tx", "spi_miso", "spi_miso_oe", "camera_xclk", "camera_scl"),
    *("camera_sda", "camera_sda_oe"),
    *("answer_class", "answer_sure", "answer_valid"),
)
"""With INPUTS, the fields of hw/sim/pins.h and of memory_pins.h, as gates.cpp expects them."""

_TRISTATE = "$_TBUF_"
_ABSENT_BUT_HIGH = ("sdram_clock_enable", "sdram_ras", "sdram_cas", "sdram_write")


def take_pins(module: Json, locked: Bits, sdram_clock: Bits | None) -> dict[str, Bits]:
    """Removes the pads' cells, and returns the nets of each of INPUTS and OUTPUTS."""
    cells = module["cells"]
    groups: dict[str, Bits] = defaultdict(list)
    taken: dict[str, list[Json]] = defaultdict(list)
    kinds = (PAD, _TRISTATE, *CLOCK_CELLS)
    for name in [name for name, cell in cells.items() if cell["type"] in kinds]:
        cell = cells.pop(name)
        taken[cell["type"]].append(cell["connections"])
    pads = {pad["PIN"][0]: pad for pad in taken[PAD]}
    for pad in taken[_TRISTATE]:
        pads[pad["Y"][0]] = {"LEVEL": pad["A"], "LATE": pad["A"], "DRIVE": pad["E"]}

    # The shorter name first puts data2 before data10.
    for name in sorted(module["ports"], key=lambda name: (len(name), name)):
        bus, pin = name.rstrip("0123456789"), module["ports"][name]["bits"]
        pad = pads.get(pin[0], {"LEVEL": pin, "LATE": pin, "DRIVE": ["1"]})
        for suffix, bits in {"": pad["LEVEL"], "_late": pad["LATE"], "_oe": pad["DRIVE"]}.items():
            groups[bus + suffix] += bits
        groups[f"{bus}_in"] += pin
    for pins in taken["USRMCLK"]:
        groups["flash_clock"] = groups["flash_clock_late"] = pins["USRMCLKI"]
    if groups["sdram_clock"]:
        wanted = {"SCLK": sdram_clock, "D0": ["1"], "D1": ["0"], "Q": groups["sdram_clock"]}
        if not any(wanted.items() <= pins.items() for pins in taken["ODDRX1F"]):
            raise GateFailed("The SDRAM's clock pin does not carry the PLL's early clock.")
    groups["locked"] = locked
    return {
        name: groups[name] or ["1"] * (name in _ABSENT_BUT_HIGH) for name in (*INPUTS, *OUTPUTS)
    }
