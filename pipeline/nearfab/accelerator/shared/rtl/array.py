"""The multipliers: one word of values times one row of weights, summed for each unit."""

from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed

from nearfab.accelerator.parts.arithmetic import Term, add_up, aligned, register, times
from nearfab.accelerator.parts.dsps import dual_products, wide_product, within
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core.integer import Span


def row_sums(
    m: Module, spec: EngineSpec, values: list[Value], weights: list[list[Value]], is_gated: Value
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
        for unit, row in enumerate(weights[spec.dsp_units :], spec.dsp_units):
            terms = [term for pair in zip(values, row, strict=True) for term in soft.rows(m, *pair)]
            if unit < spec.gate_units:
                terms += _shortfall(m, row[unit % spec.lanes], spec.widths.value_bits, is_gated)
            sums.append(add_up(m, terms + correction))
    return aligned(m, sums)


def _shortfall(m: Module, weight: Value, value_bits: int, is_gated: Value) -> list[Term]:
    """`LogicMultiplier.shortfall` in logic. A gate's is unknown, so no bias can make up for it."""
    *lower, top = (weight[place : place + 2] for place in range(0, len(weight), 2))
    negative_digits = Cat(*(Cat(field == 0, 0) for field in lower), top == 3, top == 2)
    counted = negative_digits & is_gated.replicate(len(weight))
    term = Term(register(m, counted), Span(0, (1 << len(weight)) - 1), time=1)
    return times(term, 1 - (1 << value_bits))


def gated(
    m: Module,
    spec: EngineSpec,
    values: list[Value],
    weights: list[list[Value]],
    valid: Value,
    is_gate: Value,
) -> tuple[list[list[Value]], Value]:
    """The weights, ANDed with the last row's values if that read a gate, and whether it did."""
    is_gated = Signal()
    gates = [Signal(signed(len(value)), init=-1, name="gate") for value in values]
    with m.If(valid):
        m.d.sync += is_gated.eq(is_gate)
        for gate, value in zip(gates, values, strict=True):
            m.d.sync += gate.eq(Mux(is_gate, Cat(value[:-1], ~value[-1]), -1))
    return [
        [
            weight & gates[lane] if spec.gated[lane, unit] else weight
            for lane, weight in enumerate(row)
        ]
        for unit, row in enumerate(weights)
    ], is_gated


def accumulate(m: Module, bits: int, sums: list[Value], valid: Value, ends: Value) -> list[Value]:
    """The totals are there for one cycle, after the row that `ends` them. They may wrap."""
    first = Signal(init=1)
    totals = [Signal(signed(bits), reset_less=True, name="total") for _ in sums]
    with m.If(valid):
        m.d.sync += first.eq(ends)
        for total, addend in zip(totals, sums, strict=True):
            m.d.sync += total.eq(Mux(first, addend, total + addend))
    return [*totals]
