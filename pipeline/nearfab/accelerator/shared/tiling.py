"""Makes a task's passes: the rows, biases and tables of each of its tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nearfab.accelerator.shared.lookups import stored_table
from nearfab.accelerator.shared.operations import POINT
from nearfab.accelerator.shared.passes import (
    Pass,
    Rows,
    StoredTable,
    Walk,
    finish_cycles,
    within_loops,
    zero_rows,
)
from nearfab.accelerator.shared.program import runs_of
from nearfab.accelerator.shared.regions import Region, Task
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.accelerator.shared.tiles import Arrangements, Strip, Tile
from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import Integers

_PASS_CYCLES = 40
"""About what a pass takes to start and to drain. It only ranks tilings."""
_MOST_RELOADED_ROWS = 1 << 20
"""For one task whose rows outgrow the cache, so that every position loads them again."""
_LEAST_SWEPT_AREA = 9
"""A smaller mean takes fewer words as plain rows than as a pass of its own."""

_Taps = tuple[Integers, NDArray[np.signedinteger]]
"""The words that rows read, and their weights by row, lane and unit."""


def tiled(spec: EngineSpec, task: Task, pace: float) -> Iterator[Pass]:
    for rows, columns, operation in task.operation.parts:
        if rows := range(max(rows.start, task.rows.start), min(rows.stop, task.rows.stop)):
            yield from _Tiler(spec, replace(task, operation=operation, rows=rows), columns).passes(
                pace
            )


class _Tiler:
    def __init__(self, spec: EngineSpec, task: Task, columns: range) -> None:
        self._spec, self._task, self._operation, self._columns = spec, task, task.operation, columns
        operation = task.operation
        self._stride = operation.stride
        self._scale = operation.scale(spec.widths.guard_bits)
        self._shortest = finish_cycles(spec, operation.output.wide, self._scale)
        self._weight_type = np.min_scalar_type(-1 << spec.widths.weight_bits - 1)

    def passes(self, pace: float) -> Iterator[Pass]:
        reloaded, tilings = 0, [*Arrangements(self._spec, self._task, self._columns)]
        if len(tilings) > 1:
            tilings.sort(key=lambda strips: self._cycles(strips, pace))
        for strip in tilings[0]:
            for tile in strip.tiles:
                if self._sweeps:
                    yield from self._swept(strip, tile)
                    continue
                whole = self._pass(strip, tile, self._rows(strip, tile, self._operation.weights))
                if len(whole.rows) > self._spec.pass_rows:
                    reloaded += (whole.positions - 1) * len(whole.rows)
                if reloaded > _MOST_RELOADED_ROWS:
                    raise DoesNotFit(
                        f"Each unit of layer {whole.layer!r} has more weights than the engine's "
                        f"cache holds, {self._spec.pass_rows * self._spec.lanes:,}"
                    )
                yield from within_loops(self._spec, whole)

    def _cycles(self, strips: list[Strip], pace: float) -> float:
        """A guess, from each strip's first tile. Its words are loaded while another tile runs."""
        running = loading = 0.0
        for strip in strips:
            tile, count = strip.tiles[0], len(strip.tiles)
            rows = len(self._rows(strip, tile, self._unpruned))
            running += count * (strip.count * len(self._task.rows) * rows + _PASS_CYCLES)
            if pace:
                first = self._pass(strip, tile, self._rows(strip, tile, self._operation.weights))
                loading += count * runs_of(self._spec, first).words * pace
        return max(running, loading)

    @cached_property
    def _unpruned(self) -> tuple[Integers, ...]:
        return tuple(np.broadcast_to(1, each.shape) for each in self._operation.weights)

    @cached_property
    def _sweeps(self) -> bool:
        """Whether it makes one pixel, with the same weights all over its window: a global mean."""
        operation, kernel = self._operation, self._operation.weights[0]
        return (
            len(self._task.rows) == len(self._columns) == len(operation.sources) == 1
            and operation.pool == POINT
            and operation.window.area >= _LEAST_SWEPT_AREA
            and self._task.sources[0].pitch % self._spec.lanes == 0
            and bool((kernel == kernel[0, 0]).all())
        )

    def _swept(self, strip: Strip, tile: Tile) -> Iterator[Pass]:
        """One pixel's rows are summed over a grid that is the window. The next pass finishes."""
        spec, operation, (source,) = self._spec, self._operation, self._task.sources
        where, weights = self._taps(strip, tile, (0, 0), source, operation.weights[0][:1, :1])
        if len(where):
            never = np.zeros(len(where), bool)
            lines, columns = operation.window.kernel
            reads = Walk(0, source.pitch // spec.lanes, source.row_words)
            rows = Rows(where, weights, never, never)
            yield from within_loops(
                spec, Pass(operation.layer, rows, columns=columns, lines=lines, reads=reads)
            )
        yield self._pass(strip, tile, zero_rows(spec, 1))

    def _pass(self, strip: Strip, tile: Tile, rows: Rows) -> Pass:
        spec, task, operation = self._spec, self._task, self._operation
        source, output = task.sources[0], task.output
        real = tile.channels >= 0
        first_value = strip.first_pixel * output.pitch + operation.first_channel
        return Pass(
            operation.layer,
            rows,
            columns=strip.count,
            lines=len(task.rows),
            reads=Walk(
                0,
                strip.pixels * self._stride[1] * source.pitch // spec.lanes,
                self._stride[0] * source.row_words,
            ),
            writes=Walk(
                output.address(task.rows.start) + first_value // spec.lanes + tile.word,
                strip.pixels * output.pitch // spec.lanes,
                output.row_words,
            ),
            words=tile.words,
            word_step=tile.word_step,
            bias=np.where(real, self._stored_bias[tile.channels], output.map.fill),
            shifts=np.where(real, operation.shifts[tile.channels], 0),
            span=operation.clamp,
            wide=output.map.wide,
            even=operation.even,
            scale=self._scale,
            offset=output.map.span.signed and not (output.map.wide or operation.lookup),
            gate_stays=operation.gate_stays,
            tables=self._tables(strip, tile),
        )

    def _tables(self, strip: Strip, tile: Tile) -> tuple[StoredTable | None, ...]:
        """Units past the end of a row write its padding, which a table of one entry gives."""
        if not (lookup := self._operation.lookup):
            return ()
        *tables, padding = self._stored_tables
        written = np.arange(self._spec.units) < tile.words * self._spec.lanes
        pads = written & (tile.pixels >= strip.pixels)
        return tuple(
            padding if is_padding else tables[choice] if channel >= 0 else None
            for is_padding, channel, choice in zip(
                pads, tile.channels, lookup.choice[tile.channels], strict=True
            )
        )

    @cached_property
    def _stored_tables(self) -> list[StoredTable]:
        spec, operation = self._spec, self._operation
        assert operation.lookup
        offset, low = operation.output.offset(spec.widths), operation.clamp.low
        tables = [stored_table(spec, each + offset, low) for each in operation.lookup.tables]
        return [*tables, stored_table(spec, np.array([offset]), 0)]

    @cached_property
    def _stored_bias(self) -> Integers:
        operation = self._operation
        offsets = [source.offset(self._spec.widths) for source in operation.sources]
        if operation.gated:
            return operation.bias + math.prod(offsets)
        return operation.bias - sum(
            offset * weights.sum(axis=(0, 1, 2))
            for offset, weights in zip(offsets, operation.weights, strict=True)
        )

    def _rows(self, strip: Strip, tile: Tile, kernels: tuple[Integers, ...]) -> Rows:
        """One sum for each place in the pool. All are equally long, as they share a bias."""
        spec, operation = self._spec, self._operation
        gates: list[int] = []
        if operation.gated:
            taps, gates = self._gated_taps(strip, tile)
            sums = [taps]
        else:
            sums = [
                _joined(
                    [
                        self._taps(strip, tile, place, source, kernel)
                        for source, kernel in zip(self._task.sources, kernels, strict=True)
                    ]
                )
                for place in np.ndindex(operation.pool.kernel)
            ]
        is_alone = len(sums) * strip.count * len(self._task.rows) == 1
        length = max(1 if is_alone else self._shortest, *(len(where) for where, _ in sums))
        addresses = np.empty((len(sums), length), np.int64)
        addresses[:] = np.arange(length)
        weights = np.zeros((len(sums), length, spec.lanes, spec.units), self._weight_type)
        for at, (where, values) in enumerate(sums):
            addresses[at, : len(where)], weights[at, : len(where)] = where, values
        ends, commits = np.zeros((2, addresses.size), bool)
        ends[length - 1 :: length] = commits[[*gates, -1]] = True
        return Rows(addresses.ravel(), weights.reshape(-1, spec.lanes, spec.units), ends, commits)

    def _gated_taps(self, strip: Strip, tile: Tile) -> tuple[_Taps, list[int]]:
        """A product's rows, and which of them read a gate.

        With stored values x and g, their offsets a and b, and h for half of the range:
        (x - a)(g - b) = -a g + x (g - h) + (h - b) x + a b. The last term is the bias.
        """
        spec, operation, lanes = self._spec, self._operation, self._spec.lanes
        source, gate = self._task.sources
        a, b = (each.offset(spec.widths) for each in operation.sources)
        half = 1 << spec.widths.value_bits - 1
        rows: list[tuple[int, int, NDArray[np.bool_]]] = []
        gates = []
        for first in range(0, tile.words * lanes, lanes):
            value = (strip.first_pixel + tile.pixels[first]) * source.pitch + tile.channels[first]
            x, g = (each.address(self._task.rows.start) + value // lanes for each in (source, gate))
            if operation.gate_stays:
                g = gate.address(0) + tile.channels[first] // lanes
            units = (np.arange(spec.units) // lanes == first // lanes) & (tile.channels >= 0)
            gates.append(len(rows))
            # A weight of -1 is all ones, so the gate's value takes its place.
            terms = [(g, -a), (x, -1), *[(x, half // 2)] * (0 if b else 2)]
            rows += [(address, weight, spec.diagonal & units) for address, weight in terms]
        addresses = np.array([address for address, _, _ in rows])
        return (addresses, np.array([weight * where for _, weight, where in rows])), gates

    def _taps(
        self, strip: Strip, tile: Tile, place: tuple[int, ...], source: Region, kernel: Integers
    ) -> _Taps:
        """The words that a sum reads from one source, and their weights. Zero rows are left out."""
        spec, operation, lanes = self._spec, self._operation, self._spec.lanes
        (units,) = np.nonzero(tile.channels >= 0)
        pixels, channels = tile.pixels[units], tile.channels[units]
        first_pixel = int(pixels[0])
        top, left = (
            operation.reach(source.map, axis, start, start + 1)[0]
            + place[axis] * operation.window.stride[axis]
            for axis, start in enumerate((self._task.rows.start, strip.first_pixel + first_pixel))
        )
        height, width, inputs, count = kernel.shape
        # Values from the start of the first word read, for each unit, kernel column and input.
        first_word, skew = divmod(left * source.pitch, lanes)
        starts = (pixels - first_pixel) * (self._stride[1] * source.pitch) + skew
        starts += channels // (count // operation.groups) * inputs
        offsets = np.arange(width)[:, None] * source.pitch + np.arange(inputs)
        # Only the words that some unit reads get a row.
        words, lane = np.divmod(offsets[..., None] + starts, lanes)
        is_read = np.zeros(words.max() + 1, bool)
        is_read[words] = True
        (read,) = np.nonzero(is_read)
        spread = np.zeros((height, len(read), lanes, spec.units), self._weight_type)
        spread[:, is_read.cumsum()[words] - 1, lane, units] = kernel[..., channels]
        row, word = np.nonzero(spread.any(axis=(2, 3)))
        start = source.address(top) + first_word
        return start + row * source.row_words + read[word], spread[row, word]


def _joined(parts: list[_Taps]) -> _Taps:
    addresses, weights = zip(*parts, strict=True)
    return np.concatenate(addresses), np.concatenate(weights)
