"""The one thing that the engine does: weighted sums, and the largest of several."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nearfab.accelerator.shared.spec import Widths, power_of_two
from nearfab.core.integer import Integers, Span
from nearfab.core.network import Shape, Window

POINT = Window((1, 1))


@dataclass(frozen=True)
class Map:
    name: str
    shape: Shape
    span: Span
    pads_with_lowest: bool = False
    """For a max-pool. Any other map is padded with zeros."""
    wide: bool = False
    """The logits, which are stored in pieces."""

    def offset(self, widths: Widths) -> int:
        """What is added to each value, so that the multipliers see none that is negative."""
        return self.span.signed << widths.value_bits - 1

    @property
    def fill(self) -> int:
        return self.span.low if self.pads_with_lowest else 0


@dataclass(frozen=True)
class Scale:
    """Multiplies a total by numerator / 2**bits, to the nearest of its guard bits."""

    numerator: int
    bits: int
    only_negative: bool


@dataclass(frozen=True, eq=False)
class Lookup:
    """Turns a unit's value into tables[choice[unit], value - the lowest value]."""

    tables: Integers
    choice: Integers


@dataclass(frozen=True, eq=False)
class Operation:
    """output = the largest, over `pool`, of lookup(clamp(round(scale(sum + bias) / 2**shift)))"""

    layer: str
    sources: tuple[Map, ...]
    output: Map
    clamp: Span
    weights: tuple[Integers, ...]
    """For each source: rows x columns x inputs of one group x units."""
    bias: Integers
    shifts: Integers
    window: Window = POINT
    groups: int = 1
    pool: Window = POINT
    even: bool = False
    slope: tuple[int, int] = (1, 1)
    """A leaky ReLU's, as a fraction."""
    divisor: int = 1
    """An average's area."""
    skips_padding: bool = False
    """An average whose area is smaller at the borders. Its `parts` have the divisors."""
    lookup: Lookup | None = None
    gated: bool = False
    """The sum is the product of the two sources. The second may be a single pixel."""
    first_channel: int = 0
    """Of the output. A concatenation is a map that several operations write."""

    @property
    def units(self) -> int:
        return len(self.bias)

    @property
    def stride(self) -> list[int]:
        """In the sources, from one pixel of the output to the next."""
        return [self.window.stride[axis] * self.pool.stride[axis] for axis in (0, 1)]

    @property
    def gate_stays(self) -> bool:
        return self.gated and self.sources[1].shape[:2] != self.output.shape[:2]

    @cached_property
    def totals(self) -> Span:
        if self.gated:
            return self.sources[0].span * self.sources[1].span
        ends = np.stack([self.bias, self.bias])
        for source, weights in zip(self.sources, self.weights, strict=True):
            positive = weights.clip(min=0).sum(axis=(0, 1, 2))
            negative = weights.sum(axis=(0, 1, 2)) - positive
            low, high = source.span.low, source.span.high
            ends += [positive * low + negative * high, positive * high + negative * low]
        return Span.around(ends)

    @property
    def guard_bits(self) -> int:
        """The fewest with which the result is exact."""
        left = -int(self.shifts.min())
        if self.divisor > 1:
            # The quotient must be known well enough to tell a tie from its neighbours.
            return max(left + self.divisor.bit_length() + 1, 1)
        return max(left, self.slope[1].bit_length() - 1)

    def scale(self, guard_bits: int) -> Scale | None:
        if self.divisor > 1:
            # The fraction lies between a half and one, and the shift does the rest. It is long
            # enough for its error to stay under half of the last guard bit.
            bits = self.totals.bits + guard_bits
            power = 1 << bits + self.divisor.bit_length() - 1
            return Scale((power + self.divisor // 2) // self.divisor, bits, False)
        if self.slope[0] != self.slope[1]:
            return Scale(self.slope[0], self.slope[1].bit_length() - 1, True)
        return None

    def divided(self, area: int) -> Operation:
        """The shift divides by a power of two, and the scale by the rest."""
        shifts = self.shifts + area.bit_length() - 1
        divisor = area if area.bit_count() > 1 else 1
        return replace(self, shifts=shifts, divisor=divisor, skips_padding=False)

    @cached_property
    def parts(self) -> list[tuple[range, range, Operation]]:
        """Rows and columns of the output, and an operation with one divisor that makes them."""
        if not self.skips_padding:
            return [(range(self.output.shape[0]), range(self.output.shape[1]), self)]
        areas = self.window.areas(*self.sources[0].shape[:2])
        return [
            (rows, columns, self.divided(int(areas[rows.start, columns.start])))
            for rows, columns in itertools.product(_runs(areas[:, 0]), _runs(areas[0]))
        ]

    def reach(self, source: Map, axis: int, start: int, stop: int) -> tuple[int, int]:
        """The places of `source`, padding included, that these places of the output read."""
        if self.gate_stays and source is self.sources[1]:
            return 0, 1
        for window in (self.pool, self.window):
            stride, pad = window.stride[axis], window.pads[axis]
            start, stop = start * stride - pad, (stop - 1) * stride - pad + window.kernel[axis]
        return start, stop


def _runs(values: Integers) -> Iterator[range]:
    edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return itertools.starmap(range, itertools.pairwise(edges))


def each_channel(layer: str, sources: tuple[Map, ...], output: Map, gains: list[int]) -> Operation:
    """The sum of the sources, each times its gain."""
    channels = sources[0].shape[2]
    weights = tuple(np.full((1, 1, 1, channels), gain, np.int64) for gain in gains)
    zeros = np.zeros(channels, np.int64)
    return Operation(layer, sources, output, output.span, weights, zeros, zeros, groups=channels)


def copy(layer: str, source: Map, output: Map) -> Operation:
    return each_channel(layer, (source,), output, [1])


def widths_for(image: Map, work: list[Operation]) -> Widths:
    """The default widths, or wider where an operation needs it."""
    usual = Widths()
    spans = [image.span, *(span for each in work[:-1] for span in (each.output.span, each.clamp))]
    value_bits = power_of_two(max(usual.value_bits, *(span.bits for span in spans)))
    has_gates = any(each.gated for each in work)
    weights = [Span.around(part).signed_bits for each in work for part in each.weights]
    parts = [part for each in work for *_, part in each.parts]
    guard_bits = max(usual.guard_bits, *(each.guard_bits for each in parts))
    scales = [scale.bits for each in parts if (scale := each.scale(guard_bits))]
    sums = [each.totals.signed_bits for each in work]
    logit_bits = max(usual.logit_bits, value_bits, work[-1].output.span.signed_bits)
    looked_up = [max(each.clamp.bits, usual.value_bits) for each in work if each.lookup]
    return Widths(
        value_bits=value_bits,
        weight_bits=_rounded_up(max(usual.weight_bits, value_bits * has_gates, *weights), 2),
        sum_bits=_rounded_up(max(usual.sum_bits, value_bits + 1, *sums), 2),
        guard_bits=guard_bits,
        scale_bits=_rounded_up(max([usual.scale_bits, *scales]), 4),
        logit_bits=power_of_two(logit_bits),
        rounds_to_even=any(each.even for each in work),
        lookup_bits=max(looked_up, default=0),
        has_gates=has_gates,
    )


def _rounded_up(bits: int, step: int) -> int:
    return -(-bits // step) * step
