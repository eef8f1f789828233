"""The parts that engines are built from. `rtl` has one component for each.

Maps travel in raster order as words of `lanes` channels. Only a Buffer, a Reader and the
input port ever wait: they start a word when every store that it may reach has room. All else is a
pipeline of fixed latency with no stall logic, which is what keeps the clock fast.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nearfab.accelerator.parts.arithmetic import levels
from nearfab.accelerator.parts.dsps import DSP_PORT_BITS, DSP_TRAVEL
from nearfab.accelerator.parts.products import LogicMultiplier
from nearfab.core.integer import (
    IntegerBorderAverage,
    IntegerConv,
    IntegerPool,
    Integers,
    IntegerTable,
    Span,
    Tail,
)
from nearfab.core.network import Pair, Window
from nearfab.toolchain.families.fabric import Fabric


@dataclass(frozen=True)
class Word:
    span: Span
    lanes: int

    @property
    def bits(self) -> int:
        return self.span.bits * self.lanes


@dataclass(eq=False)
class Store:
    width: int
    depth: int
    writable: bool = True
    shift_register: bool = False
    """Words leave in order, a fixed number of writes later, so plain registers will do."""
    block: bool = False
    """In block RAM rather than logic. The layout decides."""


@dataclass(eq=False)
class Node:
    takes: Word

    @property
    def gives(self) -> Word:
        return self.takes

    @property
    def latency(self) -> int:
        """An upper bound, from the word that completes a result to that result."""
        return 1

    @property
    def cycles(self) -> int:
        """The cycles a frame for which it is busy, if it sets a pace of its own."""
        return 0

    @property
    def stores(self) -> list[Store]:
        return []


@dataclass(eq=False)
class Gather(Node):
    """Joins consecutive words into wider ones."""

    lanes: int

    @property
    def gives(self) -> Word:
        return Word(self.takes.span, self.lanes)


@dataclass(eq=False)
class Queue(Node):
    """Holds words for a reader that takes them one at a time."""

    limit: int = field(default=16, kw_only=True)
    """It has room while it holds at most this many words. The timing model sets it."""
    slack: int = field(default=8, kw_only=True)
    """The words that may still arrive after it has run out of room."""

    @cached_property
    def store(self) -> Store:
        return Store(self.takes.bits, 1 << levels(self.limit + self.slack))

    @property
    def latency(self) -> int:
        return 2

    @property
    def stores(self) -> list[Store]:
        return [self.store]


@dataclass(eq=False)
class Buffer(Queue):
    """Holds rows of a map, and reads out each position of a window, padded with `fill`.

    A pixel's words are cut into `blocks`. Each block's part of the window is read `repeats` times.
    """

    size: Pair
    words: int
    window: Window
    positions: Pair
    blocks: int = 1
    repeats: int = 1
    fill: int = 0

    def __post_init__(self) -> None:
        # The search's guess, until the timing model knows: one frame's last rows, the next's first.
        rows = self.window.kernel[0] + max(self.window.kernel[0], self.window.stride[0])
        self.limit = rows * self.row_words

    @property
    def row_words(self) -> int:
        return self.size[1] * self.words

    @property
    def reads_per_position(self) -> int:
        return self.window.area * self.words * self.repeats

    @property
    def cycles(self) -> int:
        return math.prod(self.positions) * self.reads_per_position

    @property
    def latency(self) -> int:
        return 3

    def starts(self, axis: int) -> Integers:
        """Where each window begins on the axis. Padding lies before 0."""
        return np.arange(self.positions[axis]) * self.window.stride[axis] - self.window.pads[axis]

    def last_read(self, axis: int) -> Integers:
        """For each window on the axis, the last row or column that it waits for."""
        return np.clip(self.starts(axis) + self.window.kernel[axis] - 1, 0, self.size[axis] - 1)

    @property
    def rows_released(self) -> Integers:
        """For each output row, the input rows that are done with once it ends."""
        return np.append(np.clip(self.starts(0)[1:], 0, self.size[0]), self.size[0])

    @property
    def broadcasts(self) -> bool:
        """It gives one pixel again and again."""
        return self.window.stride == (0, 0)

    def pads_axis(self, axis: int) -> bool:
        return reaches_padding(self.window, axis, self.size[axis], self.positions[axis])


def reaches_padding(window: Window, axis: int, length: int, positions: int) -> bool:
    return window.pads[axis] > 0 or reach(window, axis, positions) > length


def reach(window: Window, axis: int, positions: int) -> int:
    """The padded length that `positions` windows cover."""
    return (positions - 1) * window.stride[axis] + window.kernel[axis]


@dataclass(eq=False)
class Slide(Node):
    """Moves a window along one axis, and gives its words side by side, the oldest first."""

    axis: int
    length: int
    words: int
    """The words from one place on the axis to the next."""
    kernel: int
    stride: int
    positions: int

    @property
    def ends(self) -> Integers:
        """The places at which a window is complete."""
        return np.arange(self.positions) * self.stride + self.kernel - 1

    @property
    def gives(self) -> Word:
        return Word(self.takes.span, self.takes.lanes * self.kernel)

    @property
    def latency(self) -> int:
        return 0

    @cached_property
    def store(self) -> Store:
        return Store(self.takes.bits * (self.kernel - 1), self.words, shift_register=True)

    @property
    def stores(self) -> list[Store]:
        return [self.store] if self.kernel > 1 else []


@dataclass(eq=False)
class PoolSlide(Slide):
    """Moves a window along one axis, and gives its maximum or its sum."""

    summing: bool

    @property
    def overlaps(self) -> bool:
        """If not, one running result for each word is all that it keeps."""
        return self.stride < self.kernel

    @property
    def gives(self) -> Word:
        return Word(self.takes.span * (self.kernel if self.summing else 1), self.takes.lanes)

    @property
    def latency(self) -> int:
        return levels(self.kernel) if self.overlaps else 1

    @cached_property
    def store(self) -> Store:
        width = self.takes.bits * (self.kernel - 1) if self.overlaps else self.gives.bits
        return Store(width, self.words, shift_register=True)


@dataclass(eq=False)
class PoolTiles(Node):
    """A pool whose windows tile the map. It keeps one running result for each word of a row."""

    kernel: Pair
    columns: int
    """Of the result."""
    words: int
    """In a pixel: at least two, so that a result is written before it is read again."""
    summing: bool

    @property
    def gives(self) -> Word:
        area = math.prod(self.kernel)
        return Word(self.takes.span * (area if self.summing else 1), self.takes.lanes)

    @cached_property
    def store(self) -> Store:
        return Store(self.gives.bits, (self.columns - 1 << levels(self.words)) + self.words)

    @property
    def stores(self) -> list[Store]:
        return [self.store]


@dataclass(eq=False)
class Multiply(Node):
    """Multiplies each word by its weights for `outputs` units at once, and sums `steps` words.

    It gives the totals, shifted and with their biases, in as few lanes as keep up.
    """

    conv: IntegerConv
    fabric: Fabric
    outputs: int
    groups: int
    """The conv's groups that share a word."""
    stacked: Pair
    """The kernel's rows and columns that share a word."""
    steps: int
    positions: int
    dsps: int = 0
    """The layout decides. The other multipliers are built from logic."""
    pairs: int = 0
    """Pairs of taps that some of those DSPs take crosswise: see `rtl.dsps.crosswise`."""

    @property
    def taps(self) -> int:
        """The values in a word that one unit reads."""
        return self.takes.lanes // self.groups

    @property
    def multipliers(self) -> int:
        return self.taps * self.outputs

    @property
    def folds(self) -> int:
        return -(-self.conv.layer.units // self.outputs)

    @property
    def unrolled(self) -> bool:
        """Each multiplier only ever sees one weight, so it is a few shifts and adds."""
        return self.folds * self.steps == 1

    @property
    def digit_width(self) -> int:
        """Unrolled, enough units share each value for 3, 5 and 7 times it to be worth building."""
        return 4 if self.outputs // self.groups >= 6 and self.weight_bits > 2 else 2

    @cached_property
    def lanes(self) -> int:
        """0 when padded units leave no way to keep up."""
        whole = math.gcd(self.outputs, self.conv.layer.units)
        fewest = -(-self.outputs // self.steps)
        return next((n for n in range(fewest, whole + 1) if whole % n == 0), 0)

    @property
    def gives(self) -> Word:
        return Word(self.conv.tail.total, self.lanes)

    @property
    def weight_bits(self) -> int:
        return self.conv.weight_span.signed_bits

    @cached_property
    def product(self) -> Span:
        return self.conv.weight_span * self.takes.span

    @property
    def chained(self) -> bool:
        """Where a waiting term would fill logic cells, the clock is slow enough for two adders."""
        return self.fabric.registers_take_luts

    @cached_property
    def in_logic(self) -> LogicMultiplier:
        return LogicMultiplier(self.takes.span, self.conv.weight_span, self.chained)

    @property
    def packed_bits(self) -> int:
        """A product, less the one that a negative product below it borrows."""
        return (self.product + Span(-1, 0)).signed_bits

    @cached_property
    def products_per_dsp(self) -> int:
        """On a wide DSP, several units' weights ride in one operand, a product's width apart."""
        if self.unrolled:
            return 0
        if self.fabric.dual_multiplier:
            return 2 if max(self.weight_bits, self.takes.span.bits) <= 8 else 0
        if max(self.weight_bits, self.takes.span.signed_bits) > DSP_PORT_BITS:
            return 0
        count, packed = 1, self.conv.weight_span
        while count < self.outputs // self.groups:
            packed += self.conv.weight_span * (1 << count * self.packed_bits)
            if packed.signed_bits > DSP_PORT_BITS:
                break
            count += 1
        return count if count * self.packed_bits >= self.fabric.narrowest_dsp_result else 0

    def dsps_for_taps(self, taps: int) -> int:
        if not self.products_per_dsp:
            return 0
        if self.fabric.dual_multiplier:
            return -(-taps * self.outputs // 2)
        return taps * self.groups * -(-self.outputs // self.groups // self.products_per_dsp)

    @cached_property
    def crossed(self) -> Span:
        """A value plus a weight."""
        return self.takes.span + self.conv.weight_span

    def dsps_for_pairs(self, pairs: int) -> int:
        products = pairs * (self.outputs + self.groups)
        return -(-products // 2) if self.fabric.dual_multiplier else products

    @cached_property
    def most_pairs(self) -> int:
        """0 unless pairs take fewer DSPs than their taps would."""
        pairs, bits = self.taps // 2, self.crossed.signed_bits
        fits = bits <= (8 if self.fabric.dual_multiplier else DSP_PORT_BITS)
        return pairs if fits and self.dsps_for_pairs(pairs) < self.dsps_for_taps(2 * pairs) else 0

    @property
    def sum_latency(self) -> int:
        """An upper bound, from a word and its weights to the sum of their products."""
        travel = 0 if self.fabric.dual_multiplier else 2 * DSP_TRAVEL
        return 4 + travel + levels(self.taps * (self.weight_bits // 2 + 2))

    @cached_property
    def bank_depth(self) -> int:
        """Where a slow block RAM holds the weights in banks, choosing one takes a cycle. Else 0."""
        store = self.weight_store
        tiling = self.fabric.tiling(store.width, store.depth, writable=False)
        return tiling.bank_depth if tiling.banks > 1 and self.fabric.rom_latency > 1 else 0

    @property
    def rom_latency(self) -> int:
        """Where registers cost logic, the weights are read ahead, and values need not wait."""
        return 0 if self.reads_ahead else self.fabric.rom_latency + bool(self.bank_depth)

    @property
    def reads_ahead(self) -> bool:
        return self.fabric.registers_take_luts and self.fabric.rom_latency == 1

    @property
    def latency(self) -> int:
        return max(self.rom_latency, 1) + self.sum_latency + self.outputs // self.lanes + 3

    @property
    def cycles(self) -> int:
        return self.positions * self.folds * self.steps

    @cached_property
    def weight_store(self) -> Store:
        return Store(self.multipliers * self.weight_bits, self.folds * self.steps, writable=False)

    @cached_property
    def bias_store(self) -> Store:
        """A bias also makes up for what the multipliers leave out, so it is as wide as a total."""
        return Store(self.gives.bits, self.conv.layer.units // self.lanes, writable=False)

    @property
    def stores(self) -> list[Store]:
        return [store for store in (self.weight_store, self.bias_store) if store.depth > 1]


@dataclass(eq=False)
class Divide(Node):
    """Turns a window's sum into its mean, where that is more than a shift."""

    pool: IntegerPool | IntegerBorderAverage
    multipliers: Integers
    """By row and column; or just one, where every window has the same area."""
    words: int

    @cached_property
    def distinct(self) -> list[int]:
        return np.unique(self.multipliers).tolist()

    @property
    def gives(self) -> Word:
        return Word(self.pool.tail.total, self.takes.lanes)

    @property
    def latency(self) -> int:
        return 2 + levels(self.distinct[-1].bit_length()) + (len(self.distinct) > 1)


@dataclass(eq=False)
class LookUp(Node):
    """Any function of one value. Each lane has a copy of the tables that its channels use."""

    table: IntegerTable

    @cached_property
    def choices(self) -> Integers:
        """Each channel's table, by lane and word."""
        return self.table.choice.reshape(-1, self.takes.lanes).T

    @property
    def gives(self) -> Word:
        return Word(self.table.tail.total, self.takes.lanes)

    @property
    def latency(self) -> int:
        return 2

    @cached_property
    def tables(self) -> list[Store]:
        depths = (len(set(lane)) << self.takes.span.bits for lane in self.choices.tolist())
        return [Store(self.gives.span.bits, depth, writable=False) for depth in depths]

    @property
    def stores(self) -> list[Store]:
        return self.tables


@dataclass(eq=False)
class Finish(Node):
    """A layer's activation and rounding."""

    tail: Tail

    @property
    def gives(self) -> Word:
        return Word(self.tail.result.span, self.takes.lanes)

    @property
    def leaks(self) -> bool:
        return self.tail.negative_gain != self.tail.positive_gain

    @property
    def latency(self) -> int:
        return 2 + self.leaks * (2 + levels(self.tail.negative_gain.bit_length()))


@dataclass(eq=False)
class Reader(Node):
    """Empties queues, one for each of `sources`. `takes` describes what it makes of them."""

    sources: tuple[Word, ...]
    channels: tuple[int, ...]
    pixels: int

    @property
    def cycles(self) -> int:
        return self.pixels * self.channels[0] // self.takes.lanes


@dataclass(eq=False)
class Join(Reader):
    """Adds one word from each queue."""

    shifts: tuple[int, ...]

    @property
    def latency(self) -> int:
        return 1 + levels(len(self.sources))


@dataclass(eq=False)
class Scale(Reader):
    """Multiplies a word from one queue by a word from another, lane by lane."""

    @property
    def latency(self) -> int:
        return 3 + levels(self.sources[1].span.bits)


@dataclass(eq=False)
class Merge(Reader):
    """Takes a pixel from each queue in turn, and cuts its words down to its own lanes."""

    shifts: tuple[int, ...]

    @property
    def cycles(self) -> int:
        return self.pixels * sum(self.channels) // self.takes.lanes


@dataclass(eq=False)
class Outlet(Reader):
    """Reads the last queue, as one pixel of all the logits, and gives one logit a beat."""
