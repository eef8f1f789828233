"""What units cost in LUTs and block RAMs.

The formulas count the adders, multiplexers and registers that `nearfab.rtl` builds.
`python -m benchmarks.firmware planner` compares them with synthesis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from nearfab.core.integer import IntegerConv, signed_digits
from nearfab.core.plan.family import Family
from nearfab.core.plan.units import (
    Buffer,
    Divide,
    Finish,
    Gather,
    Join,
    Multiply,
    Outlet,
    PoolSlide,
    Queue,
    Slide,
    Store,
    Unit,
    levels,
)

_DIGIT_SAMPLE = 256


@dataclass(slots=True)
class Logic:
    gates: float = 0
    """LUTs, each with the register after it."""
    registers: float = 0
    """With no LUT before them."""
    chains: float = 0
    """Carry chains, whose ends take cells of their own."""

    def __add__(self, other: Logic) -> Logic:
        return Logic(
            self.gates + other.gates, self.registers + other.registers, self.chains + other.chains
        )

    def __mul__(self, count: float) -> Logic:
        return Logic(self.gates * count, self.registers * count, self.chains * count)

    def luts(self, family: Family) -> float:
        if family.registers_take_luts:
            return self.gates + self.registers + 0.5 * self.chains
        return self.gates + 3.2 * self.chains


def brams(store: Store, family: Family) -> int:
    return family.tiling(store.width, store.depth, store.writable).blocks


def store_luts(store: Store, family: Family, block: bool) -> float:
    """Infinite where the store cannot be built that way."""
    width, depth = store.width, store.depth
    pointers = Logic()
    if store.shift_register:
        if depth < 3:
            return math.inf if block else Logic(registers=width * depth).luts(family)
        pointers = _counter(depth) + Logic(registers=width + levels(depth))
    if block:
        banks = family.tiling(width, depth, store.writable).banks
        return (pointers + Logic(_select(banks) * width)).luts(family)
    if not store.writable:
        return _logic_rom(width, depth, family)
    if family.lut_ram:
        banks = -(-depth // 16)
        return (pointers + Logic(banks * (-(-width // 4) * 6 + 1) + _select(banks) * width)).luts(
            family
        )
    if store.shift_register:
        return width * depth
    return (width + 1) * depth + width * max(_select(depth), 1)


def unit_luts(unit: Unit, family: Family) -> float:
    """Without its stores."""
    return _logic(unit).luts(family)


def dsp_saving(unit: Multiply) -> float:
    """LUTs saved by each DSP."""
    if not (dsps := unit.most_dsps):
        return 0
    return (_products(unit, 0).luts(unit.family) - _products(unit, dsps).luts(unit.family)) / dsps


def _select(choices: float) -> float:
    """LUTs for one bit of a multiplexer."""
    return math.ceil((choices - 1) * 2 / 3)


def _logic_rom(width: int, depth: int, family: Family) -> float:
    if depth > family.deepest_logic_rom:
        return math.inf
    if depth <= 16:
        # A shallow table has few different columns, and synthesis builds each only once.
        return -(2**depth) * math.expm1(-width / 2**depth)
    return width * depth / (10 if family.registers_take_luts else 13)


@cache
def _adder(bits: float) -> Logic:
    return Logic(bits, chains=1)


@cache
def _counter(count: int) -> Logic:
    bits = levels(count)
    return Logic(1.5 * bits + 2, chains=bits > 2) if count > 1 else Logic()


@cache
def _tree(terms: int, bits: float) -> Logic:
    """Each level's sums are a bit wider, and an odd term waits in a register."""
    if terms <= 1:
        return Logic()
    level = _adder(bits + 1) * (terms // 2) + Logic(registers=terms % 2 * bits)
    return level + _tree(-(-terms // 2), bits + 1)


def _logic(unit: Unit) -> Logic:
    lanes, bits = unit.takes.lanes, unit.takes.span.bits
    match unit:
        case Multiply():
            return _multiply(unit)
        case Gather():
            return _counter(unit.lanes // lanes) + Logic(1, unit.gives.bits)
        case Buffer():
            return _buffer(unit)
        case Queue():
            return _adder(levels(unit.store.depth) + 1) * 4
        case PoolSlide():
            width = unit.gives.span.bits
            step = _adder(width) if unit.summing else _adder(width) + Logic(2 * width)
            steps = unit.kernel - 1 if unit.overlaps else 1
            return _counter(unit.length) + _counter(unit.words) + Logic(5) + step * steps * lanes
        case Slide():
            return _counter(unit.length) + _counter(unit.words) + Logic(3)
        case Divide():
            digits = len(signed_digits(unit.pool.multiplier))
            return _tree(digits + 1, bits + unit.pool.drop / 3) * lanes
        case Finish():
            if unit.gives == unit.takes and not unit.tail.shift and not unit.leaks:
                return Logic()
            width = unit.gives.span.bits
            clamp = Logic(width + max(bits - unit.tail.shift - width, 0) / 3 + 2)
            rounding = _adder(bits - unit.tail.shift) * unit.tail.rounds_to_even
            digits = len(signed_digits(unit.tail.negative_gain))
            leak = (_tree(digits, bits) + Logic(bits)) * unit.leaks
            return (clamp + rounding + leak) * lanes
        case Join():
            addends = len(unit.addends)
            return (_tree(addends, bits) + Logic(registers=addends * bits)) * lanes
        case Outlet():
            return _counter(unit.classes) + _counter(lanes) + Logic(4 + _select(lanes) * bits)
    raise NotImplementedError(type(unit).__name__)


def _buffer(buffer: Buffer) -> Logic:
    loops = (
        *(buffer.row_words, buffer.size[0], *buffer.window.kernel, *buffer.positions),
        *(buffer.words // buffer.blocks, buffer.blocks, buffer.repeats),
    )
    address = levels(buffer.store.depth)
    pointers = _adder(address + 1) * 4 + Logic(2.5 * address + 16) + _adder(5)
    padding = Logic(buffer.takes.bits + 10) * (buffer.pads_axis(0) or buffer.pads_axis(1))
    return sum(map(_counter, loops), pointers + padding)


def _multiply(unit: Multiply) -> Logic:
    conv = unit.conv
    sums, totals = conv.sums.signed_bits, conv.tail.total.bits
    products = _constant_products(unit) if unit.unrolled else _products(unit, unit.dsps)
    inputs = Logic(registers=unit.takes.bits * unit.rom_latency + 2 * unit.sum_latency)
    counters = _counter(unit.steps) + _counter(unit.weight_store.depth)
    counters += _counter(unit.bias_store.depth) * 2
    accumulate = _adder(sums) * (unit.steps > 1)
    if not unit.family.registers_take_luts:
        accumulate += Logic(sums) * (unit.steps > 1)
    serialise = Logic(sums + 1) * (unit.outputs > unit.lanes)
    shift = Logic(_select(conv.distinct_shifts) * totals) * (unit.bias_store.depth > 1)
    return (
        products
        + inputs
        + counters
        + (accumulate + serialise) * unit.outputs
        + (shift + _adder(totals)) * unit.lanes
    )


def _products(unit: Multiply, dsps: int) -> Logic:
    bits, product = unit.takes.span.bits, unit.product.signed_bits
    hard = unit.multipliers * dsps / unit.most_dsps if dsps else 0
    soft = unit.multipliers - hard
    digits = -(-unit.weight_bits // 2)
    # Adders are linear in their terms, so a mixed engine costs its share of each pure one.
    in_dsps = _tree(unit.taps, product) * unit.outputs
    if not unit.family.split_dsp and unit.products_per_dsp > 1:
        in_dsps += (_adder(product) + _adder(unit.weight_bits + 1)) * (
            unit.multipliers - unit.most_dsps
        )
    rows = Logic(bits + 2) * unit.taps + _tree(unit.taps, bits + 2)
    joined = _tree(digits + (digits > 1), bits + 2 + levels(unit.taps) + digits)
    in_logic = (rows * digits + joined) * unit.outputs
    if digits > 1 and soft:
        taps = math.ceil(soft / unit.outputs)
        offsets = (_tree(taps, bits) + _tree(digits - 1, bits + levels(taps) + 1)) * unit.groups
    else:
        offsets = Logic()
    return (in_dsps * hard + in_logic * soft) * (1 / unit.multipliers) + offsets


def _constant_products(unit: Multiply) -> Logic:
    bits = unit.takes.span.bits
    terms = _digits_per_weight(unit.conv, unit.digit_width) * unit.taps
    multiples = _adder(bits + 3) * (unit.takes.lanes * min(unit.weight_bits - 2, 3))
    shared = unit.digit_width > 2
    return _tree(round(terms), bits + 1 + 2 * shared) * unit.outputs + multiples * shared


def _digits_per_weight(conv: IntegerConv, width: int) -> float:
    sample = conv.weights.ravel()[:: -(-conv.weights.size // _DIGIT_SAMPLE)]
    return float(np.mean([len(signed_digits(int(weight), width)) for weight in sample]))
