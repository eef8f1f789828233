"""The engine's sizes, and the formats of its program. Compiler and gateware both read them here.

A *word* of a map holds `lanes` values. A *row* of weights multiplies one word for `units` units.
A *pass* runs its rows at each of a grid of positions, and the program is a list of passes.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from amaranth.hdl import signed
from amaranth.lib.data import StructLayout

from nearfab.accelerator.parts.products import LogicMultiplier
from nearfab.accelerator.parts.ram import BlockRam
from nearfab.core.integer import Span
from nearfab.core.network import Shape
from nearfab.toolchain.families.fabric import Fabric

LONGEST_RUN = 64
SPARE_ROWS = 9
"""Of the cache: the loader learns a few cycles late that it is full."""
SLOTS = 16
"""For passes that are loaded ahead. Two of them stay empty, for the same reason."""
_LEAST_WORD_BITS = 32


class Mode(IntEnum):
    COMPUTE = 0
    RECEIVE = 1
    SEND = 2


class Run(IntEnum):
    """What follows a header."""

    DENSE = 0
    """Rows, each as bit planes: a word with bit 0 of every weight, one with bit 1, and so on."""
    DIAGONAL = 1
    """Rows in which unit u reads lane u % lanes alone. A word holds several of their planes."""
    ZERO = 2
    """Rows of zeros, which take no words. They space out sums that are too short to finish."""
    TABLE = 3
    """Each unit's bias and shift, then the descriptor. It ends a pass."""


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def count_field(most: int) -> signed:
    """A loop's length is stored less two: counting down, its sign then marks the last turn."""
    return signed(Span(-2, most - 2).signed_bits)


@dataclass(frozen=True)
class Widths:
    """The defaults serve whatever nearfab quantizes, so that one engine serves many networks."""

    value_bits: int = 8
    weight_bits: int = 8
    sum_bits: int = 24
    guard_bits: int = 8
    """Zeros put below a total, so that shifting it right can also shift it left."""
    scale_bits: int = 24
    """Of the fraction that a mean or a leaky ReLU multiplies by."""
    logit_bits: int = 32
    rounds_to_even: bool = False

    @cached_property
    def in_logic(self) -> LogicMultiplier:
        half = 1 << self.weight_bits - 1
        return LogicMultiplier(Span(0, (1 << self.value_bits) - 1), Span(-half, half - 1))

    @property
    def pieces(self) -> int:
        """A logit is stored as this many values, the lowest first."""
        return self.logit_bits // self.value_bits

    @property
    def shift_bits(self) -> int:
        return (self.sum_bits + self.guard_bits + self.logit_bits - self.value_bits).bit_length()


@dataclass(frozen=True)
class EngineSpec:
    """All that the gateware depends on."""

    fabric: Fabric
    image: Shape
    samples: Span
    widths: Widths
    lanes: int
    units: int
    """A multiple of `lanes`."""
    dsp_units: int
    """How many of the units multiply in DSPs. The others do in logic."""
    cache_rows: int
    map_words: int
    maps_in_spram: bool
    """It has one port, so each write takes a cycle from the reads."""
    longest_loop: int = 256

    @property
    def multipliers(self) -> int:
        return self.lanes * self.units

    @property
    def finishers(self) -> int:
        """Totals that are rounded side by side: enough for sums of 32 products."""
        return max(self.multipliers // 32, 1)

    @property
    def finish_steps(self) -> int:
        return self.units // self.finishers

    @property
    def tile_words(self) -> int:
        """The words that one sum of all units fills."""
        return self.units // self.lanes

    @property
    def pass_rows(self) -> int:
        return self.cache_rows - SPARE_ROWS

    @property
    def address_bits(self) -> int:
        return (self.map_words - 1).bit_length()

    def pitch(self, channels: int) -> int:
        """The values from one pixel to the next. No pixel starts in one word and ends in part of
        another."""
        return min(power_of_two(channels), -(-channels // self.lanes) * self.lanes)

    @cached_property
    def header(self) -> StructLayout:
        return StructLayout(
            {
                "tap": self.tap,
                "kind": 2,
                "streamed": 1,  # Where the words after this header come from.
                "planes": count_field(self.widths.weight_bits),
                "count": count_field(LONGEST_RUN),
            }
        )

    @cached_property
    def tap(self) -> StructLayout:
        """The word that a row reads at the first position. The rows of a run read consecutive ones.

        `ends` closes a sum. `commits` writes the largest of the sums since the last that did.
        """
        return StructLayout({"address": self.address_bits, "ends": 1, "commits": 1})

    @cached_property
    def entry(self) -> StructLayout:
        return StructLayout({"bias": signed(self.widths.sum_bits), "shift": self.widths.shift_bits})

    @cached_property
    def descriptor(self) -> StructLayout:
        widths, address = self.widths, self.address_bits
        return StructLayout(
            {
                "mode": 2,
                "rows": count_field(self.cache_rows),
                "columns": count_field(self.longest_loop),
                "lines": count_field(self.longest_loop),
                "read_column_jump": address,
                "read_line_jump": address,
                "write_address": address,
                "write_word_jump": address,
                "write_column_jump": address,
                "write_line_jump": address,
                "last_word": range(self.tile_words * widths.pieces),
                "low": signed(widths.value_bits + 1),
                "high": signed(widths.value_bits + 1),
                "offset": 1,  # A signed map is stored with its top bit flipped.
                "wide": 1,  # Logits are not clamped, but written in pieces.
                "even": 1,
                "scales_negative": 1,
                "scales_positive": 1,
                "scale_steps": count_field(widths.scale_bits + 1),
                "scale": widths.scale_bits,  # Its bits in reverse.
                "ends_frame": 1,
            }
        )

    @property
    def table_bits(self) -> int:
        return max(self.finishers * self.entry.size, _LEAST_WORD_BITS)

    @cached_property
    def descriptor_words(self) -> int:
        return -(-self.descriptor.size // self.table_bits)

    @property
    def slot_words(self) -> int:
        return power_of_two(self.finish_steps + self.descriptor_words)

    @cached_property
    def word_bits(self) -> int:
        """Of the program."""
        return power_of_two(max(self.multipliers, self.table_bits, self.header.size))

    @property
    def diagonal_planes(self) -> int:
        """In one word."""
        return min(self.word_bits // self.units, power_of_two(self.widths.weight_bits))

    @cached_property
    def plane_ram(self) -> BlockRam:
        return BlockRam(self.fabric, self.multipliers, self.cache_rows)

    @cached_property
    def tap_ram(self) -> BlockRam:
        return BlockRam(self.fabric, self.tap.size, self.cache_rows)

    @cached_property
    def table_ram(self) -> BlockRam:
        return BlockRam(self.fabric, self.table_bits, SLOTS * self.slot_words)

    @cached_property
    def map_ram(self) -> BlockRam:
        return BlockRam(self.fabric, self.lanes * self.widths.value_bits, self.map_words)

    @property
    def map_latency(self) -> int:
        return 1 if self.maps_in_spram else self.map_ram.latency

    @property
    def brams(self) -> int:
        maps = 0 if self.maps_in_spram else self.map_ram.blocks
        cache = self.widths.weight_bits * self.plane_ram.blocks + self.tap_ram.blocks
        return maps + cache + self.table_ram.blocks
