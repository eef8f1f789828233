"""What happens to each total on its own: its scale, its shift, and its clamp."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data

from nearfab.accelerator.parts.arithmetic import register, resized
from nearfab.accelerator.shared.spec import Widths


def scaled(m: Module, total: Value, clear: Value, bit: Value, last: Value) -> Value:
    """Multiplies by a fraction, a `bit` in each cycle after `clear`, the lowest first.

    The product is there two cycles after the `last` bit, rounded to the nearest.
    """
    addend = register(m, total.as_unsigned() & bit.replicate(len(total))).as_signed()
    half = register(m, last)
    product = Signal(signed(len(total)), reset_less=True)
    with m.If(register(m, clear)):
        m.d.sync += product.eq(0)
    with m.Else():
        m.d.sync += product.eq((Cat(half, product).as_signed() + Cat(half, addend).as_signed())[2:])
    return product


def shifted(
    m: Module, widths: Widths, total: Value, by: Value, even: Value
) -> tuple[Value, Value, Value, int]:
    """total >> by: its low bits, whether it has higher ones, its sign, and the cycles taken."""
    kept, below = widths.value_bits + 1, int(widths.rounds_to_even)
    # Rounding needs the first bit that is shifted out, and whether any later one was set.
    bits, sign = Cat(Const(0, below), total), total[-1]
    beyond: Value = Const(0)
    inexact: Value = Const(0)
    time = 0
    for place in reversed(range(len(by))):
        distance = 1 << place
        width = min(kept + below + distance - 1, len(bits))
        wide = Cat(bits, sign.replicate(distance))
        differing = [bit ^ sign for bit in bits]
        lost = (Cat(differing[start:]).any() for start in (width + distance, width))
        beyond = beyond | Mux(by[place], *lost)
        if below:
            inexact = inexact | by[place] & bits[:distance].any()
        bits = Mux(by[place], wide[distance : distance + width], bits[:width])
        if place % 2 == 0 or distance == 8:
            bits, sign, beyond, inexact = (
                register(m, each) for each in (bits, sign, beyond, inexact)
            )
            by, time = register(m, by[:place]), time + 1
    value = Cat(bits[below:], sign).as_signed()
    if below:
        up = even & bits[0] & (inexact | bits[1])
        value, sign, beyond = (register(m, each) for each in (value + up, sign, beyond))
        time += 1
    return value, beyond, sign, time


CLAMP_CYCLES = 2


def clamped(
    m: Module, widths: Widths, descriptor: data.View, value: Value, beyond: Value, sign: Value
) -> Value:
    """The value as it is stored."""
    bits = widths.value_bits
    under, over = register(m, value < descriptor.low), register(m, value > descriptor.high)
    value, sign, beyond = (register(m, each) for each in (resized(value, bits), sign, beyond))
    limit = Mux(Mux(beyond, sign, under), descriptor.low, descriptor.high)[:bits]
    result = Mux((beyond | under | over) & ~descriptor.wide, limit, value)
    return register(m, result ^ descriptor.offset.shift_left(bits - 1))
