"""The multipliers: one word of values times one row of weights, summed for each unit."""

from amaranth.hdl import Module, Mux, Signal, Value, signed

from nearfab.accelerator.parts.arithmetic import Term, add_up, aligned, times
from nearfab.accelerator.parts.dsps import dual_products, wide_product, within
from nearfab.accelerator.parts.products import digit_offset, partial_products
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core.integer import Span


def row_sums(
    m: Module, spec: EngineSpec, values: list[Value], weights: list[list[Value]]
) -> tuple[list[Value], int]:
    """`weights` are by unit and lane. Returns each unit's sum, and the cycles that they take."""
    widths = spec.widths
    span = Span(0, (1 << widths.value_bits) - 1)
    product = span * Span(-1 << widths.weight_bits - 1, (1 << widths.weight_bits - 1) - 1)

    def in_dsps(pairs: list[tuple[Value, Value]]) -> list[Term]:
        if spec.fabric.dual_multiplier:
            twos = (pairs[at : at + 2] for at in range(0, len(pairs), 2))
            return [term for two in twos for term in dual_products(m, spec.fabric, two, product)]
        wide = (wide_product(m, *pair, product.signed_bits) for pair in pairs)
        return [Term(within(m, bits, product), product, time) for bits, time in wide]

    sums = [
        add_up(m, in_dsps(list(zip(values, row, strict=True)))) for row in weights[: spec.dsp_units]
    ]
    if spec.dsp_units < spec.units:
        total = add_up(m, (Term(value, span) for value in values))
        offset = add_up(m, times(total, digit_offset(widths.weight_bits)))
        for row in weights[spec.dsp_units :]:
            pairs = zip(values, row, strict=True)
            terms = [term for pair in pairs for term in partial_products(m, span, *pair)]
            sums.append(add_up(m, [*terms, offset]))
    return aligned(m, sums)


def accumulate(m: Module, bits: int, sums: list[Value], valid: Value, ends: Value) -> list[Value]:
    """The totals are there for one cycle, after the row that `ends` them. They may wrap."""
    first = Signal(init=1)
    totals = [Signal(signed(bits), reset_less=True, name="total") for _ in sums]
    with m.If(valid):
        m.d.sync += first.eq(ends)
        for total, addend in zip(totals, sums, strict=True):
            m.d.sync += total.eq(Mux(first, addend, total + addend))
    return [*totals]
