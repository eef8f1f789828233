"""What a family must supply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from amaranth import Const, Instance, IOPort, Module, Signal, Value

from nearfab.core.board import Board, PinGroup
from nearfab.core.errors import BadInput
from nearfab.toolchain.families.fabric import Fabric
from nearfab.toolchain.tools import YOSYS, Tool

STEP_CELL = "baud_step_bit"
NETLIST = "netlist.json"
ROUTED = "routed.json"
# Pull-ups keep unplugged inputs idle, and hold the pins that are not always driven.
_FLOATING = ("rx", "flash_data", "camera_sda", "camera_pclk", "camera_vsync", "spi_cs")


@dataclass(frozen=True)
class Pll:
    mhz: float
    dividers: Mapping[str, int]
    """By the names of the cell's parameters."""

    @property
    def parameters(self) -> dict[str, Any]:
        return {f"p_{name}": value for name, value in self.dividers.items()}


@dataclass(frozen=True)
class Pad:
    """A port of the top module, and the electrical settings of its pin."""

    port: str
    pin: str
    standard: str
    pulled_up: bool


@dataclass(frozen=True)
class Resources:
    luts: int
    dsps: int
    brams: int


@dataclass(frozen=True)
class Bitstream:
    path: Path
    clock_mhz: float
    fmax_mhz: float
    baud: int
    luts: int
    dsps: int
    brams: int
    critical_path: str
    """As the router reports it."""
    notes: tuple[str, ...] = ()
    """What was tried again, and why."""
    reused: bool = False
    """Whether it came from the cache of routed engines."""


class MemoryCells(ABC):
    """The I/O cells for a flash and an SDRAM. docs/memories.md has the sums behind them."""

    cycles_per_flash_clock: ClassVar[int]
    flash_round_trip_ns: ClassVar[float]
    """From a clock edge to SCK's pin, plus from a data pin to its input register, at most."""
    fastest_flash_mhz: ClassVar[float]
    """The fastest clock of the design, not of SCK, that a read is safe at."""
    drives_sdram: ClassVar[bool] = False

    @abstractmethod
    def output(self, m: Module, pin: IOPort, clock: Value, value: Value, active_low: bool) -> None:
        """Through the cell's register. The pin is inactive until the first clock edge."""

    @abstractmethod
    def bidirectional(
        self, m: Module, pin: IOPort, clock: Value, value: Value, drive: Value
    ) -> Value:
        """What was on the pin. Each of the three passes a register."""

    @abstractmethod
    def flash_clock(self, m: Module, pin: IOPort | None, clock: Value, value: Value) -> None:
        """Through one register. At full rate, `value` is SCK in the second half of a cycle."""


class Family(ABC):
    fabric: ClassVar[Fabric]
    part_fields: ClassVar[tuple[str, ...]] = ()
    """What a board file must say in [part], besides the device."""
    simulated_from: ClassVar[Literal["bitstream", "netlist"] | None] = None
    """What `--level bitstream` can simulate. None where there are no models of its cells."""
    bitstream: ClassVar[str]
    constraints_file: ClassVar[str]
    plain_bitstream: ClassVar[str | None] = None
    """A regular expression for the start of a flash, in hex, whose design is no bootloader."""
    memory_cells: ClassVar[MemoryCells | None] = None
    """None where nearfab cannot yet drive external memories."""

    def __init__(self, board: Board) -> None:
        self.board, self.part = board, board.part
        self.pins, self.link = board.wiring()
        for field in self.part_fields:
            if getattr(self.part, field) is None:
                raise BadInput(f"{board.name}: part.{field} is required on {board.chip.family}")

    @classmethod
    def tools(cls) -> tuple[Tool, ...]:
        """The open tools that its bitstreams go through."""
        return (YOSYS,)

    @abstractmethod
    def plls(self) -> Iterator[Pll]:
        """Every legal setting for the board's oscillator. Of equal rates, the first is used."""

    @abstractmethod
    def pll_cell(self, pll: Pll, oscillator: Signal, clock: Signal, locked: Signal) -> Module:
        """Makes `clock` and `locked`."""

    def pll_cell_with_sdram(
        self, pll: Pll, oscillator: Signal, clock: Signal, locked: Signal, sdram_clock: IOPort
    ) -> Module:
        """Also drives the SDRAM's clock pin. Only where `memory_cells.drives_sdram`."""
        raise NotImplementedError

    @abstractmethod
    def constraints(self, groups: Collection[PinGroup] = ()) -> list[str]:
        """The lines of the constraints file, for a design that uses these pins."""

    def pads(self, groups: Collection[PinGroup]) -> Iterator[Pad]:
        for port, pin in self.board.ports(groups).items():
            volts = self.pins.volts_of(port, pin)
            floats = port.startswith(_FLOATING)
            pulled_up = floats or pin in self.pins.pulled_up
            yield Pad(port, pin, f"LVCMOS{volts.replace('.', '')}", pulled_up)

    def baud_step(self, m: Module, step: Const) -> Value:
        return step

    def drive_leds(self, m: Module, leds: Mapping[str, tuple[Signal, Signal]]) -> None:
        """`leds` has each port's pin, and the signal that lights it."""
        for pin, lit in leds.values():
            m.d.comb += pin.eq(lit ^ self.pins.leds_active_low)


class VendorFamily(Family):
    """One that only its vendor's tools build for."""

    project_folder: ClassVar[str]
    """The folder of a run that keeps their project."""

    @abstractmethod
    def build(self, folder: Path, clock_mhz: float, baud: int) -> Bitstream:
        """From the sources in `folder`. Without the tools, it raises BadInput with the command."""


class OpenFamily(Family):
    """One that Yosys and nextpnr build for."""

    nextpnr: ClassVar[Tool]
    packer: ClassVar[Tool]
    lut_cell: ClassVar[tuple[str, str, tuple[str, ...], str]]
    """A four-input LUT: its type, the parameter with its table, its inputs and its output."""
    further_outputs: ClassVar[Mapping[str, str]] = {}
    """What `pack` needs from nextpnr besides the netlist: each option, with its file's suffix."""
    spi_pads_ns: ClassVar[float] = 10
    """An allowance for what nextpnr leaves out between SCK and MISO: both pads, the clock's
    buffer, and a controller's setup time."""
    has_static_placer: ClassVar[bool] = True
    """nextpnr's --help may list that placer for a family whose router then refuses it."""

    @classmethod
    def tools(cls) -> tuple[Tool, ...]:
        return (*super().tools(), cls.nextpnr, cls.packer)

    def finish_routing(self, routed: Path, reported_mhz: float) -> float:
        """Returns nextpnr's maximum frequency, lowered for what it is known to leave out.

        `routed` is the routed netlist, which this may first improve.
        Beside it lie the `further_outputs`.
        """
        return reported_mhz

    @abstractmethod
    def synthesis(self) -> list[str]: ...

    @abstractmethod
    def device_arguments(self) -> list[str]: ...

    @abstractmethod
    def constraint_arguments(self) -> list[str]: ...

    @abstractmethod
    def resources(self, used: Mapping[str, int]) -> Resources:
        """From nextpnr's counts by type of site."""

    @abstractmethod
    def pack(self, folder: Path, pll: Pll, step: Const) -> None:
        """Makes the bitstream from the routed design, with this clock and baud step in it."""

    def baud_step(self, m: Module, step: Const) -> Value:
        """A LUT for each bit, whose table can be rewritten once routing has settled the clock."""
        kind, table, inputs, output = self.lut_cell
        bits = Signal(len(step))
        for index, bit in enumerate(bits):
            m.submodules[f"{STEP_CELL}{index}"] = Instance(
                kind,
                ("a", "keep", 1),
                ("p", table, Const(0xFFFF * (step.value >> index & 1), 16)),
                *(("i", name, Const(0)) for name in inputs),
                ("o", output, bit),
            )
        return bits

    def rewrite_netlist(self, folder: Path, pll_cell: str, pll: Pll, step: Const) -> None:
        """For `pack`: puts the dividers and the step into the routed netlist."""
        netlist = json.loads((folder / ROUTED).read_bytes())
        (module,) = netlist["modules"].values()
        (cell,) = (cell for cell in module["cells"].values() if cell["type"] == pll_cell)
        cell["parameters"] |= {name: f"{n:032b}" for name, n in pll.dividers.items()}
        for cell, table in step_cells(netlist, step):
            cell["parameters"][self.lut_cell[1]] = table
        (folder / ROUTED).write_text(json.dumps(netlist))


def step_cells(netlist: dict[str, Any], step: Const) -> Iterator[tuple[dict[str, Any], str]]:
    """Each of the step's LUTs in a routed netlist, with the table that it must have."""
    (module,) = netlist["modules"].values()
    for bit in range(len(step)):
        name = f"{STEP_CELL}{bit}"
        cell = module["cells"].get(name) or module["cells"][f"{name}_LC"]
        yield cell, str(step.value >> bit & 1) * 16
