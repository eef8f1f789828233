"""The AXI4-Stream face that every core has."""

from amaranth.lib.wiring import In, Member, Out

from nearfab.core.ports import CorePorts


def axi_ports(ports: CorePorts) -> dict[str, Member]:
    return {
        "s_axis_tdata": In(8 * ports.sample_bytes * ports.shape[2]),
        "s_axis_tvalid": In(1),
        "s_axis_tready": Out(1),
        "s_axis_tlast": In(1),
        "m_axis_tdata": Out(8 * ports.logit_bytes),
        "m_axis_tvalid": Out(1),
        "m_axis_tready": In(1),
        "m_axis_tlast": Out(1),
    }
