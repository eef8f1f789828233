"""Joins the store to the memories' pins, through the registers of the FPGA's I/O cells."""

from collections.abc import Mapping

from amaranth import Const, IOBufferInstance, IOPort, Module, Value

from nearfab.shell.store.store import StoreSpec

_ACTIVE_LOW = ("flash_select", "sdram_ras", "sdram_cas", "sdram_write")
_TIED = {"sdram_clock_enable": 1, "sdram_select": 0}


def connect_memories(
    m: Module, spec: StoreSpec, nets: Mapping[str, Value], pads: Mapping[str, IOPort]
) -> None:
    """`nets` has the store's ports, and `pads` the top module's. The PLL clocks the SDRAM."""
    cells, clock = spec.cells, nets["clk"]
    cells.flash_clock(m, pads.get("flash_clock"), clock, nets["flash_clock"])

    def bit(name: str, index: int) -> Value:
        """One net may serve all the pins of a bus."""
        return nets[name][index % len(nets[name])]

    for port, pad in pads.items():
        if not port.startswith(spec.memories):
            continue
        bus = port.rstrip("0123456789")
        index = int(port.removeprefix(bus) or 0)
        if bus in _TIED:
            m.submodules += IOBufferInstance(pad, o=Const(_TIED[bus], 1))
        elif bus.endswith("_data"):
            value, drive = bit(f"{bus}_o", index), bit(f"{bus}_oe", index)
            m.d.comb += bit(f"{bus}_i", index).eq(cells.bidirectional(m, pad, clock, value, drive))
        elif not bus.endswith("_clock"):
            cells.output(m, pad, clock, bit(bus, index), bus in _ACTIVE_LOW)
