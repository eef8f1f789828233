"""Every layer as the one thing that the engine does: weighted sums, and the largest of several."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np

from nearfab.accelerator.shared.spec import Widths, power_of_two
from nearfab.core.errors import BadInput
from nearfab.core.integer import (
    Grid,
    IntegerAdd,
    IntegerBorderAverage,
    IntegerConcat,
    IntegerConv,
    IntegerLayer,
    IntegerNetwork,
    IntegerPool,
    IntegerProduct,
    Integers,
    IntegerTable,
    Span,
    exponents,
)
from nearfab.core.network import INPUT, LINEAR, Shape, Window

_POINT = Window((1, 1))
_MOST_REPEATS = 32
_MOST_FUSED_WEIGHTS = 512
"""For one unit, over a pool's whole window. Past it, a pool of its own costs little."""


@dataclass(frozen=True)
class Map:
    name: str
    shape: Shape
    span: Span
    pads_with_lowest: bool = False
    """For a max-pool. Any other map is padded with zeros."""
    wide: bool = False
    """The logits, which are stored in pieces."""

    def offset(self, widths: Widths) -> int:
        """What is added to each value, so that the multipliers see none that is negative."""
        return self.span.signed << widths.value_bits - 1

    @property
    def fill(self) -> int:
        return self.span.low if self.pads_with_lowest else 0


@dataclass(frozen=True)
class Scale:
    """Multiplies a total by numerator / 2**bits, to the nearest of its guard bits."""

    numerator: int
    bits: int
    only_negative: bool


@dataclass(frozen=True, eq=False)
class Operation:
    """output = the largest, over `pool`, of clamp(round(scale(sum + bias) / 2**shift))"""

    layer: str
    sources: tuple[Map, ...]
    output: Map
    weights: tuple[Integers, ...]
    """For each source: rows x columns x inputs of one group x units."""
    bias: Integers
    shifts: Integers
    window: Window = _POINT
    groups: int = 1
    pool: Window = _POINT
    even: bool = False
    slope: tuple[int, int] = (1, 1)
    """A leaky ReLU's, as a fraction."""
    divisor: int = 1
    """An average's area, where that is no power of two."""

    @property
    def totals(self) -> Span:
        ends = np.stack([self.bias, self.bias])
        for source, weights in zip(self.sources, self.weights, strict=True):
            positive = weights.clip(min=0).sum(axis=(0, 1, 2))
            negative = weights.sum(axis=(0, 1, 2)) - positive
            low, high = source.span.low, source.span.high
            ends += [positive * low + negative * high, positive * high + negative * low]
        return Span.around(ends)

    @property
    def guard_bits(self) -> int:
        """The fewest with which the result is exact."""
        left = -int(self.shifts.min())
        if self.divisor > 1:
            # The quotient must be known well enough to tell a tie from its neighbours.
            return max(left + self.divisor.bit_length() + 1, 1)
        return max(left, self.slope[1].bit_length() - 1)

    def scale(self, guard_bits: int) -> Scale | None:
        if self.divisor > 1:
            # The fraction lies between a half and one, and the shift does the rest. It is long
            # enough for its error to stay under half of the last guard bit.
            bits = self.totals.bits + guard_bits
            power = 1 << bits + self.divisor.bit_length() - 1
            return Scale((power + self.divisor // 2) // self.divisor, bits, False)
        if self.slope[0] != self.slope[1]:
            return Scale(self.slope[0], self.slope[1].bit_length() - 1, True)
        return None

    def reach(self, axis: int, start: int, stop: int) -> tuple[int, int]:
        """The places of a source, padding included, that these places of the output read."""
        for window in (self.pool, self.window):
            stride, pad = window.stride[axis], window.pads[axis]
            start, stop = start * stride - pad, (stop - 1) * stride - pad + window.kernel[axis]
        return start, stop


def operations(model: IntegerNetwork) -> tuple[Map, list[Operation]]:
    """The image's map, and what makes the logits from it."""
    shapes, steps = model.network.shapes, _needed(model)
    maps = {name: Map(name, shapes[name], grid.span) for name, grid in model.grids.items()}
    readers = Counter(name for step in steps for name in step.layer.inputs)
    found: list[Operation] = []
    for step in steps:
        name, sources = step.layer.name, [maps[name] for name in step.layer.inputs]
        if found and readers[found[-1].output.name] == 1 and _can_fuse(found[-1], step):
            assert isinstance(step, IntegerPool)
            found[-1] = replace(found[-1], output=maps[name], pool=step.layer.window)
            continue
        if _pads_maximum(step) and sources[0].span.signed:
            padded = replace(sources[0], name=f"{name}__padded", pads_with_lowest=True)
            found.append(_copy(name, sources[0], padded))
            sources = [padded]
        found.append(_operation(step, tuple(sources), maps[name]))

    last, layer = found[-1], steps[-1].layer
    clamps = layer.output or not layer.activation.slope or layer.activation.ceiling is not None
    if clamps or last.pool != _POINT:
        found.append(_copy(layer.name, last.output, replace(last.output, name="__logits")))
    found[-1] = replace(found[-1], output=replace(found[-1].output, wide=True))
    return maps[INPUT], found


def widths_for(image: Map, work: list[Operation]) -> Widths:
    """The default widths, or wider where an operation needs it."""
    usual = Widths()
    maps = [image, *(each.output for each in work[:-1])]
    value_bits = power_of_two(max(usual.value_bits, *(each.span.bits for each in maps)))
    weights = (Span.around(part).signed_bits for each in work for part in each.weights)
    guard_bits = max(usual.guard_bits, *(each.guard_bits for each in work))
    scales = [scale.bits for each in work if (scale := each.scale(guard_bits))]
    sums = [each.totals.signed_bits for each in work]
    logit_bits = max(usual.logit_bits, value_bits, work[-1].output.span.signed_bits)
    return Widths(
        value_bits=value_bits,
        weight_bits=_rounded_up(max(usual.weight_bits, *weights), 2),
        sum_bits=_rounded_up(max(usual.sum_bits, value_bits + 1, *sums), 2),
        guard_bits=guard_bits,
        scale_bits=_rounded_up(max([usual.scale_bits, *scales]), 4),
        logit_bits=power_of_two(logit_bits),
        rounds_to_even=any(each.even for each in work),
    )


def _rounded_up(bits: int, step: int) -> int:
    return -(-bits // step) * step


def _needed(model: IntegerNetwork) -> list[IntegerLayer]:
    wanted = {model.layers[-1].layer.name}
    for step in reversed(model.layers):
        if step.layer.name in wanted:
            wanted.update(step.layer.inputs)
    return [step for step in model.layers if step.layer.name in wanted]


def _is_maximum(step: IntegerLayer) -> bool:
    return isinstance(step, IntegerPool) and step.layer.kind == "max"


def _pads_maximum(step: IntegerLayer) -> bool:
    return isinstance(step, IntegerPool) and _is_maximum(step) and any(step.layer.window.pads)


def _can_fuse(before: Operation, step: IntegerLayer) -> bool:
    """A pool whose windows do not overlap costs nothing inside the operation before it."""
    if not (isinstance(step, IntegerPool) and _is_maximum(step)) or _pads_maximum(step):
        return False
    pool, window = step.layer, step.layer.window
    return (
        pool.inputs == (before.output.name,)
        and before.pool == _POINT
        and before.divisor == 1
        and (pool.activation, pool.output) == (LINEAR, None)
        and all(window.stride[axis] >= window.kernel[axis] for axis in (0, 1))
        and before.weights[0][..., 0].size * window.area <= _MOST_FUSED_WEIGHTS
    )


def _each_channel(layer: str, sources: tuple[Map, ...], output: Map, gains: list[int]) -> Operation:
    channels = output.shape[2]
    weights = tuple(np.full((1, 1, 1, channels), gain, np.int64) for gain in gains)
    zeros = np.zeros(channels, np.int64)
    return Operation(layer, sources, output, weights, zeros, zeros, groups=channels)


def _copy(layer: str, source: Map, output: Map) -> Operation:
    return _each_channel(layer, (source,), output, [1])


def _operation(step: IntegerLayer, sources: tuple[Map, ...], output: Map) -> Operation:
    tail, name = step.tail, step.layer.name
    # The engine multiplies by the slope itself, where the tail multiplies by its two parts.
    shift = tail.shift - (tail.positive_gain.bit_length() - 1)
    match step:
        case IntegerConv():
            found = _conv(step, sources, output, shift)
        case IntegerPool():
            found = _pool(step, _copy(name, sources[0], output), step.inputs[0], shift)
        case IntegerAdd():
            found = _add(step, sources, output, shift)
        case IntegerBorderAverage() | IntegerConcat() | IntegerProduct() | IntegerTable():
            raise BadInput(f"This accelerator cannot compute layer {step.layer.name!r}.")
        case _:
            assert_never(step)
    return replace(found, even=tail.rounds_to_even, slope=(tail.negative_gain, tail.positive_gain))


def _add(step: IntegerAdd, sources: tuple[Map, ...], output: Map, shift: int) -> Operation:
    """A term whose gain is a little too large for a weight is added several times."""
    largest = 1 << Widths().weight_bits - 2
    terms: list[tuple[Map, int]] = []
    for source, place in zip(sources, step.shifts, strict=True):
        repeats = min(max((1 << place) // largest, 1), _MOST_REPEATS)
        terms += [(source, (1 << place) // repeats)] * repeats
    repeated, gains = zip(*terms, strict=True)
    found = _each_channel(step.layer.name, repeated, output, list(gains))
    return replace(found, shifts=found.shifts + shift)


def _pool(step: IntegerPool, copy: Operation, source: Grid, shift: int) -> Operation:
    window = step.layer.window
    if step.layer.kind == "max":
        return replace(copy, pool=window, shifts=copy.shifts + shift)
    ones = np.ones((*window.kernel, 1, len(copy.bias)), np.int64)
    summed = replace(copy, window=window, weights=(ones,), shifts=copy.shifts + shift)
    if window.area.bit_count() == 1:
        return summed
    shift = step.tail.result.exponent - source.exponent + window.area.bit_length() - 1
    return replace(summed, divisor=window.area, shifts=copy.shifts + shift)


def _conv(step: IntegerConv, sources: tuple[Map, ...], output: Map, shift: int) -> Operation:
    """Each unit sums on the coarsest grid that keeps its result exact, so that it packs tightly."""
    tail, conv = step.tail, step.layer
    lowest_bits = np.bitwise_or.reduce(step.weights.reshape(-1, conv.units), axis=0)
    grids = np.minimum(step.shifts + exponents(lowest_bits), 62)
    coarsest = exponents(step.bias)
    if not tail.rounds_to_even and tail.negative_gain == tail.positive_gain:
        # Flooring drops the bias's bits below the output's grid, whether now or later.
        coarsest = np.maximum(coarsest, shift)
    grids = np.minimum(grids, coarsest)
    grids = np.where(lowest_bits == 0, np.minimum(grids, max(shift, 0)), grids)
    change = step.shifts - grids
    weights = step.weights << change.clip(min=0) >> (-change).clip(min=0)
    bias, shifts = step.bias >> grids, shift - grids
    return Operation(conv.name, sources, output, (weights,), bias, shifts, conv.window, conv.groups)
