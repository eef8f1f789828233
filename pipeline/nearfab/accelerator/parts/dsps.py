"""The chips' hard multipliers, each with registers on its inputs and its output."""

from amaranth.hdl import Cat, Module, Signal, Value, signed

from nearfab.accelerator.parts.arithmetic import Term, delay, resized, shape_of
from nearfab.core.integer import Span
from nearfab.toolchain.families.fabric import DSP_OPERAND, Fabric

Operands = list[tuple[Value, Value]]
"""The value and the weight of each product in one DSP."""

DSP_PORT_BITS = 18
DSP_TRAVEL = 1
"""Cycles each way to a wide DSP. With all of them in use, some lie across the chip."""
_LATENCY = 2
WIDE_LATENCY = _LATENCY + 2 * DSP_TRAVEL


def dual_products(m: Module, fabric: Fabric, pairs: Operands, product: Span) -> list[Term]:
    """In a DSP that is two 8x8 multipliers."""
    assert fabric.dual_multiplier
    values, weights = (Cat(resized(pair[side], 8) for pair in pairs) for side in (0, 1))
    products = fabric.dual_multiplier(m, values, weights, pairs[0][0].shape().signed)
    halves = (products.word_select(half, 16) for half in range(len(pairs)))
    return [Term(within(m, half, product), product, _LATENCY) for half in halves]


def wide_product(m: Module, value: Value, weight: Value, bits: int) -> tuple[Value, int]:
    """In an inferred DSP: the product, and the cycles that it takes."""
    beside = Signal(signed(bits), reset_less=True)
    m.d.sync += beside.eq(_operand(m, value) * _operand(m, weight))
    return delay(m, beside, DSP_TRAVEL), WIDE_LATENCY


def within(m: Module, bits: Value, span: Span) -> Signal:
    """The low bits that hold a value known to lie in `span`."""
    value = Signal(shape_of(span))
    m.d.comb += value.eq(bits)
    return value


def _operand(m: Module, value: Value) -> Signal:
    held = Signal(value.shape(), reset_less=True, attrs={DSP_OPERAND: 1})
    m.d.sync += held.eq(delay(m, value, DSP_TRAVEL))
    return held
