"""AMD 7-series. Vivado builds it."""

from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path

from amaranth import Const, Instance, Module, Signal

from nearfab.core.board import PinGroup
from nearfab.core.errors import GateFailed
from nearfab.core.files import HW
from nearfab.toolchain import tools, vendor
from nearfab.toolchain.families.base import Bitstream, Pll, VendorFamily
from nearfab.toolchain.families.fabric import Fabric

_VIVADO = ("vivado", "-mode", "batch", "-source", "build.tcl")
_SPI_CLOCK = [
    "create_clock -name spi_sck -period 20 [get_ports spi_sck]",
    "set_clock_groups -asynchronous -group spi_sck",
    "set_property CLOCK_DEDICATED_ROUTE FALSE [get_nets -of_objects [get_ports spi_sck]]",
]


class Xilinx(VendorFamily):
    fabric = Fabric(narrowest_dsp_result=9)
    bitstream = "top.bit"
    constraints_file = "top.xdc"
    project_folder = "vivado"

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

    def constraints(self, groups: Collection[PinGroup] = ()) -> list[str]:
        pads = list(self.pads(groups))
        return [
            *(
                f"set_property -dict {{PACKAGE_PIN {pad.pin} IOSTANDARD {pad.standard}}} "
                f"[get_ports {pad.port}]"
                for pad in pads
            ),
            *(f"set_property PULLUP true [get_ports {pad.port}]" for pad in pads if pad.pulled_up),
            f"create_clock -name oscillator -period {self._period_ns} [get_ports oscillator]",
            "set_false_path -from [get_ports rx]",
            *(["set_false_path -from [get_ports camera_*]"] if "camera" in groups else []),
            *(_SPI_CLOCK if "spi" in groups else []),
            "set_false_path -to [all_outputs]",
            "set_property CFGBVS VCCO [current_design]",
            "set_property CONFIG_VOLTAGE 3.3 [current_design]",
        ]

    def build(self, folder: Path, clock_mhz: float, baud: int) -> Bitstream:
        script = (HW / "vendor" / "vivado.tcl").read_text()
        (folder / "build.tcl").write_text(f"set part {self.part.device}\n{script}")
        result = folder / "result.txt"
        for stale in (result, folder / self.bitstream):
            stale.unlink(missing_ok=True)
        try:
            vendor.run("Vivado", _VIVADO, folder)
        except tools.ToolFailed as failure:
            if result.exists():
                raise GateFailed(
                    f"{failure} If timing failed, lower device.max_clock_mhz."
                ) from None
            raise
        setup, _, *cells = result.read_text().split()
        luts, dsps, halves, wholes = map(int, cells)
        return Bitstream(
            path=folder / self.bitstream,
            clock_mhz=clock_mhz,
            fmax_mhz=1000 / (1000 / clock_mhz - float(setup)),
            baud=baud,
            luts=luts,
            dsps=dsps,
            brams=halves + 2 * wholes,
            critical_path=(folder / "critical-path.txt").read_text(errors="replace"),
        )

    @property
    def _period_ns(self) -> float:
        return round(1000 / self.link.oscillator_mhz, 3)


FAMILY = Xilinx
