"""A board: its FPGA, pins and serial link, as a TOML file describes them."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput
from nearfab.core.files import HW
from nearfab.core.settings.section import Section, Stored

BOARDS = HW / "boards"
SPRAM_WORDS = 16384

# These go into constraint files, Tcl and commands, so they can hold nothing but a name.
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./-]*$")]


class Part(Section):
    device: Word
    """nextpnr's name for it (up5k, 85k), or the vendor's full part number on Gowin and Xilinx."""
    package: Word | None = None
    """nextpnr's name for the package, on iCE40 and ECP5."""
    speed: PositiveInt | None = None
    """The speed grade, on ECP5."""
    series: Word | None = None
    """Apicula's name for the die, on Gowin."""
    spram: bool = False
    """Whether it has the iCE40 UltraPlus's single-port RAM, for the link's buffer."""
    max_clock_mhz: PositiveFloat
    """The data sheet's limit for DSPs and block RAM, which routing reports do not cover."""


class Pins(Section):
    clock: Word
    """The oscillator."""
    clock_on_pll_pad: bool = False
    """On iCE40: the oscillator is on the PLL's own pin (35 in the sg48 package)."""
    rx: Word
    """Serial data into the FPGA."""
    tx: Word
    """Serial data out of the FPGA."""
    life_led: Word | None = None
    """Blinks while the design runs."""
    activity_led: Word | None = None
    """Lit while requests arrive."""
    leds_active_low: bool = False
    leds_on_rgb_driver: bool = False
    """On iCE40: the LEDs have no resistors, and are on the current sinks RGB0 and RGB1."""
    high: tuple[Word, ...] = ()
    """Pins to hold high, such as a chip select that must stay off."""

    @property
    def by_port(self) -> dict[str, str]:
        """The ports of the top module, each with its pin."""
        ports = {"oscillator": self.clock, "rx": self.rx, "tx": self.tx}
        leds = {"life_led": self.life_led, "activity_led": self.activity_led}
        ports |= {port: pin for port, pin in leds.items() if pin}
        return ports | {f"high{index}": pin for index, pin in enumerate(self.high)}

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len(set(self.by_port.values())) < len(self.by_port):
            raise ValueError("two signals are on one pin")
        return self


class SerialPort(Section):
    oscillator_mhz: PositiveFloat
    bauds: tuple[PositiveInt, ...] = Field(min_length=1)
    """Rates that the USB bridge makes exactly. The fastest that the clock allows is used."""
    buffer_bytes: int = Field(default=4096, ge=256, le=65536)
    """The receive buffer, a power of two. It takes block RAM, unless `part.spram` is set."""

    @field_validator("buffer_bytes")
    @classmethod
    def _power_of_two(cls, size: int) -> int:
        if size & size - 1:
            raise ValueError("must be a power of two")
        return size


class Loader(Section):
    board: Word | None = None
    """openFPGALoader's --board."""
    cable: Word | None = None
    """openFPGALoader's --cable."""
    ram: bool = True
    """Whether the FPGA can be loaded without writing its flash."""


class Board(Stored):
    name: str
    title: str = ""
    note: str = ""
    """What its user must know before plugging it in."""
    chip: Chip
    part: Part
    pins: Pins | None = None
    """A board without pins is HLS-only: it gets a Vitis project and no bitstream of ours."""
    link: SerialPort | None = None
    loader: Loader | None = None

    @property
    def hls_only(self) -> bool:
        return self.pins is None

    @property
    def hls_part(self) -> str | None:
        """The part that Vitis should target, if this is one of AMD's."""
        return self.part.device if self.chip.family == "xilinx" else None

    def wiring(self) -> tuple[Pins, SerialPort]:
        if self.pins is None or self.link is None:
            raise BadInput(f"{self.name} is HLS-only: it has no pins and no serial link.")
        return self.pins, self.link

    @model_validator(mode="after")
    def _complete(self) -> Self:
        family = self.chip.family
        if (self.pins is None) != (self.link is None):
            raise ValueError("[pins] and [link] go together")
        if self.hls_only and family != "xilinx":
            raise ValueError("only a Xilinx board can do without [pins] and [link]")
        if self.part.spram and self.link and self.link.buffer_bytes > SPRAM_WORDS:
            raise ValueError(f"a buffer in SPRAM holds {SPRAM_WORDS} bytes at most")
        return self

    @classmethod
    def parse(cls, values: dict[str, Any], source: str) -> Self:
        return super().parse({"name": Path(source).stem, **values}, source)


def board_names() -> list[str]:
    return sorted(path.stem for path in BOARDS.glob("*.toml"))


def load_board(name_or_path: str | Path) -> Board:
    name, path, names = str(name_or_path), Path(name_or_path), board_names()
    if name in names:
        return Board.load(BOARDS / f"{name}.toml")
    if path.suffix == ".toml" or path.is_file():
        return Board.load(path)
    close = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean {close[0]!r}? Otherwise choose" if close else "choose"
    raise BadInput(f"There is no board {name!r}; {hint} from {', '.join(names)}, or a .toml file.")
