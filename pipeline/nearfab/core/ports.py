"""The outside of a compiled accelerator: all that its users need to know about core.v.

    module nearfab_core(clk, rst,                    rst is synchronous and active high
        s_axis_tdata, s_axis_tvalid, s_axis_tready, s_axis_tlast,
        m_axis_tdata, m_axis_tvalid, m_axis_tready, m_axis_tlast);

One pixel comes in a beat, in raster order, with channel 0 in the low bytes. Frames have a fixed
size, so s_axis_tlast is ignored. One two's-complement logit goes out a beat, with m_axis_tlast on
a frame's last.
"""

from nearfab.core.network import Shape
from nearfab.core.settings.section import Section

CORE_MODULE = "nearfab_core"
CORE_VERILOG = "core.v"
CORE_PORTS = "core.json"
VECTORS = "vectors.npz"
LINK_MODULE = "nearfab_link"
LINK_VERILOG = "link.v"


class CorePorts(Section):
    shape: Shape
    sample_bytes: int = 1
    """Bytes for each channel of a pixel."""
    classes: int
    logit_bytes: int
    logit_exponent: int
    """A logit's real value is its integer times 2**logit_exponent."""
