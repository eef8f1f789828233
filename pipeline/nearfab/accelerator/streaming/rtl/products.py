"""Every way to multiply: in DSPs, in logic, and by constants.

Each function takes `values`, indexed by group and tap, and gives for each output unit the terms
that add up to its products.
"""

from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
from amaranth.hdl import Module, Value

from nearfab.accelerator.parts.arithmetic import Term, add_up, times
from nearfab.accelerator.parts.products import digit_offset, partial_products
from nearfab.accelerator.streaming.nodes import Multiply
from nearfab.accelerator.streaming.rtl.dsps import dsp_products
from nearfab.core.integer import Integers, signed_digits

Terms = list[list[Term]]
Place = tuple[int, int]
"""A multiplier's tap and output."""


def by_constants(m: Module, node: Multiply, values: list[list[Value]], weights: Integers) -> Terms:
    """`weights` is indexed by tap and output. Zeros cost nothing."""

    @cache
    def multiple(group: int, tap: int, factor: int) -> Term:
        return add_up(m, times(Term(values[group][tap], node.takes.span), factor))

    terms: Terms = [[] for _ in range(node.outputs)]
    for (tap, output), weight in np.ndenumerate(weights):
        for digit, place in signed_digits(int(weight), node.digit_width):
            shared = multiple(_group(node, output), tap, abs(digit))
            terms[output].append(replace(shared, shift=place, negative=digit < 0))
    return terms


def dsp_places(node: Multiply) -> list[list[Place]]:
    """The multipliers in each DSP. Whole taps fill first, so that the rest have taps in common."""
    if not node.dsps:
        return []
    places = list(np.ndindex(node.taps, node.outputs))
    # Products in a wide DSP share their value, so they come from one tap of one group.
    run = len(places) if node.fabric.dual_multiplier else node.outputs // node.groups
    bundles = (
        places[start + at : start + min(at + node.products_per_dsp, run)]
        for start in range(0, len(places), run)
        for at in range(0, run, node.products_per_dsp)
    )
    return list(islice(bundles, node.dsps))  # type: ignore[arg-type]


def in_logic(node: Multiply) -> np.ndarray:
    """By tap and output: whether no DSP has that multiplier."""
    soft = np.ones((node.taps, node.outputs), bool)
    for bundle in dsp_places(node):
        soft[tuple(np.transpose(bundle))] = False
    return soft


def by_table(m: Module, node: Multiply, values: list[list[Value]], row: Value) -> Terms:
    """`row` holds this cycle's weights. The terms add up to `shortfall` less than the products."""

    def operands(place: Place) -> tuple[Value, Value]:
        tap, output = place
        weight = row.word_select(tap * node.outputs + output, node.weight_bits).as_signed()
        return values[_group(node, output)][tap], weight

    terms: Terms = [[] for _ in range(node.outputs)]
    for bundle in dsp_places(node):
        products = dsp_products(m, node, [operands(place) for place in bundle])
        for (_, output), product in zip(bundle, products, strict=True):
            terms[output].append(product)

    @cache
    def offset(group: int, taps: tuple[int, ...]) -> Term:
        total = add_up(m, (Term(values[group][tap], node.takes.span) for tap in taps))
        return add_up(m, times(total, digit_offset(node.weight_bits)))

    for output, soft in enumerate(in_logic(node).T):
        taps = tuple(np.flatnonzero(soft).tolist())
        for tap in taps:
            terms[output] += partial_products(m, node.takes.span, *operands((tap, output)))
        if taps and digit_offset(node.weight_bits):
            terms[output].append(offset(_group(node, output), taps))
    return terms


def _group(node: Multiply, output: int) -> int:
    return output // (node.outputs // node.groups)
