"""AMD 7-series. Vivado builds it: see toolchain/vendor.py."""

from collections.abc import Iterator
from itertools import product

from amaranth import Const, Instance, Module, Signal

from nearfab.toolchain.families.base import Family, Pll
from nearfab.toolchain.families.fabric import Fabric


class Xilinx(Family):
    fabric = Fabric(narrowest_dsp_result=9)
    bitstream = "top.bit"
    constraints_file = "top.xdc"

    def plls(self) -> Iterator[Pll]:
        # The limits of the slowest speed grade.
        for reference, feedback, output in product(range(1, 6), range(2, 65), range(2, 65)):
            compare = self.link.oscillator_mhz / reference
            vco = compare * feedback
            if 19 <= compare <= 450 and 800 <= vco <= 1600:
                dividers = {"DIVCLK_DIVIDE": reference, "CLKFBOUT_MULT": feedback}
                yield Pll(vco / output, dividers | {"CLKOUT0_DIVIDE": output})

    def pll_cell(self, pll: Pll, oscillator: Signal, clock: Signal, locked: Signal) -> Module:
        m = Module()
        feedback, unbuffered = Signal(), Signal()
        m.submodules.pll = Instance(
            "PLLE2_BASE",
            p_CLKIN1_PERIOD=self._period_ns,
            **pll.parameters,
            i_RST=Const(0),
            i_PWRDWN=Const(0),
            i_CLKIN1=oscillator,
            i_CLKFBIN=feedback,
            o_CLKFBOUT=feedback,
            o_CLKOUT0=unbuffered,
            o_LOCKED=locked,
        )
        m.submodules.buffer = Instance("BUFG", i_I=unbuffered, o_O=clock)
        return m

    def constraints(self) -> list[str]:
        return [
            *(
                f"set_property -dict {{PACKAGE_PIN {pin} IOSTANDARD LVCMOS33}} [get_ports {port}]"
                for port, pin in self.pins.by_port.items()
            ),
            "set_property PULLUP true [get_ports rx]",
            f"create_clock -name oscillator -period {self._period_ns} [get_ports oscillator]",
            "set_false_path -from [get_ports rx]",
            "set_false_path -to [all_outputs]",
            "set_property CFGBVS VCCO [current_design]",
            "set_property CONFIG_VOLTAGE 3.3 [current_design]",
        ]

    @property
    def _period_ns(self) -> float:
        return round(1000 / self.link.oscillator_mhz, 3)


FAMILY = Xilinx
