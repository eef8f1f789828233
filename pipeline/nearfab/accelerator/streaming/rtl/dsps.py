"""As many products as one DSP holds."""

from amaranth.hdl import Module

from nearfab.accelerator.parts.arithmetic import Term, register
from nearfab.accelerator.parts.dsps import Operands, dual_products, wide_product, within
from nearfab.accelerator.streaming.nodes import Multiply
from nearfab.core.integer import Span


def dsp_products(m: Module, node: Multiply, pairs: Operands) -> list[Term]:
    if node.fabric.dual_multiplier:
        return dual_products(m, node.fabric, pairs, node.product)
    return _packed(m, node, pairs)


def _packed(m: Module, node: Multiply, pairs: Operands) -> list[Term]:
    """One inferred multiplier, for one value and as many weights as its operand holds."""
    gap = node.packed_bits
    shifted = [weight.shift_left(at * gap) for at, (_, weight) in enumerate(pairs)]
    spans = (node.conv.weight_span * (1 << at * gap) for at in range(len(pairs)))
    value, weights = pairs[0][0], within(m, sum(shifted[1:], shifted[0]), sum(spans, Span(0, 0)))
    products, time = wide_product(m, value, weights, gap * len(pairs))
    terms = [Term(within(m, products, node.product), node.product, time)]
    for at in range(gap, len(products), gap):
        # A negative product below has borrowed one from this one.
        repaid = products[at : at + gap].as_signed() + products[at - 1]
        terms.append(Term(register(m, repaid, node.product), node.product, time + 1))
    return terms
