"""Turns layers into operations. A table, a small max-pool or a concatenation joins the operation
that makes its input, if nothing else reads that."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import assert_never

import numpy as np

from nearfab.accelerator.shared.operations import POINT, Lookup, Map, Operation, copy, each_channel
from nearfab.accelerator.shared.spec import Widths
from nearfab.core.integer import (
    IntegerAdd,
    IntegerBorderAverage,
    IntegerConcat,
    IntegerConv,
    IntegerLayer,
    IntegerNetwork,
    IntegerPool,
    IntegerProduct,
    IntegerTable,
    Span,
    Tail,
    exponents,
)
from nearfab.core.network import INPUT, LINEAR

_MOST_REPEATS = 32
_MOST_FUSED_WEIGHTS = 512
"""For one unit, over a pool's whole window. Past it, a pool of its own costs little."""
_BYTE = Widths().value_bits


def operations(model: IntegerNetwork) -> tuple[Map, list[Operation]]:
    """The image's map, and what makes the logits from it."""
    steps = _needed(model)
    lowering = _Lowering(model, steps)
    for step in steps[:-1]:
        lowering.add(step)
    lowering.finish(steps[-1])
    return lowering.maps[INPUT], lowering.work


def _needed(model: IntegerNetwork) -> list[IntegerLayer]:
    wanted = {model.layers[-1].layer.name}
    for step in reversed(model.layers):
        if step.layer.name in wanted:
            wanted.update(step.layer.inputs)
    return [step for step in model.layers if step.layer.name in wanted]


class _Lowering:
    def __init__(self, model: IntegerNetwork, steps: list[IntegerLayer]) -> None:
        shapes = model.network.shapes
        self.maps = {name: Map(name, shapes[name], grid.span) for name, grid in model.grids.items()}
        self.work: list[Operation] = []
        self._readers = Counter(name for step in steps for name in step.layer.inputs)

    def add(self, step: IntegerLayer) -> None:
        name = step.layer.name
        sources, output = tuple(self.maps[each] for each in step.layer.inputs), self.maps[name]
        match step:
            case IntegerConv():
                self._append(_conv(step, sources, output, _shift(step.tail)), step.tail)
            case IntegerPool() if step.layer.kind == "max":
                self._maximum(step, sources[0], output)
            case IntegerPool() | IntegerBorderAverage():
                self._append(_average(step, sources[0], output), step.tail)
            case IntegerAdd():
                found = _sum(name, sources, output, step.shifts)
                self._append(_shifted(found, _shift(step.tail)), step.tail)
            case IntegerProduct():
                found = replace(each_channel(name, sources, output, [1, 1]), gated=True)
                self._append(_shifted(found, _shift(step.tail)), step.tail)
            case IntegerConcat():
                self._concatenate(step, sources, output)
            case IntegerTable():
                self._look_up(name, sources[0], output, Lookup(step.tables, step.choice))
            case _:
                assert_never(step)

    def finish(self, step: IntegerLayer) -> None:
        """Adds the last layer. Its operation writes the logits, unless it has to clamp them."""
        layer, output = step.layer, self.maps[step.layer.name]
        logits = replace(output, name="__logits", wide=True)
        if isinstance(step, IntegerTable) and _BYTE < output.span.bits <= 2 * _BYTE:
            self._look_up_bytes(step, logits)
            return
        self.add(step)
        last = self.work[-1]
        clamps = layer.output or not layer.activation.slope or layer.activation.ceiling is not None
        is_sum = isinstance(step, IntegerConv | IntegerAdd | IntegerPool) and last.pool == POINT
        if is_sum and last.layer == layer.name and not clamps:
            self.work[-1] = replace(last, output=logits)
        else:
            self.work.append(copy(layer.name, output, logits))

    def _append(self, operation: Operation, tail: Tail) -> None:
        slope = (tail.negative_gain, tail.positive_gain)
        self.work.append(replace(operation, even=tail.rounds_to_even, slope=slope))

    def _maker(self, source: Map) -> int | None:
        """The place of the one operation that makes `source`, if it has only one reader."""
        places = [at for at, each in enumerate(self.work) if each.output is source]
        return places[0] if len(places) == 1 == self._readers[source.name] else None

    def _maximum(self, step: IntegerPool, source: Map, output: Map) -> None:
        name, window, at = step.layer.name, step.layer.window, self._maker(source)
        if at is not None and _takes_pool(self.work[at], step):
            self.work[at] = replace(self.work[at], output=output, pool=window)
            return
        if any(window.pads) and source.span.signed:
            padded = replace(source, name=f"{name}__padded", pads_with_lowest=True)
            self.work.append(copy(name, source, padded))
            source = padded
        found = replace(copy(name, source, output), pool=window)
        self._append(_shifted(found, _shift(step.tail)), step.tail)

    def _look_up(self, name: str, source: Map, output: Map, lookup: Lookup) -> None:
        at = self._maker(source)
        if at is None or self.work[at].lookup or self.work[at].pool != POINT:
            at = len(self.work)
            self.work.append(copy(name, source, source))
        self.work[at] = replace(self.work[at], output=output, clamp=source.span, lookup=lookup)

    def _look_up_bytes(self, step: IntegerTable, logits: Map) -> None:
        """Wide results are looked up a byte at a time, so that the engine's maps stay narrow."""
        name, source, halves = step.layer.name, self.maps[step.layer.inputs[0]], []
        for half, tables in enumerate(np.divmod(step.tables, 1 << _BYTE)):
            halves.append(Map(f"{name}__byte{half}", source.shape, Span.around(tables)))
            found = replace(copy(name, source, source), lookup=Lookup(tables, step.choice))
            self.work.append(replace(found, output=halves[-1]))
        self.work.append(_sum(name, tuple(halves), logits, (_BYTE, 0)))

    def _concatenate(self, step: IntegerConcat, sources: tuple[Map, ...], output: Map) -> None:
        first, tail, span = 0, step.tail, output.span
        for source, place in zip(sources, step.shifts, strict=True):
            at, shift = self._maker(source), _shift(tail) - place
            is_unchanged = shift == 0 and tail.negative_gain == tail.positive_gain
            # A product's units read only their own lanes, so it cannot move its channels.
            if at is not None and is_unchanged and not self.work[at].gated:
                part = _within(self.work[at], span)
                self.work[at] = replace(part, output=output, first_channel=first)
            else:
                part = _shifted(copy(step.layer.name, source, output), shift)
                self._append(replace(part, first_channel=first), tail)
            first += source.shape[2]


def _shift(tail: Tail) -> int:
    """The engine multiplies by the slope itself, where the tail multiplies by its two parts."""
    return tail.shift - (tail.positive_gain.bit_length() - 1)


def _shifted(operation: Operation, shift: int) -> Operation:
    return replace(operation, shifts=operation.shifts + shift)


def _within(operation: Operation, span: Span) -> Operation:
    """With its results clamped to `span` as well."""
    if lookup := operation.lookup:
        tables = lookup.tables.clip(span.low, span.high)
        return replace(operation, lookup=replace(lookup, tables=tables))
    clamp = operation.clamp
    return replace(operation, clamp=Span(max(clamp.low, span.low), min(clamp.high, span.high)))


def _takes_pool(before: Operation, step: IntegerPool) -> bool:
    """A pool whose windows do not overlap costs nothing inside the operation before it."""
    pool, window = step.layer, step.layer.window
    return (
        before.pool == POINT
        and before.divisor == 1
        and not (before.skips_padding or before.gated or any(window.pads))
        and (pool.activation, pool.output) == (LINEAR, None)
        and all(window.stride[axis] >= window.kernel[axis] for axis in (0, 1))
        and before.weights[0][..., 0].size * window.area <= _MOST_FUSED_WEIGHTS
    )


def _sum(layer: str, sources: tuple[Map, ...], output: Map, places: tuple[int, ...]) -> Operation:
    """A term whose gain is a little too large for a weight is added several times."""
    largest = 1 << Widths().weight_bits - 2
    terms: list[tuple[Map, int]] = []
    for source, place in zip(sources, places, strict=True):
        repeats = min(max((1 << place) // largest, 1), _MOST_REPEATS)
        terms += [(source, (1 << place) // repeats)] * repeats
    repeated, gains = zip(*terms, strict=True)
    return each_channel(layer, repeated, output, list(gains))


def _average(step: IntegerPool | IntegerBorderAverage, source: Map, output: Map) -> Operation:
    window = step.layer.window
    ones = np.ones((*window.kernel, 1, source.shape[2]), np.int64)
    summed = replace(copy(step.layer.name, source, output), window=window, weights=(ones,))
    summed = _shifted(summed, step.tail.result.exponent - step.inputs[0].exponent)
    if step.layer.skips_padding:
        return replace(summed, skips_padding=True)
    return summed.divided(window.area)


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
    return Operation(
        conv.name, sources, output, output.span, (weights,), bias, shifts, conv.window, conv.groups
    )
