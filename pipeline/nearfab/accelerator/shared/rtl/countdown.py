"""A loop whose length comes from the program."""

from amaranth.hdl import Module, Mux, Signal, Value


def countdown(m: Module, length: Value, start: Value, advance: Value) -> Signal:
    """`length` is a `count_field`. The count's top bit is set in the last turn, before it wraps."""
    count = Signal(length.shape(), reset_less=True)
    with m.If(start | advance):
        m.d.sync += count.eq(Mux(start | count[-1], length, count - 1))
    return count
