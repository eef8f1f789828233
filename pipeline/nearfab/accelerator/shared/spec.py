"""The engine's sizes, and the formats of its program. Compiler and gateware both read them here.

A *word* of a map holds `lanes` values. A *row* of weights multiplies one word for `units` units.
A *pass* runs its rows at each of a grid of positions, and the program is a list of passes.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from amaranth.hdl import signed
from amaranth.lib.data import StructLayout
from numpy.typing import ArrayLike, NDArray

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
USUAL_LOOKUP_SLOTS = 8
"""As many tables as quantizing gives a layer."""
_LEAST_WORD_BITS = 32


class Mode(IntEnum):
    COMPUTE = 0
    RECEIVE = 1
    SEND = 2


class Run(IntEnum):
    """What follows a header."""

    DENSE = 0
    """Rows, each as bit planes: bit 0 of every weight, then bit 1, and so on. A plane fills a word,
    unless the array is small."""
    DIAGONAL = 1
    """Rows in which unit u reads lane u % lanes alone. A word holds several of their planes."""
    ZERO = 2
    """Rows of zeros, which take no words. They space out sums that are too short to finish."""
    TABLE = 3
    """Each unit's bias and shift, then the descriptor. It ends a pass."""
    LOOKUP = 4
    """Words of a lookup table. They wait until all earlier passes are done with the old ones."""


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
    lookup_bits: int = 0
    """Of the value that a lookup table takes. 0 leaves their hardware out."""
    has_gates: bool = False
    """Whether one map can multiply another. The second is called the *gate*."""

    @cached_property
    def in_logic(self) -> LogicMultiplier:
        half = 1 << self.weight_bits - 1
        return LogicMultiplier(Span(0, (1 << self.value_bits) - 1), Span(-half, half - 1))

    @property
    def pieces(self) -> int:
        """A logit is stored as this many values, the lowest first."""
        return self.logit_bits // self.value_bits

    @property
    def longest_shift(self) -> int:
        """Shifting a total further gives the same result."""
        return self.sum_bits - 1 + self.rounds_to_even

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
    has_resident: bool = True
    """Without a resident part, all of the program is streamed, and the maps have its SPRAM too."""
    lookup_slots: int = 0
    """The lookup tables that it holds at once."""
    packs_image: bool = False
    """Whether the image's pixels lie with nothing between them, across the words' edges."""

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

    @property
    def image_pitch(self) -> int:
        return self.image[2] if self.packs_image else self.pitch(self.image[2])

    @property
    def received_values(self) -> int:
        """Of the image, into a word in each cycle."""
        return 1 if self.packs_image else min(self.image_pitch, self.lanes)

    @property
    def gate_units(self) -> int:
        """How many units can take their weight from a gate. That costs more in logic."""
        return (self.units if self.dsp_units == self.units else self.lanes) * self.widths.has_gates

    @cached_property
    def diagonal(self) -> NDArray[np.bool_]:
        """By lane and unit: where each unit meets its own lane."""
        return np.arange(self.lanes)[:, None] == np.arange(self.units) % self.lanes

    @cached_property
    def gated(self) -> NDArray[np.bool_]:
        """By lane and unit: the multipliers that can take their weight from a gate."""
        return self.diagonal & (np.arange(self.units) < self.gate_units)

    def falls_short(self, follows_gate: ArrayLike) -> NDArray[np.bool_]:
        """By row, lane and unit: the products whose `shortfall` the bias has to make up for."""
        corrected = self.gated & np.asarray(follows_gate)[..., None, None]
        return (np.arange(self.units) >= self.dsp_units) & ~corrected

    @cached_property
    def header(self) -> StructLayout:
        return StructLayout(
            {
                "tap": self.tap,
                "kind": 3 if self.lookup_slots else 2,
                "streamed": 1,  # Where the words after this header come from.
                "planes": count_field(self.widths.weight_bits),
                "count": count_field(LONGEST_RUN),
            }
        )

    @cached_property
    def tap(self) -> StructLayout:
        """The word that a row reads at the first position. The rows of a run read consecutive ones.

        `ends` closes a sum. `commits` writes the largest of the sums since the last that did.
        `commits` without `ends` reads a gate: its values, less half of their range, are ANDed with
        the next row's weights.
        """
        address = max(self.address_bits, (self.lookup_slots * self.lookup_words - 1).bit_length())
        return StructLayout({"address": address, "ends": 1, "commits": 1})

    @cached_property
    def entry(self) -> StructLayout:
        widths = self.widths
        return StructLayout(
            {
                "bias": signed(widths.sum_bits),
                "shift": (widths.longest_shift + widths.guard_bits).bit_length(),
                "lookup": range(self.lookup_slots),
            }
        )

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
                "looks_up": int(self.lookup_slots > 0),
                "gate_stays": int(widths.has_gates),  # It is the same for all positions.
            }
        )

    @cached_property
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
        return power_of_two(max(self.multipliers, self.lookup_word_bits, self.header.size))

    @cached_property
    def table_parts(self) -> int:
        """The program's words for one of the table's."""
        return power_of_two(-(-self.table_bits // self.word_bits))

    @cached_property
    def dense_planes(self) -> int:
        """In one word."""
        return min(self.word_bits // self.multipliers, power_of_two(self.widths.weight_bits))

    @cached_property
    def diagonal_planes(self) -> int:
        """In one word."""
        return min(self.word_bits // self.units, power_of_two(self.widths.weight_bits))

    @property
    def lookup_word_bits(self) -> int:
        return max(_LEAST_WORD_BITS, self.widths.value_bits)

    @property
    def lookup_words(self) -> int:
        """Of one lookup table."""
        return (self.widths.value_bits << self.widths.lookup_bits) // self.lookup_word_bits

    @cached_property
    def plane_ram(self) -> BlockRam:
        return BlockRam(self.fabric, self.multipliers, self.cache_rows)

    @cached_property
    def tap_ram(self) -> BlockRam:
        return BlockRam(self.fabric, self.tap.size, self.cache_rows)

    @cached_property
    def table_rams(self) -> list[BlockRam]:
        """Side by side, as a word of the program is written to one of them."""
        starts = range(0, self.table_bits, self.word_bits)
        widths = (min(self.word_bits, self.table_bits - start) for start in starts)
        return [BlockRam(self.fabric, width, SLOTS * self.slot_words) for width in widths]

    @property
    def table_latency(self) -> int:
        return max(ram.latency for ram in self.table_rams)

    @cached_property
    def lookup_ram(self) -> BlockRam:
        """Each finisher has its own."""
        return BlockRam(self.fabric, self.lookup_word_bits, self.lookup_slots * self.lookup_words)

    @property
    def lookup_cycles(self) -> int:
        return self.lookup_ram.latency + 1 if self.lookup_slots else 0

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
        lookups = self.finishers * self.lookup_ram.blocks if self.lookup_slots else 0
        return maps + cache + sum(ram.blocks for ram in self.table_rams) + lookups
