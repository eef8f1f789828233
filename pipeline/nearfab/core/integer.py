"""A quantized network as integers and shifts, with the exact range of every value."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import assert_never

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearfab.core.errors import BadInput
from nearfab.core.functions import Lookup
from nearfab.core.network import (
    INPUT,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    Table,
)

Integers = NDArray[np.int64]

MAX_WEIGHT_BITS = 16
MAX_SLOPE_BITS = 16
MAX_TOTAL_BITS = 52
"""Totals stay exact in float64, which the reference computes in."""
MAX_TABLE_INPUT_BITS = 12
MAX_TABLE_OUTPUT_BITS = 24
"""A model's file stores a table's results as float32."""
_ANY_EXPONENT = 1 << 20
"""Zero lies on every grid."""


@dataclass(frozen=True)
class Span:
    """The integers from `low` to `high`."""

    low: int
    high: int

    @property
    def signed(self) -> bool:
        return self.low < 0

    @cached_property
    def bits(self) -> int:
        return max(self.signed_bits - (not self.signed), 1)

    @cached_property
    def signed_bits(self) -> int:
        return max(self.high, -self.low - 1, 0).bit_length() + 1

    @staticmethod
    def around(values: ArrayLike) -> Span:
        """The span of `values` and zero."""
        return Span(int(np.min(values, initial=0)), int(np.max(values, initial=0)))

    def __add__(self, other: Span) -> Span:
        return Span(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Span | int) -> Span:
        factors = (other.low, other.high) if isinstance(other, Span) else (other,)
        corners = [end * factor for end in (self.low, self.high) for factor in factors]
        return Span(min(corners), max(corners))


@dataclass(frozen=True)
class Grid:
    """The values of a map: integers in `span`, which includes zero, times 2**exponent."""

    span: Span
    exponent: int


@dataclass(frozen=True)
class Tail:
    """Activation and rounding. In order: multiply a negative total by `negative_gain` and any other
    by `positive_gain`, divide by 2**shift, round, and clamp to `result`."""

    total: Span
    negative_gain: int
    positive_gain: int
    shift: int
    rounds_to_even: bool
    result: Grid


@dataclass(frozen=True, eq=False)
class BaseIntegerLayer:
    layer: Layer
    inputs: tuple[Grid, ...]
    tail: Tail


@dataclass(frozen=True, eq=False)
class IntegerConv(BaseIntegerLayer):
    """total = (sum of weights x inputs << shifts[unit]) + bias[unit]"""

    layer: Conv
    weights: Integers
    shifts: Integers
    bias: Integers
    sums: Span
    """Holds every partial sum of products."""

    @cached_property
    def weight_span(self) -> Span:
        return Span.around(self.weights)

    @cached_property
    def distinct_shifts(self) -> int:
        return len(np.unique(self.shifts))


@dataclass(frozen=True, eq=False)
class IntegerPool(BaseIntegerLayer):
    """total = (the window's maximum or sum x multiplier + offset) >> drop"""

    layer: Pool
    multiplier: int = 1
    offset: int = 0
    drop: int = 0


@dataclass(frozen=True, eq=False)
class IntegerBorderAverage(BaseIntegerLayer):
    """An average that leaves its padding out. `Window.areas` gives the area at each position.

    total = (the window's sum x multiplier(area) + offset) >> drop
    """

    layer: Pool
    one: int
    """The multiplier for an area of one pixel."""
    offset: int
    drop: int

    def multiplier(self, area: int) -> int:
        return -(-self.one // area)


@dataclass(frozen=True, eq=False)
class IntegerAdd(BaseIntegerLayer):
    """total = sum of (input << its shift)"""

    layer: Add
    shifts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class IntegerConcat(BaseIntegerLayer):
    """total = the input that holds the channel << its shift"""

    layer: Concat
    shifts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class IntegerProduct(BaseIntegerLayer):
    """total = first input x second input"""

    layer: Product


@dataclass(frozen=True, eq=False)
class IntegerTable(BaseIntegerLayer):
    """total = tables[choice[channel], input - the lowest input]

    The tables hold activated and rounded results, so the tail changes nothing.
    """

    layer: Table
    tables: Integers
    """Distinct tables x one entry for each integer of the input's span."""
    choice: Integers

    @cached_property
    def by_code(self) -> Integers:
        """The tables with a value's own bits as its address, so negative ones lie at the end."""
        span = self.inputs[0].span
        tables = np.zeros((len(self.tables), 1 << span.bits), np.int64)
        tables[:, np.arange(span.low, span.high + 1)] = self.tables
        return tables

    @property
    def lookup(self) -> Lookup:
        """The whole layer as a function of real values."""
        (source,) = self.inputs
        values = np.ldexp(self.tables, self.tail.result.exponent)
        return Lookup(
            values, self.choice, source.span.low, source.exponent, self.layer.function.name
        )


IntegerLayer = (
    IntegerConv
    | IntegerPool
    | IntegerBorderAverage
    | IntegerAdd
    | IntegerConcat
    | IntegerProduct
    | IntegerTable
)


@dataclass(frozen=True, eq=False)
class IntegerNetwork:
    network: Network
    layers: tuple[IntegerLayer, ...]
    grids: dict[str, Grid]
    """The output of each layer, and of INPUT."""

    @property
    def logits(self) -> Grid:
        return self.layers[-1].tail.result

    @property
    def weight_bytes(self) -> int:
        """The weights packed at each unit's own width, without biases."""
        bits = sum(
            int(unit_bits(conv.weights).sum()) * conv.weights[..., 0].size
            for conv in self.network.convs
        )
        return math.ceil(bits / 8)


def exponents(values: ArrayLike) -> Integers:
    """For each value, the largest e for which it is an integer times 2**e."""
    mantissa, exponent = np.frexp(np.asarray(values, np.float64))
    digits = np.ldexp(mantissa, 53).astype(np.int64)
    lowest_bit = np.frexp(digits & -digits)[1] - 1
    return np.where(digits == 0, _ANY_EXPONENT, exponent - 53 + lowest_bit).astype(np.int64)


def unit_exponents(weights: NDArray[np.floating]) -> Integers:
    """The coarsest grid that holds the weights of each unit (the last axis)."""
    found = exponents(weights).reshape(-1, weights.shape[-1]).min(axis=0)
    used = found != _ANY_EXPONENT
    return np.where(used, found, found.min() if used.any() else 0)


def unit_bits(weights: NDArray[np.floating]) -> Integers:
    """The signed width of each unit's weights, on its own coarsest grid."""
    scaled = np.ldexp(weights.astype(np.float64), -unit_exponents(weights))
    magnitudes = np.maximum(scaled, -scaled - 1).reshape(-1, weights.shape[-1]).max(axis=0)
    return np.frexp(magnitudes)[1].astype(np.int64) + 1


def signed_digits(value: int, width: int = 2) -> list[tuple[int, int]]:
    """`value` as the fewest terms digit << place, with odd digits below 2**(width - 1) in size."""
    digits, place, half = [], 0, 1 << width - 1
    while value:
        if value & 1:
            digit = (value + half) % (2 * half) - half
            digits.append((digit, place))
            value -= digit
        value >>= 1
        place += 1
    return digits


def input_grid(network: Network) -> Grid:
    pixels = network.input_format
    if pixels is None:
        raise BadInput("The network is not quantized: its input has no fixed-point format.")
    return Grid(Span(pixels.low, pixels.high), pixels.exponent)


def lower(network: Network) -> IntegerNetwork:
    """Raises BadInput, naming the layer, if integer hardware cannot compute `network` exactly."""
    grids = {INPUT: input_grid(network)}
    layers: list[IntegerLayer] = []
    for layer in network.layers:
        layers.append(lower_layer(layer, tuple(grids[name] for name in layer.inputs)))
        grids[layer.name] = layers[-1].tail.result
    return IntegerNetwork(network, tuple(layers), grids)


def with_stored_tables(network: Network) -> Network:
    """The same quantized network, with each Table's function as the values that it looks up."""
    if not any(isinstance(layer, Table) for layer in network.layers):
        return network

    def stored(step: IntegerLayer) -> Layer:
        if not isinstance(step, IntegerTable):
            return step.layer
        layer = step.layer
        table = Table.plain(layer.name, layer.inputs[0], step.lookup, len(step.choice))
        return replace(table, output=layer.output)

    return replace(network, layers=tuple(map(stored, lower(network).layers)))


def lower_layer(layer: Layer, inputs: tuple[Grid, ...]) -> IntegerLayer:
    match layer:
        case Conv():
            return _lower_conv(layer, *inputs)
        case Pool():
            return _lower_pool(layer, *inputs)
        case Add():
            return _lower_add(layer, inputs)
        case Concat():
            return _lower_concat(layer, inputs)
        case Product():
            return _lower_product(layer, *inputs)
        case Table():
            return _lower_table(layer, *inputs)
    assert_never(layer)


def _inexact(layer: Layer, problem: str, way_out: str) -> BadInput:
    return BadInput(f"Layer {layer.name!r} {problem}, so hardware cannot be exact: {way_out}.")


def shared_exponents(weights: NDArray[np.float64]) -> Integers:
    """As few distinct exponents as the layer's width allows: each costs a multiplexer input."""
    chosen = unit_exponents(weights)
    widest = Span.around(np.ldexp(weights, -chosen))
    settled = np.zeros(len(chosen), bool)
    while not settled.all():
        finest = chosen[~settled].min()
        scaled = np.ldexp(weights, -finest).reshape(-1, len(chosen))
        fits = ~settled & (scaled.min(axis=0) >= widest.low) & (scaled.max(axis=0) <= widest.high)
        chosen[fits] = finest
        settled |= fits
    return chosen


def _lower_conv(conv: Conv, source: Grid) -> IntegerConv:
    real = conv.weights.astype(np.float64)
    if not (np.isfinite(real).all() and np.isfinite(conv.bias).all()):
        raise _inexact(conv, "has weights that are not finite", "train it again")
    if unit_bits(real).max() > MAX_WEIGHT_BITS:
        raise _inexact(
            conv,
            f"has weights wider than {MAX_WEIGHT_BITS} bits",
            "quantize them with power-of-two scales",
        )
    scales = shared_exponents(real)
    weights = np.ldexp(real, -scales).astype(np.int64)
    exponent = int(min(scales.min() + source.exponent, exponents(conv.bias).min()))
    shifts = scales + source.exponent - exponent
    bias = np.ldexp(conv.bias.astype(np.float64), -exponent)

    # Floats, so that a total too wide for int64 reaches the check in _tail.
    positive = weights.clip(min=0).sum(axis=(0, 1, 2), dtype=np.float64)
    negative = weights.clip(max=0).sum(axis=(0, 1, 2), dtype=np.float64)
    low, high = source.span.low, source.span.high
    sums = np.stack([positive * low + negative * high, positive * high + negative * low])
    shifted = np.ldexp(sums, shifts)
    tail = _tail(conv, Grid(Span.around([shifted, shifted + bias]), exponent))
    return IntegerConv(
        conv, (source,), tail, weights, shifts, bias.astype(np.int64), Span.around(sums)
    )


def _lower_pool(pool: Pool, source: Grid) -> IntegerPool | IntegerBorderAverage:
    empty = any(pad >= pool.window.kernel[side % 2] for side, pad in enumerate(pool.window.pads))
    if empty and (pool.kind == "max" or pool.skips_padding):
        raise _inexact(pool, "has windows that hold only padding", "pad it less")
    if pool.kind == "max":
        return IntegerPool(pool, (source,), _tail(pool, source))
    area = pool.window.area
    sums = source.span * area
    if area.bit_count() == 1 and not pool.skips_padding:
        total = Grid(sums, source.exponent - (area.bit_length() - 1))
        return IntegerPool(pool, (source,), _tail(pool, total))
    if pool.output is None or pool.activation.slope not in (0, 1):
        raise _inexact(pool, f"divides by {area}", "quantize its output straight after it")

    # floor(sum * 2**guard / area) rounds as the true mean does: the guard bits tell a tie from
    # its neighbours, and the reciprocal is long enough for its error never to cross an integer.
    guard = max(source.exponent - pool.output.exponent, 0)
    if pool.output.rounding == "even":
        guard += area.bit_length() + 1
    drop = ((sums.high - sums.low) * area).bit_length()
    one = 1 << guard + drop
    tail = _tail(pool, Grid(source.span * (1 << guard), source.exponent - guard))
    if pool.skips_padding:
        return IntegerBorderAverage(pool, (source,), tail, one, -sums.low, drop)
    return IntegerPool(pool, (source,), tail, -(-one // area), -sums.low, drop)


def _aligned(inputs: tuple[Grid, ...]) -> tuple[int, tuple[int, ...], list[Span]]:
    """The finest of the inputs' exponents, and each input's shift to it and span on it."""
    exponent = min(grid.exponent for grid in inputs)
    shifts = tuple(grid.exponent - exponent for grid in inputs)
    spans = [grid.span * (1 << shift) for grid, shift in zip(inputs, shifts, strict=True)]
    return exponent, shifts, spans


def _lower_add(add: Add, inputs: tuple[Grid, ...]) -> IntegerAdd:
    exponent, shifts, spans = _aligned(inputs)
    return IntegerAdd(add, inputs, _tail(add, Grid(sum(spans, Span(0, 0)), exponent)), shifts)


def _lower_concat(concat: Concat, inputs: tuple[Grid, ...]) -> IntegerConcat:
    exponent, shifts, spans = _aligned(inputs)
    span = Span(min(span.low for span in spans), max(span.high for span in spans))
    return IntegerConcat(concat, inputs, _tail(concat, Grid(span, exponent)), shifts)


def _lower_product(product: Product, first: Grid, second: Grid) -> IntegerProduct:
    total = Grid(first.span * second.span, first.exponent + second.exponent)
    return IntegerProduct(product, (first, second), _tail(product, total))


def _lower_table(table: Table, source: Grid) -> IntegerTable:
    if source.span.bits > MAX_TABLE_INPUT_BITS:
        raise _inexact(
            table,
            f"looks up values of {source.span.bits} bits",
            f"quantize its input to at most {MAX_TABLE_INPUT_BITS}",
        )
    examples, kinds = table.kinds()
    inputs = np.ldexp(np.arange(source.span.low, source.span.high + 1.0), source.exponent)
    values = table.activation(table.for_channels(examples).total(inputs[:, None])).T
    if table.output is not None:
        values, exponent = table.output.round(values), table.output.exponent
    if not np.isfinite(values).all():
        raise _inexact(table, "has no result for some of its inputs", "clip them ahead of it")
    if table.output is None:
        exponent = int(unit_exponents(values.reshape(-1, 1))[0])
    steps = np.ldexp(values, -exponent)
    if np.abs(steps).max() > 1 << MAX_TABLE_OUTPUT_BITS:
        raise _inexact(
            table,
            f"has results wider than {MAX_TABLE_OUTPUT_BITS} bits",
            "quantize its output straight after it",
        )
    tables, distinct = np.unique(steps.astype(np.int64), axis=0, return_inverse=True)
    span = Span.around(tables)
    tail = Tail(span, 1, 1, 0, False, Grid(span, exponent))
    return IntegerTable(table, (source,), tail, tables, distinct.ravel()[kinds])


def _tail(layer: Layer, total: Grid) -> Tail:
    slope, ceiling, output = (
        Fraction(layer.activation.slope),
        layer.activation.ceiling,
        layer.output,
    )
    if not 0 <= slope <= 1 or slope.denominator > 1 << MAX_SLOPE_BITS:
        raise _inexact(
            layer, f"has a leaky slope of {float(slope):g}", "use one such as 0.125 or 13/128"
        )
    if total.span.bits + slope.denominator.bit_length() > MAX_TOTAL_BITS:
        raise _inexact(
            layer,
            f"needs sums wider than {MAX_TOTAL_BITS} bits",
            "quantize its bias and its input with power-of-two scales",
        )
    # Rounding is monotonic, so ReLU and a ceiling are only a tighter clamp after it.
    gains = (slope.numerator, slope.denominator) if slope else (1, 1)
    gained_exponent = total.exponent - (gains[1].bit_length() - 1)
    if output is not None:
        exponent = output.exponent
    else:
        exponent = min(gained_exponent, int(exponents(ceiling or 0.0)))
    to_even = output is not None and output.rounding == "even"

    def stored(value: Fraction) -> int:
        steps = value / Fraction(2) ** exponent
        rounded = round(steps) if to_even else math.floor(steps)
        return rounded if output is None else min(max(rounded, output.low), output.high)

    step = Fraction(2) ** total.exponent
    low, high = total.span.low * step * slope, total.span.high * step
    if ceiling is not None:
        high = min(high, Fraction(ceiling))
    result = Grid(Span(stored(low), stored(high)), exponent)
    return Tail(total.span, *gains, exponent - gained_exponent, to_even, result)
