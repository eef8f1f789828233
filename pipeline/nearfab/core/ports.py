"""The outside of a compiled accelerator: all that its users need to know about core.v.

    module nearfab_core(clk, rst,                    rst is synchronous and active high
        s_axis_tdata, s_axis_tvalid, s_axis_tready, s_axis_tlast,
        m_axis_tdata, m_axis_tvalid, m_axis_tready, m_axis_tlast);

One pixel comes in a beat, in raster order, with channel 0 in the low bytes. Frames have a fixed
size, so s_axis_tlast is ignored. One two's-complement logit goes out a beat, with m_axis_tlast on
a frame's last.

A shared engine whose program is not in the bitstream has two more input streams:

        resident_tdata, resident_tvalid, resident_tready,
        streamed_tdata, streamed_tvalid, streamed_tready

They carry the little-endian words of resident.bin and streamed.bin. Each starts at its first word
after rst, and starts over after its last. An empty file is a stream that is never valid.
"""

from typing import Literal

from nearfab.core.network import Shape
from nearfab.core.settings.section import Section

CORE_MODULE = "nearfab_core"
CORE_VERILOG = "core.v"
CORE_PORTS = "core.json"
VECTORS = "vectors.npz"
RESIDENT_PROGRAM = "resident.bin"
STREAMED_PROGRAM = "streamed.bin"
FRAMING_BYTES = 32
"""What the flash holds besides the program's two parts and the table."""
SELF_TEST = "self-test"
"""A folder with another program for the same engine: its ports, its parts and its vectors."""
LINK_MODULE = "nearfab_link"
LINK_VERILOG = "link.v"
CYCLES_PER_SCK, FASTEST_SCK_MHZ = 2, 50
"""What routing holds an SPI port to. Hosts have the same from protocol.spi_hz."""
LINK_BUFFER_BESIDE_SPRAM = 2048
"""Bytes, once the core has taken all single-port RAM: four of an UltraPlus's block RAMs."""


class ProgramPorts(Section):
    """The memories that feed a shared engine. Nothing here depends on the program itself."""

    word_bytes: int
    """A power of two, and at least 4."""
    resident_words: int
    """The depth of the on-chip RAM that holds the resident part. It gives a word in every cycle.
    0 if there is no such part."""
    in_spram: bool
    """Whether that RAM and the maps take all single-port RAMs, which leaves the link none."""
    streamed_from: Literal["flash", "sdram"]
    cycles_per_word: float
    """The streamed part's pace, which the plan counts on."""
    prefetch_words: int
    """How far the streamed part runs ahead of the engine, in a FIFO."""


class CorePorts(Section):
    shape: Shape
    sample_bytes: int = 1
    """Bytes for each channel of a pixel."""
    classes: int
    logit_bytes: int
    logit_exponent: int
    """A logit's real value is its integer times 2**logit_exponent."""
    program: ProgramPorts | None = None
