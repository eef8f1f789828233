"""The multipliers: one word of values times one row of weights, summed for each unit."""

from amaranth.hdl import Module, Mux, Signal, Value, signed

from nearfab.accelerator.parts.arithmetic import Term, add_up, aligned
from nearfab.accelerator.parts.dsps import dual_products, wide_product, within
from nearfab.accelerator.shared.spec import EngineSpec


def row_sums(
    m: Module, spec: EngineSpec, values: list[Value], weights: list[list[Value]]
) -> tuple[list[Value], int]:
    """`weights` are by unit and lane. Returns each unit's sum, and the cycles that they take."""
    soft = spec.widths.in_logic
    product = soft.values * soft.weights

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
        correction = soft.correction(m, values)
        for row in weights[spec.dsp_units :]:
            terms = [term for pair in zip(values, row, strict=True) for term in soft.rows(m, *pair)]
            sums.append(add_up(m, terms + correction))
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
