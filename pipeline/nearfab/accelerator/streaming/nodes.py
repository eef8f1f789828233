"""The parts that engines are built from, but for `multiply`. `rtl` has one component for each.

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
from nearfab.core.integer import (
    IntegerBorderAverage,
    IntegerPool,
    Integers,
    IntegerTable,
    Span,
    Tail,
)
from nearfab.core.network import Pair, Window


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
