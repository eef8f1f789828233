"""Every way to multiply: in DSPs, in logic, and by constants.

Each function takes `values`, indexed by group and tap, and gives for each output unit the terms
that add up to its products.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import islice, product

import numpy as np
from amaranth.hdl import Module, Value

from nearfab.accelerator.parts.arithmetic import Term, add_up, times
from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.accelerator.streaming.rtl.dsps import crosswise, dsp_products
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


def _dsp_places(node: Multiply) -> list[list[Place]]:
    """The multipliers in each DSP. Whole taps fill first, so that the rest have taps in common."""
    dsps = node.dsps - node.dsps_for_pairs(node.pairs)
    if not dsps:
        return []
    places = list(product(range(2 * node.pairs, node.taps), range(node.outputs)))
    # Products in a wide DSP share their value, so they come from one tap of one group.
    run = len(places) if node.fabric.dual_multiplier else node.outputs // node.groups
    bundles = (
        places[start + at : start + min(at + node.products_per_dsp, run)]
        for start in range(0, len(places), run)
        for at in range(0, run, node.products_per_dsp)
    )
    return list(islice(bundles, dsps))


def _in_logic(node: Multiply) -> np.ndarray:
    """By tap and output: whether no DSP has that multiplier."""
    soft = np.ones((node.taps, node.outputs), bool)
    soft[: 2 * node.pairs] = False
    for bundle in _dsp_places(node):
        soft[tuple(np.transpose(bundle))] = False
    return soft


def missing(node: Multiply, weights: Integers) -> Integers:
    """By fold and output: what `by_table` leaves to the bias. `weights` are by fold, step, tap
    and output."""
    paired = weights[:, :, : 2 * node.pairs]
    short = node.in_logic.shortfall(weights) * _in_logic(node)
    return short.sum(axis=(1, 2)) - (paired[:, :, ::2] * paired[:, :, 1::2]).sum(axis=(1, 2))


def by_table(m: Module, node: Multiply, values: list[list[Value]], row: Value) -> Terms:
    """`row` holds this cycle's weights. The terms add up to `missing` less than the products."""

    def operands(place: Place) -> tuple[Value, Value]:
        tap, output = place
        weight = row.word_select(tap * node.outputs + output, node.weight_bits).as_signed()
        return values[_group(node, output)][tap], weight

    terms = _by_pairs(m, node, values, operands)
    for bundle in _dsp_places(node):
        products = dsp_products(m, node, [operands(place) for place in bundle])
        for (_, output), term in zip(bundle, products, strict=True):
            terms[output].append(term)

    @cache
    def correction(group: int, taps: tuple[int, ...]) -> list[Term]:
        return node.in_logic.correction(m, [values[group][tap] for tap in taps])

    for output, soft in enumerate(_in_logic(node).T):
        taps = tuple(np.flatnonzero(soft).tolist())
        for tap in taps:
            terms[output] += node.in_logic.rows(m, *operands((tap, output)))
        terms[output] += correction(_group(node, output), taps)
    return terms


def _by_pairs(
    m: Module,
    node: Multiply,
    values: list[list[Value]],
    operands: Callable[[Place], tuple[Value, Value]],
) -> Terms:
    if not node.pairs:
        return [[] for _ in range(node.outputs)]
    firsts = range(0, 2 * node.pairs, 2)
    crossed = []
    for output, tap in product(range(node.outputs), firsts):
        (x0, w0), (x1, w1) = operands((tap, output)), operands((tap + 1, output))
        crossed.append((x0 + w1, x1 + w0))
    crossed += [(group[tap], group[tap + 1]) for group in values for tap in firsts]
    found = crosswise(m, node, crossed)
    terms = [found[at : at + node.pairs] for at in range(0, len(found), node.pairs)]
    shared = [replace(add_up(m, each), negative=True) for each in terms[node.outputs :]]
    return [[*terms[output], shared[_group(node, output)]] for output in range(node.outputs)]


def _group(node: Multiply, output: int) -> int:
    return output // (node.outputs // node.groups)
