"""Multipliers in logic: one row of LUTs for every two bits of the weight."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from amaranth.hdl import Cat, Const, Module, Value
from numpy.typing import NDArray

from nearfab.accelerator.parts.arithmetic import (
    Term,
    add_up,
    delay,
    levels,
    register,
    resized,
    stages,
    times,
)
from nearfab.accelerator.parts.logic import Logic, tree
from nearfab.core.integer import Integers, Span

Field = tuple[int, tuple[int, ...]]
"""Some bits of a weight: their place, and the digit that each of their codes means."""


@dataclass(frozen=True)
class LogicMultiplier:
    """value x weight = the `rows` + the `correction` + the `shortfall`.

    The correction is the same for all units that read the value, and the shortfall is a constant
    that joins the bias.
    """

    values: Span
    weights: Span
    chained: bool = False
    """As `add_up` takes it, for the sums of the rows."""

    @cached_property
    def _fields(self) -> list[Field]:
        """A lower two-bit field counts as one less than it is. No digit is then 3, so each bit of
        a row depends on two bits of the value and two of the weight: one LUT."""
        bits = self.weights.signed_bits
        if bits == 1:
            return [(0, (0, -1))]
        *lower, top = range(bits % 2, bits, 2)
        ternary = bits == 2 and self.weights.low > -2
        fields: list[Field] = [(0, (0, 1))] * (bits % 2)
        fields += [(place, (-1, 0, 1, 2)) for place in lower]
        return [*fields, (top, (0, 1, -1 if ternary else -2, -1))]

    @cached_property
    def _offset(self) -> int:
        """What a weight exceeds its digits by."""
        return sum(1 << place for place, digits in self._fields if digits[0])

    def _row_span(self, digits: tuple[int, ...]) -> Span:
        return Span(0, max(map(abs, digits)) * ((1 << self.values.bits) - 1))

    def rows(self, m: Module, value: Value, weight: Value) -> list[Term]:
        """None is ever negative, which spares each row, and each adder after it, a sign bit."""
        value = resized(value, self.values.bits)
        lifted = Cat(value[:-1], ~value[-1]) if self.values.signed else value
        rows = []
        for place, digits in self._fields:
            span, field = self._row_span(digits), weight[place : place + levels(len(digits))]
            row: Value = Const(0, span.bits)
            for code, digit in enumerate(digits):
                if digit:
                    multiple = (lifted if digit > 0 else ~lifted).shift_left(abs(digit) - 1)
                    # AND and OR: synthesis would turn a multiplexer's zero case into a reset net.
                    row |= (field == code).replicate(span.bits) & multiple
            rows.append(Term(register(m, row, span), span, time=1, shift=place))
        return rows

    def correction(self, m: Module, values: list[Value]) -> list[Term]:
        """For the sum of the products of all these values. Narrow weights need none."""
        if not (self._offset and values):
            return []
        total = add_up(m, (Term(value, self.values) for value in values), self.chained)
        total = add_up(m, times(total, self._offset), self.chained)
        # Here it waits once for all units, until their rows are summed place by place.
        wait = max(1 + stages(len(values), self.chained) - total.time, 0)
        return [replace(total, value=delay(m, total.value, wait), time=total.time + wait)]

    def shortfall(self, weights: NDArray[np.signedinteger]) -> Integers:
        """For each of `weights`."""
        lift = self.values.signed << self.values.bits - 1
        inverted = (1 << self.values.bits) - 1 - lift
        missing = np.zeros(weights.shape, np.int64)
        for place, digits in self._fields:
            excess = np.array([digit * (lift if digit > 0 else -inverted) for digit in digits])
            missing -= excess[weights >> place & len(digits) - 1] << place
        return missing

    @cache  # noqa: B019 (there are few distinct spans)
    def sum_logic(self, taps: int) -> Logic:
        """For one unit's sum of `taps` products."""
        widths = [self._row_span(digits).bits for _, digits in self._fields]
        planes = sum(
            (Logic(bits) * taps + tree(taps, bits, self.chained) for bits in widths), Logic()
        )
        terms = len(widths) + bool(self._offset)
        return planes + tree(terms, max(widths) + levels(taps) + len(widths), self.chained)

    def correction_logic(self, taps: int) -> Logic:
        bits, terms = self.values.bits, self._offset.bit_count()
        total = tree(taps, bits, self.chained) + Logic(registers=bits + levels(taps)) * (terms == 1)
        return (total + tree(terms, bits + levels(taps) + 1, self.chained)) * (terms * taps > 0)
