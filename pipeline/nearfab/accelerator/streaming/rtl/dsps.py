"""As many products as one DSP holds."""

from dataclasses import replace

from amaranth.hdl import Module

from nearfab.accelerator.parts.arithmetic import Term, register
from nearfab.accelerator.parts.dsps import Operands, dual_products, wide_product, within
from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.core.integer import Span


def dsp_products(m: Module, node: Multiply, pairs: Operands) -> list[Term]:
    if node.fabric.dual_multiplier:
        return dual_products(m, node.fabric, pairs, node.product)
    return _packed(m, node, pairs)


def crosswise(m: Module, node: Multiply, operands: Operands) -> list[Term]:
    """The product of each pair of operands, each a value plus a weight.

    Winograd's inner product gets two products from one multiplier:
    (x0 + w1)(x1 + w0) = x0 w0 + x1 w1 + x0 x1 + w0 w1. All units that read the values share the
    third term, and the fourth is a constant.
    """
    span, product = node.crossed, node.crossed * node.crossed
    if not node.fabric.dual_multiplier:
        sums = ([within(m, side, span) for side in pair] for pair in operands)
        wide = (wide_product(m, left, right, product.signed_bits) for left, right in sums)
        return [Term(within(m, value, product), product, time) for value, time in wide]
    held: Operands = [
        (register(m, left, span), register(m, right, span)) for left, right in operands
    ]
    return [
        replace(term, time=term.time + 1)
        for at in range(0, len(held), 2)
        for term in dual_products(m, node.fabric, held[at : at + 2], product)
    ]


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
