"""What nodes cost in LUTs and block RAMs.

The formulas count the adders, multiplexers and registers that `rtl` builds.
`python -m benchmarks.firmware planner` compares them with synthesis.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from nearfab.accelerator.parts.arithmetic import levels
from nearfab.accelerator.parts.logic import Logic, adder, select, tree
from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.accelerator.streaming.nodes import (
    Buffer,
    Divide,
    Finish,
    Gather,
    Join,
    LookUp,
    Merge,
    Node,
    Outlet,
    PoolSlide,
    PoolTiles,
    Queue,
    Scale,
    Slide,
    Store,
)
from nearfab.core.integer import IntegerConv, signed_digits
from nearfab.toolchain.families.fabric import Fabric

_DIGIT_SAMPLE = 256


def brams(store: Store, fabric: Fabric) -> int:
    return fabric.tiling(store.width, store.depth, store.writable).blocks


def store_luts(store: Store, fabric: Fabric, block: bool) -> float:
    """Infinite where the store cannot be built that way."""
    width, depth = store.width, store.depth
    pointers = Logic()
    if store.shift_register:
        if depth < 3:
            return math.inf if block else Logic(registers=width * depth).luts(fabric)
        pointers = _counter(depth) + Logic(registers=width + levels(depth))
    if block:
        banks = fabric.tiling(width, depth, store.writable).banks
        return (pointers + Logic(select(banks) * width)).luts(fabric)
    if not store.writable:
        return _logic_rom(width, depth, fabric)
    if fabric.lut_ram:
        banks = -(-depth // 16)
        return (pointers + Logic(banks * (-(-width // 4) * 6 + 1) + select(banks) * width)).luts(
            fabric
        )
    if store.shift_register:
        return width * depth
    return (width + 1) * depth + width * max(select(depth), 1)


def node_luts(node: Node, fabric: Fabric) -> float:
    """Without its stores."""
    return _logic(node).luts(fabric)


def dsp_steps(node: Multiply) -> list[tuple[int, float]]:
    """Batches of DSPs that the node can use, the best first: how many, and the LUTs each saves."""
    most, paired = node.dsps_for_taps(node.taps), node.dsps_for_pairs(node.most_pairs)
    if not most:
        return []
    none, plain = (_products(node, dsps, 0).luts(node.fabric) for dsps in (0, most))
    if paired:
        between = _products(node, paired, node.most_pairs).luts(node.fabric)
        steps = [(paired, (none - between) / paired)]
        steps.append((most - paired, (between - plain) / (most - paired)))
        if steps[0][1] > steps[1][1]:
            return steps
    return [(most, (none - plain) / most)]


def best_pairs(node: Multiply) -> int:
    """The number of pairs that makes the most of the node's DSPs."""
    allowed = (n for n in range(node.most_pairs + 1) if node.dsps_for_pairs(n) <= node.dsps)
    return min(allowed, key=lambda pairs: _products(node, node.dsps, pairs).luts(node.fabric))


def _logic_rom(width: int, depth: int, fabric: Fabric) -> float:
    if depth > fabric.deepest_logic_rom:
        return math.inf
    if depth <= 16:
        # A shallow table has few different columns, and synthesis builds each only once.
        return -(2**depth) * math.expm1(-width / 2**depth)
    return width * depth / (10 if fabric.registers_take_luts else 13)


@cache
def _counter(count: int) -> Logic:
    bits = levels(count)
    return Logic(1.5 * bits + 2, chains=bits > 2) if count > 1 else Logic()


def _logic(node: Node) -> Logic:
    lanes, bits = node.takes.lanes, node.takes.span.bits
    match node:
        case Multiply():
            return _multiply(node)
        case Gather():
            return _counter(node.lanes // lanes) + Logic(1, node.gives.bits)
        case Buffer():
            return _buffer(node)
        case Queue():
            return adder(levels(node.store.depth) + 1) * 3 + Logic(5)
        case PoolSlide():
            width = node.gives.span.bits
            step = adder(width) if node.summing else adder(width) + Logic(2 * width)
            steps = node.kernel - 1 if node.overlaps else 1
            return _counter(node.length) + _counter(node.words) + Logic(5) + step * steps * lanes
        case PoolTiles():
            width, loops = node.gives.span.bits, (node.words, node.columns, *node.kernel)
            step = adder(width) + Logic(width * (1 if node.summing else 2))
            return sum(map(_counter, loops), Logic(6, levels(node.store.depth))) + step * lanes
        case Slide():
            return _counter(node.length) + _counter(node.words) + Logic(3)
        case Divide():
            return _divide(node)
        case LookUp():
            words = node.choices.shape[1]
            choice_bits = sum(levels(store.depth) - bits for store in node.tables)
            choosing = _counter(words) + Logic(choice_bits * -(-words // 12))
            return choosing * (choice_bits > 0) + Logic(registers=node.gives.bits)
        case Finish():
            if node.gives == node.takes and not node.tail.shift and not node.leaks:
                return Logic()
            width = node.gives.span.bits
            clamp = Logic(width + max(bits - node.tail.shift - width, 0) / 3 + 2)
            rounding = adder(bits - node.tail.shift) * node.tail.rounds_to_even
            digits = len(signed_digits(node.tail.negative_gain))
            leak = (tree(digits, bits) + Logic(bits)) * node.leaks
            return (clamp + rounding + leak) * lanes
        case Join():
            addends = len(node.sources)
            return (tree(addends, bits) + Logic(registers=addends * bits)) * lanes
        case Scale():
            wide, rows = (word.span.bits for word in node.sources)
            return (Logic(wide * rows, wide + rows) + tree(rows, wide + rows / 3)) * lanes
        case Merge():
            choices = sum(word.lanes // lanes for word in node.sources)
            words = node.cycles // node.pixels
            tracks = Logic((choices + 2 * len(node.sources)) * -(-words // 12))
            return _counter(words) + tracks + Logic(-(-choices * 2 // 3) * node.takes.bits)
        case Outlet():
            choices = node.sources[0].lanes
            return _counter(node.cycles) + _counter(choices) + Logic(4 + select(choices) * bits)
    raise NotImplementedError(type(node).__name__)


def _divide(node: Divide) -> Logic:
    bits = node.takes.span.bits + node.pool.drop / 3
    each = sum((tree(len(signed_digits(factor)) + 1, bits) for factor in node.distinct), Logic())
    if len(node.distinct) == 1:
        return each * node.takes.lanes
    counters = sum(map(_counter, (node.words, *node.multipliers.shape)), Logic(12))
    return counters + (each + Logic(len(node.distinct) * node.gives.span.bits)) * node.takes.lanes


def _buffer(buffer: Buffer) -> Logic:
    loops = (
        *(buffer.words, *buffer.size, *buffer.window.kernel, *buffer.positions),
        *(buffer.words // buffer.blocks, buffer.blocks, buffer.repeats),
    )
    address = levels(buffer.store.depth)
    pointers = adder(address + 1) * 3 + Logic(2 * address + 16) + adder(8)
    padding = Logic(buffer.takes.bits + 10) * (buffer.pads_axis(0) or buffer.pads_axis(1))
    return sum(map(_counter, loops), pointers + padding)


def _multiply(node: Multiply) -> Logic:
    conv = node.conv
    sums, totals = conv.sums.signed_bits, conv.tail.total.bits
    products = _constant_products(node) if node.unrolled else _products(node, node.dsps, node.pairs)
    inputs = Logic(
        registers=node.takes.bits * max(node.rom_latency, node.unrolled) + 2 * node.sum_latency
    )
    counters = _counter(node.steps) + _counter(node.weight_store.depth)
    counters += _counter(node.bias_store.depth) * 2
    accumulate = adder(sums) * (node.steps > 1)
    if not node.fabric.registers_take_luts:
        accumulate += Logic(sums) * (node.steps > 1)
    serialise = Logic(sums + 1) * (node.outputs > node.lanes)
    shift = Logic(select(conv.distinct_shifts) * totals) * (node.bias_store.depth > 1)
    return (
        products
        + inputs
        + counters
        + (accumulate + serialise) * node.outputs
        + (shift + adder(totals)) * node.lanes
    )


def _products(node: Multiply, dsps: int, pairs: int) -> Logic:
    product = node.product.signed_bits
    single = node.taps - 2 * pairs
    most = node.dsps_for_taps(single)
    hard = single * min((dsps - node.dsps_for_pairs(pairs)) / most, 1) if most else 0
    soft = single - hard
    # Adders are linear in their terms, so a mixed engine costs its share of each pure one.
    in_dsps = tree(node.taps, product, node.chained) * node.outputs
    if not node.fabric.dual_multiplier and node.products_per_dsp > 1:
        in_dsps += (adder(product) + adder(node.weight_bits + 1)) * (
            node.multipliers - node.dsps_for_taps(node.taps)
        )
    in_logic = node.in_logic.sum_logic(node.taps) * node.outputs
    total = (in_dsps * hard + in_logic * soft) * (1 / node.taps)
    total += node.in_logic.correction_logic(math.ceil(soft)) * node.groups
    if pairs:
        crossed = (node.crossed * node.crossed).bits
        each = adder(node.crossed.bits) * 2 * pairs + tree(pairs + 1, crossed, node.chained)
        total += each * node.outputs + tree(pairs, crossed) * node.groups
    return total


def _constant_products(node: Multiply) -> Logic:
    bits = node.takes.span.bits
    terms = _digits_per_weight(node.conv, node.digit_width) * node.taps
    multiples = adder(bits + 3) * (node.takes.lanes * min(node.weight_bits - 2, 3))
    shared = node.digit_width > 2
    return (
        tree(round(terms), bits + 1 + 2 * shared, node.chained) * node.outputs + multiples * shared
    )


def _digits_per_weight(conv: IntegerConv, width: int) -> float:
    sample = conv.weights.ravel()[:: -(-conv.weights.size // _DIGIT_SAMPLE)]
    return float(np.mean([len(signed_digits(int(weight), width)) for weight in sample]))
