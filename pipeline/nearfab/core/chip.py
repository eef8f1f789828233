"""What an FPGA, and the memories beside it, offer the accelerator."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nearfab.core.settings.section import Section

FamilyName = Literal["ice40", "ecp5", "gowin", "xilinx"]


class ExternalMemory(Section):
    bytes: PositiveInt
    """The room that it has for weights."""
    bits_per_cycle: PositiveFloat
    """What its controller sustains, for each cycle of the accelerator's clock."""
    luts: NonNegativeInt
    """Logic that its controller takes."""


class Chip(Section):
    family: FamilyName
    luts: PositiveInt
    """As nextpnr counts them: logic cells on iCE40, LUT4s elsewhere."""
    dsps: NonNegativeInt
    brams: NonNegativeInt
    """Block RAMs: 4 kbit each on iCE40, 18 kbit elsewhere."""
    clock_mhz: PositiveFloat
    """The clock that the accelerator usually reaches. It turns a planned interval into a rate."""
    reserved_luts: NonNegativeInt = 0
    """Logic that the link to the host takes."""
    reserved_brams: NonNegativeInt = 0
    sprams: NonNegativeInt = 0
    """Single-port RAMs of 16,384 words of 16 bits, which a bitstream cannot fill."""
    flash: ExternalMemory | None = None
    sdram: ExternalMemory | None = None
    """It is filled from the flash at start-up."""
