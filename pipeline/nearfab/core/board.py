"""A board: its FPGA, pins, memories and serial link, as a TOML file describes them."""

import difflib
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput
from nearfab.core.files import HW
from nearfab.core.settings.section import Section, Stored

BOARDS = HW / "boards"
SPRAM_WORDS = 16384
_ULTRAPLUS_SPRAMS = 4
# openFPGALoader erases in blocks of up to this size, so two files must never share one.
ERASE_BYTES = 2**16
# What the three address bytes of a flash's read command reach.
_FLASH_LIMIT = 2**24

MemoryName = Literal["flash", "sdram"]
PinGroup = Literal["flash", "sdram", "camera", "spi", "answer"]
"""A table of pins that only some designs use."""
Volts = Annotated[Literal["3.3", "2.5", "1.8"], BeforeValidator(str)]

# These go into constraint files, Tcl and commands, so they can hold nothing but a name.
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./-]*$")]
Label = Annotated[str, Field(pattern=r"^[\w .,+()/-]{1,40}$")]


class Part(Section):
    device: Word
    """nextpnr's name for it (up5k, 85k), or the vendor's full part number on Gowin and Xilinx."""
    package: Word | None = None
    """nextpnr's name for the package, on iCE40 and ECP5."""
    speed: PositiveInt | None = None
    """The speed grade, on ECP5."""
    series: Word | None = None
    """Apicula's name for the die, on Gowin."""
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
    leds_volts: Volts = "3.3"
    """The supply of the LEDs' bank."""
    volts: dict[Volts, tuple[Word, ...]] = Field(default_factory=dict, exclude=True)
    """Header pins by the supply of their bank. Those that are not listed are at 3.3 V."""
    leds_on_rgb_driver: bool = False
    """On iCE40: the LEDs have no resistors, and are on the current sinks RGB0 and RGB1."""
    high: tuple[Word, ...] = ()
    """Pins to drive high. Nothing else on the board may drive them."""
    pulled_up: tuple[Word, ...] = ()
    """Pins to hold high with a pull-up, which another chip or a jumper may safely overrule."""

    @property
    def by_port(self) -> dict[str, str]:
        """The ports of the top module, each with its pin."""
        ports = {"oscillator": self.clock, "rx": self.rx, "tx": self.tx}
        leds = {"life_led": self.life_led, "activity_led": self.activity_led}
        ports |= {port: pin for port, pin in leds.items() if pin}
        ports |= {f"high{index}": pin for index, pin in enumerate(self.high)}
        return ports | {f"pulled_up{index}": pin for index, pin in enumerate(self.pulled_up)}

    def volts_of(self, port: str, pin: str) -> Volts:
        if "_led" in port:
            return self.leds_volts
        return next((volts for volts, pins in self.volts.items() if pin in pins), "3.3")


class Flash(Section):
    """The quad SPI flash that the FPGA boots from."""

    part: Word
    weights_offset: int = Field(ge=ERASE_BYTES, multiple_of=ERASE_BYTES)
    """The address of weights.bin: past any bootloader, and past the largest bitstream."""
    clock: Word | None = None
    """None where that pin is no ordinary I/O, as on an ECP5."""
    select: Word
    data: tuple[Word, Word, Word, Word]
    """IO0 to IO3. In single-line mode they are DI, DO, /WP and /HOLD."""

    @property
    def by_port(self) -> dict[str, str]:
        return _ports("flash", clock=self.clock, select=self.select, data=self.data)


class Sdram(Section):
    """A single-data-rate SDRAM. A row has as many address bits as there are address pins."""

    part: Word
    column_bits: int = Field(ge=8, le=10)
    clock: Word
    clock_enable: Word | None = None
    """None where the board ties it high."""
    select: Word | None = None
    """None where the board ties it low."""
    ras: Word
    cas: Word
    write: Word
    bank: tuple[Word, Word]
    address: tuple[Word, ...] = Field(min_length=11, max_length=13)
    mask: tuple[Word, ...] = Field(default=(), max_length=2)
    data: tuple[Word, ...] = Field(min_length=16, max_length=16)

    @property
    def bytes(self) -> int:
        return len(self.data) // 8 << len(self.bank) + len(self.address) + self.column_bits

    @property
    def by_port(self) -> dict[str, str]:
        return _ports("sdram", **self.model_dump(exclude={"part", "column_bits"}))


class HeaderPins(Section):
    """Signals that the user wires to something else."""

    volts: Volts = "3.3"
    """The signal level of what they are wired to. It must be that of the pins' bank."""


class CameraPins(HeaderPins):
    xclk: Word
    """The sensor's clock, which the FPGA makes."""
    scl: Word
    sda: Word
    pclk: Word
    href: Word
    vsync: Word
    data: tuple[Word, ...] = Field(min_length=8, max_length=8)
    """D0 to D7."""

    @property
    def by_port(self) -> dict[str, str]:
        return _ports("camera", **self.model_dump(exclude={"volts"}))


class SpiPins(HeaderPins):
    sck: Word
    cs: Word
    mosi: Word
    miso: Word

    @property
    def by_port(self) -> dict[str, str]:
        return _ports("spi", **self.model_dump(exclude={"volts"}))


class AnswerPins(HeaderPins):
    valid: Word
    sure: Word
    classes: tuple[Word, ...] = Field(min_length=1, max_length=16)
    """The class's number, lowest bit first. A design uses only as many as it needs."""
    leds: tuple[Word, ...] = ()
    """LEDs that repeat `sure`, and then the class's bits."""

    @property
    def by_port(self) -> dict[str, str]:
        buses = {"class": self.classes, "led": self.leds}
        return _ports("answer", valid=self.valid, sure=self.sure, **buses)


def _ports(group: PinGroup, **signals: str | tuple[str, ...] | None) -> dict[str, str]:
    """Names such as flash_select, and flash_data0 for a bit of a bus."""
    ports = {}
    for name, pins in signals.items():
        if isinstance(pins, str):
            ports[f"{group}_{name}"] = pins
        elif pins:
            ports |= {f"{group}_{name}{bit}": pin for bit, pin in enumerate(pins)}
    return ports


class SerialPort(Section):
    oscillator_mhz: PositiveFloat
    bauds: tuple[PositiveInt, ...] = Field(min_length=1)
    """Rates that the USB bridge makes exactly. The fastest that the clock allows is used."""
    buffer_bytes: int = Field(default=4096, ge=256, le=65536)
    """The receive buffer, a power of two. It takes block RAM, unless the chip has SPRAM for it."""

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
    dfu: bool = False
    """It is loaded through a DFU bootloader, which chooses the address itself."""
    bootloader_bytes: int = Field(default=0, ge=0, multiple_of=ERASE_BYTES)
    """The start of the flash that a bootloader may take. It starts the bitstream that follows."""

    @model_validator(mode="before")
    @classmethod
    def _known_bootloaders(cls, values: Any) -> Any:
        """Copies of 0.2.0's board files do not mention theirs."""
        match values:
            case {"board": "ulx3s"}:
                return {"bootloader_bytes": 0x20_0000, **values}
            case {"board": "orangeCrab"}:
                return {"dfu": True, **values}
        return values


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
    flash: Flash | None = None
    sdram: Sdram | None = None
    loader: Loader | None = None
    # These stay out of the stages' keys, so that only a design that uses a pin depends on it.
    camera: CameraPins | None = Field(default=None, exclude=True)
    spi: SpiPins | None = Field(default=None, exclude=True)
    answer: AnswerPins | None = Field(default=None, exclude=True)
    header: dict[Word, Label] = Field(default_factory=dict, exclude=True)
    """Where on the board each pin can be reached, for the wiring table."""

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

    def ports(self, groups: Collection[PinGroup] = ()) -> dict[str, str]:
        """The ports of a top module that uses these groups, each with its pin."""
        ports = self.wiring()[0].by_port
        for name in groups:
            if (table := getattr(self, name)) is None:
                raise BadInput(f"The design needs a [{name}] table, and {self.name} has none.")
            ports |= table.by_port
        return ports

    @model_validator(mode="before")
    @classmethod
    def _count_sprams(cls, values: Any) -> Any:
        """Files from 0.2.0 say `part.spram = true` for an UltraPlus."""
        match values:
            case {"part": {"spram": bool(spram), **part}, "chip": dict(chip)}:
                chip = {"sprams": _ULTRAPLUS_SPRAMS * spram, **chip}
                return {**values, "part": part, "chip": chip}
        return values

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.pins is None) != (self.link is None):
            raise ValueError("[pins] and [link] go together")
        if self.hls_only and not self.hls_part:
            raise ValueError("only a Xilinx board can do without [pins] and [link]")
        if self.chip.sprams and self.link and self.link.buffer_bytes > SPRAM_WORDS:
            raise ValueError(f"a buffer in SPRAM holds {SPRAM_WORDS} bytes at most")
        return self

    @model_validator(mode="after")
    def _memories_agree(self) -> Self:
        chip = self.chip
        for name in ("flash", "sdram"):
            if (getattr(self, name) is None) != (getattr(chip, name) is None):
                raise ValueError(f"[{name}] and [chip.{name}] go together")
        if self.sdram and not self.flash:
            raise ValueError("[sdram] needs a [flash] to be filled from")
        if self.flash and self.loader:
            if self.loader.dfu:
                raise ValueError("a DFU loader cannot write weights at an offset: remove [flash]")
            if self.flash.weights_offset <= self.loader.bootloader_bytes:
                raise ValueError("flash.weights_offset must lie past the bootloader and bitstream")
        if (
            self.flash
            and chip.flash
            and self.flash.weights_offset + chip.flash.bytes > _FLASH_LIMIT
        ):
            raise ValueError("flash.weights_offset and chip.flash.bytes reach past the first 16 MB")
        if self.sdram and chip.sdram and chip.sdram.bytes > self.sdram.bytes:
            raise ValueError(f"chip.sdram.bytes is more than the SDRAM's {self.sdram.bytes}")
        return self

    @model_validator(mode="after")
    def _distinct_pins(self) -> Self:
        tables = (table for table in (self.pins, self.flash, self.sdram) if table)
        uses = Counter(pin for table in tables for pin in table.by_port.values())
        if shared := [pin for pin, count in uses.items() if count > 1]:
            raise ValueError(f"two signals are on one pin: {shared[0]}")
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
