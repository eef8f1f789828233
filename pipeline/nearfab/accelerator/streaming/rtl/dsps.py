"""The chips' hard multipliers, each with registers on its inputs and its output."""

from amaranth.hdl import Cat, Module, Signal, Value, signed

from nearfab.accelerator.parts.arithmetic import Term, delay, register, resized, shape_of
from nearfab.accelerator.streaming.nodes import DSP_TRAVEL, Multiply
from nearfab.core.integer import Span
from nearfab.toolchain.families.fabric import DSP_OPERAND

Operands = list[tuple[Value, Value]]
"""The value and the weight of each product in one DSP."""

_LATENCY = 2


def dsp_products(m: Module, node: Multiply, pairs: Operands) -> list[Term]:
    return (_side_by_side if node.fabric.dual_multiplier else _packed)(m, node, pairs)


def _side_by_side(m: Module, node: Multiply, pairs: Operands) -> list[Term]:
    """A DSP that is two 8x8 multipliers."""
    values, weights = (Cat(resized(pair[side], 8) for pair in pairs) for side in (0, 1))
    assert node.fabric.dual_multiplier
    products = node.fabric.dual_multiplier(m, values, weights, node.takes.span.signed)
    halves = (products.word_select(half, 16) for half in range(len(pairs)))
    return [Term(_within(m, half, node.product), node.product, _LATENCY) for half in halves]


def _packed(m: Module, node: Multiply, pairs: Operands) -> list[Term]:
    """One inferred multiplier, for one value and as many weights as its operand holds."""
    gap = node.packed_bits
    shifted = [weight.shift_left(at * gap) for at, (_, weight) in enumerate(pairs)]
    spans = (node.conv.weight_span * (1 << at * gap) for at in range(len(pairs)))
    value, weights = pairs[0][0], _within(m, sum(shifted[1:], shifted[0]), sum(spans, Span(0, 0)))
    beside = Signal(signed(gap * len(pairs)), reset_less=True)
    m.d.sync += beside.eq(_operand(m, value) * _operand(m, weights))
    products, time = delay(m, beside, DSP_TRAVEL), _LATENCY + 2 * DSP_TRAVEL
    terms = [Term(_within(m, products, node.product), node.product, time)]
    for at in range(gap, len(products), gap):
        # A negative product below has borrowed one from this one.
        repaid = products[at : at + gap].as_signed() + products[at - 1]
        terms.append(Term(register(m, repaid, node.product), node.product, time + 1))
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
