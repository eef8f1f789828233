"""Counters whose every test is a register, so that they add nothing to a critical path."""

from collections.abc import Collection
from functools import cached_property

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed

from nearfab.accelerator.parts.arithmetic import resized, shape_of
from nearfab.core.integer import Span


def look_up(index: Value, values: Collection[int]) -> Value:
    """A small table in logic."""
    shape = shape_of(Span.around([*values]))
    columns = (
        Const(sum((int(value) >> bit & 1) << at for at, value in enumerate(values)), len(values))
        for bit in range(shape.width)
    )
    bits = Cat(column.bit_select(index, 1) for column in columns)
    return bits.as_signed() if shape.signed else bits


def one_ahead(m: Module, advance: Value) -> Value:
    """`advance`, and once more straight after a reset: what follows it is ready before its turn."""
    fresh = Signal(init=1)
    m.d.sync += fresh.eq(0)
    return advance | fresh


def balance(m: Module, span: Span, start: int, income: Value, spends: Value) -> Signal:
    """A count that gains `income` + 1 in each cycle, and loses one with `spends`.

    Written so, it is one adder, whose carry input takes the spending.
    """
    count = Signal(signed(span.signed_bits), init=start)
    m.d.sync += count.eq((Cat(1, count) + Cat(~spends, resized(income, len(count))))[1:])
    return count


class Loop:
    """Counts from 0 to `length` - 1 and round again, one step in each cycle of `advance`."""

    def __init__(self, m: Module, length: int, advance: Value) -> None:
        self._m, self.length, self.advance = m, length, advance
        self.count: Value = Const(0, 1)
        self.last: Value = Const(1)
        if length > 1:
            self.count = count = Signal(range(length))
            self.last = last = Signal()
            with m.If(advance):
                wraps_itself = length.bit_count() == 1
                m.d.sync += count.eq(count + 1 if wraps_itself else Mux(last, 0, count + 1))
                m.d.sync += last.eq(count == length - 2)

    @cached_property
    def wraps(self) -> Value:
        return self.advance & self.last

    def track(self, values: Collection[int]) -> Value:
        """A register that holds `values[count]`."""
        values = [int(value) for value in values]
        shape = shape_of(Span.around(values))
        if len(set(values)) == 1:
            return Const(values[0], shape)
        tracked = Signal(shape, init=values[0])
        with self._m.If(self.advance):
            self._m.d.sync += tracked.eq(look_up(self.count, values[1:] + values[:1]))
        return tracked

    @cached_property
    def first(self) -> Value:
        first = Signal(init=1)
        with self._m.If(self.advance):
            self._m.d.sync += first.eq(self.last)
        return first
