"""The chips' hard multipliers, each with registers on its inputs and its output."""

from amaranth.hdl import Cat, ClockSignal, Const, Instance, Module, Signal, Value, signed

from nearfab.core.integer import Span
from nearfab.core.plan.units import DSP_TRAVEL, Multiply
from nearfab.rtl.arithmetic import Term, delay, register, resized
from nearfab.rtl.flow import shape_of

Operands = list[tuple[Value, Value]]
"""The value and the weight of each product in one DSP."""

DSP_OPERAND = "dsp_operand"
"""Marks a register that belongs beside its DSP, so synthesis must not merge it with its twins."""
_LATENCY = 2


def dsp_products(m: Module, unit: Multiply, pairs: Operands) -> list[Term]:
    return (_side_by_side if unit.family.split_dsp else _packed)(m, unit, pairs)


def _side_by_side(m: Module, unit: Multiply, pairs: Operands) -> list[Term]:
    """An iCE40 SB_MAC16 as two 8x8 multipliers."""
    values, weights = (Cat(resized(pair[side], 8) for pair in pairs) for side in (0, 1))
    products = Signal(32)
    registered = ("A_REG", "B_REG", "TOP_8x8_MULT_REG", "BOT_8x8_MULT_REG")
    unused = (
        *("AHOLD", "BHOLD", "CHOLD", "DHOLD", "IRSTTOP", "IRSTBOT", "ORSTTOP", "ORSTBOT"),
        *("OLOADTOP", "OLOADBOT", "ADDSUBTOP", "ADDSUBBOT", "OHOLDTOP", "OHOLDBOT"),
    )
    m.submodules += Instance(
        "SB_MAC16",
        *(("p", name, Const(1, 1)) for name in (*registered, "MODE_8x8", "B_SIGNED")),
        *(("i", name, Const(0, 1)) for name in unused),
        p_A_SIGNED=Const(unit.takes.span.signed, 1),
        p_TOPOUTPUT_SELECT=Const(2, 2),
        p_BOTOUTPUT_SELECT=Const(2, 2),
        i_CLK=ClockSignal(),
        i_CE=Const(1, 1),
        i_A=resized(values, 16),
        i_B=resized(weights, 16),
        i_C=Const(0, 16),
        i_D=Const(0, 16),
        o_O=products,
    )
    halves = (products.word_select(half, 16) for half in range(len(pairs)))
    return [Term(_within(m, half, unit.product), unit.product, _LATENCY) for half in halves]


def _packed(m: Module, unit: Multiply, pairs: Operands) -> list[Term]:
    """One inferred multiplier, for one value and as many weights as its operand holds."""
    gap = unit.packed_bits
    shifted = [weight.shift_left(at * gap) for at, (_, weight) in enumerate(pairs)]
    spans = (unit.conv.weight_span * (1 << at * gap) for at in range(len(pairs)))
    value, weights = pairs[0][0], _within(m, sum(shifted[1:], shifted[0]), sum(spans, Span(0, 0)))
    beside = Signal(signed(gap * len(pairs)), reset_less=True)
    m.d.sync += beside.eq(_operand(m, value) * _operand(m, weights))
    products, time = delay(m, beside, DSP_TRAVEL), _LATENCY + 2 * DSP_TRAVEL
    terms = [Term(_within(m, products, unit.product), unit.product, time)]
    for at in range(gap, len(products), gap):
        # A negative product below has borrowed one from this one.
        repaid = products[at : at + gap].as_signed() + products[at - 1]
        terms.append(Term(register(m, repaid, unit.product), unit.product, time + 1))
    return terms


def _operand(m: Module, value: Value) -> Signal:
    held = Signal(value.shape(), reset_less=True, attrs={DSP_OPERAND: 1})
    m.d.sync += held.eq(delay(m, value, DSP_TRAVEL))
    return held


def _within(m: Module, bits: Value, span: Span) -> Signal:
    """The low bits that hold a value known to lie in `span`."""
    value = Signal(shape_of(span))
    m.d.comb += value.eq(bits)
    return value
