"""What the engine costs in logic. `python -m benchmarks.shared.scale` compares it with a build."""

from nearfab.accelerator.parts.logic import Logic, adder, select, tree
from nearfab.accelerator.shared.spec import EngineSpec


def engine_luts(spec: EngineSpec) -> int:
    return round((_array(spec) + _finisher(spec) + _control(spec)).luts(spec.fabric))


def _array(spec: EngineSpec) -> Logic:
    widths, lanes = spec.widths, spec.lanes
    product, soft = widths.value_bits + widths.weight_bits, spec.units - spec.dsp_units
    in_logic = widths.in_logic.sum_logic(lanes)
    offset = widths.in_logic.correction_logic(lanes) * (soft > 0)
    in_dsps = tree(lanes, product) + Logic(registers=2 * (product + 2) * (soft > 0))
    sums = adder(widths.sum_bits) + Logic(widths.sum_bits * (2 - spec.fabric.registers_take_luts))
    gates = Logic(
        ((widths.value_bits + 1) * lanes + 20) * widths.has_gates
        + widths.weight_bits * spec.gate_units
    )
    gates += tree(3, product) * max(spec.gate_units - spec.dsp_units, 0)
    return in_logic * soft + offset + in_dsps * spec.dsp_units + sums * spec.units + gates


def _finisher(spec: EngineSpec) -> Logic:
    widths = spec.widths
    total = widths.sum_bits + widths.guard_bits
    scaler = Logic(widths.sum_bits + total) + adder(total)
    clamp = adder(widths.value_bits + 2) * (3 + widths.rounds_to_even) + Logic(
        4 * widths.value_bits
    )
    each = adder(widths.sum_bits) + scaler + Logic(3.5 * total) + clamp
    if spec.lookup_slots:
        choices = spec.lookup_word_bits // widths.value_bits + 1
        each += Logic(
            select(choices) * widths.value_bits, widths.value_bits + 8 * spec.entry["lookup"].width
        )
    return each * spec.finishers + Logic(
        widths.scale_bits + 60, spec.units * widths.value_bits + 40
    )


def _control(spec: EngineSpec) -> Logic:
    word, address = spec.lanes * spec.widths.value_bits, spec.address_bits
    loader = Logic(2 * spec.word_bits + select(spec.diagonal_planes) * spec.units + 100)
    loader += Logic(select(spec.dense_planes) * spec.multipliers + 45 * bool(spec.lookup_slots))
    addresses = adder(address) * 4 + Logic(7 * address)
    sequencer = Logic(100, spec.descriptor.size + 70, chains=6)
    ports = Logic(2 * word + select(spec.lanes) * spec.widths.value_bits + 30, word)
    banks = 1 if spec.maps_in_spram else spec.fabric.tiling(word, spec.map_words, True).banks
    return loader + addresses + sequencer + ports + Logic(select(banks) * word)
