"""A multiplier in logic: one row of LUTs for every two bits of the weight.

value x weight = the partial products + value x `digit_offset` + `shortfall`. The second term is
the same for all units that read the value, and the third is a constant that joins the bias.
"""

import numpy as np
from amaranth.hdl import Const, Module, Value
from numpy.typing import NDArray

from nearfab.accelerator.parts.arithmetic import Term, register, resized
from nearfab.core.integer import Integers, Span


def shortfall(weights: NDArray[np.signedinteger], bits: int) -> Integers:
    """For each of `weights`: logic negates by inverting, which is one short."""
    missing = np.zeros(weights.shape, np.int64)
    for place, digits in _fields(bits):
        missing += (np.array(digits)[weights >> place & len(digits) - 1] < 0) << place
    return missing


def _fields(bits: int) -> list[tuple[int, tuple[int, ...]]]:
    """A weight's two-bit fields: the place of each, and the digit that each of its codes means.

    A lower field counts as one less than it is. No digit is then 3, so each bit of a partial
    product depends on two bits of the value and two of the weight: one LUT.
    """
    *lower, top = range(0, bits, 2)
    top_digits = (0, -1) if bits % 2 else (0, 1, -2, -1)
    return [*((place, (-1, 0, 1, 2)) for place in lower), (top, top_digits)]


def digit_offset(bits: int) -> int:
    """What a weight exceeds its digits by. It multiplies the taps' sum, once for all units."""
    return sum(1 << place for place, _ in _fields(bits)[:-1])


def partial_products(m: Module, span: Span, value: Value, weight: Value) -> list[Term]:
    rows = []
    for place, digits in _fields(len(weight)):
        reach = span * Span(min(digits), max(digits)) + Span(-1, 0)
        width = reach.bits
        row: Value = Const(0, width)
        for code, digit in enumerate(digits):
            if digit:
                multiple = resized(value.shift_left(abs(digit) - 1), width)
                # AND and OR: synthesis would turn a multiplexer's zero case into a reset net.
                chosen = (weight[place : place + 2] == code).replicate(width)
                row |= chosen & (multiple if digit > 0 else ~multiple)
        rows.append(Term(register(m, row, reach), reach, time=1, shift=place))
    return rows
