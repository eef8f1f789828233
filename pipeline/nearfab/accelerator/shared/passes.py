"""Cuts a schedule's tasks into passes: one tile of units, over a grid of positions.

A position makes a few neighbouring pixels: enough for what it reads and writes to start on a word.
The units of a tile may belong to different pixels of it. That keeps the array busy on depthwise
layers, and on images with fewer channels than the array has lanes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nearfab.accelerator.shared.operations import Scale
from nearfab.accelerator.shared.schedule import Region, Schedule, Task
from nearfab.accelerator.shared.spec import EngineSpec, Mode
from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import Integers, Span
from nearfab.core.network import INPUT

_PASS_CYCLES = 40
"""About what a pass takes to start and to drain. It only ranks tilings."""
_MOST_RELOADED_ROWS = 1 << 20
"""For one task whose rows outgrow the cache, so that every position loads them again."""
_NOTHING = Span(0, 0)
_UNKNOWN = np.iinfo(np.int64).min


@dataclass(frozen=True, eq=False)
class Rows:
    addresses: Integers
    weights: NDArray[np.signedinteger]
    """By row, lane and unit."""
    ends: NDArray[np.bool_]
    commits: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, part: slice) -> Rows:
        return Rows(self.addresses[part], self.weights[part], self.ends[part], self.commits[part])


@dataclass(frozen=True)
class Walk:
    """Addresses: `start`, plus a step for each column and each line of the grid."""

    start: int = 0
    column: int = 0
    line: int = 0


@dataclass(frozen=True, eq=False)
class Pass:
    layer: str
    rows: Rows
    mode: Mode = Mode.COMPUTE
    columns: int = 1
    lines: int = 1
    reads: Walk = Walk()
    writes: Walk = Walk()
    words: int = 1
    """Written for each position, `word_step` apart."""
    word_step: int = 1
    bias: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each unit. It is added to the products of the stored values."""
    shifts: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    span: Span = _NOTHING
    wide: bool = False
    even: bool = False
    scale: Scale | None = None
    ends_frame: bool = False
    whole: Rows | None = None
    """All of a position's rows, if `rows` are only part of them."""

    @property
    def positions(self) -> int:
        return self.columns * self.lines

    @property
    def summed_weights(self) -> NDArray[np.signedinteger]:
        """Those of one whole sum."""
        rows = self.whole or self.rows
        return rows.weights[: rows.ends.argmax() + 1]


def finish_cycles(spec: EngineSpec, wide: bool, scale: Scale | None) -> int:
    """For the totals of one sum. The next must not come sooner."""
    return (
        spec.finish_steps * (spec.widths.pieces if wide else 1) * (scale.bits + 2 if scale else 1)
    )


def passes(spec: EngineSpec, schedule: Schedule) -> list[Pass]:
    image, padding = schedule.image, _Padding(spec, schedule.words)
    found = [
        *padding.around(image, INPUT),
        Pass(
            INPUT,
            _zero_rows(spec, 0),
            Mode.RECEIVE,
            columns=image.used_words,
            lines=len(image.inside),
            writes=Walk(image.address(0), 1, image.row_words),
        ),
    ]
    started = set()
    for task in schedule.tasks:
        if task.output not in started:
            started.add(task.output)
            found += padding.around(task.output, task.operation.layer)
        if task.rows:
            found += _Tiler(spec, task).passes()
    last = schedule.tasks[-1]
    found += _send(spec, last.output, last.operation.layer)
    return [*found[:-1], replace(found[-1], ends_frame=True)]


def _zero_rows(spec: EngineSpec, count: int, addresses: Integers | None = None) -> Rows:
    last = np.arange(count) == count - 1
    weights = np.zeros((count, spec.lanes, spec.units), np.int8)
    return Rows(np.arange(count) if addresses is None else addresses, weights, last, last)


def _send(spec: EngineSpec, logits: Region, layer: str) -> Iterator[Pass]:
    """A pass for each word's lanes. Its rows read that word of every piece."""
    rows, columns, channels = logits.map.shape
    pieces = spec.widths.pieces
    for pixel, channel in itertools.product(range(rows * columns), range(0, channels, spec.lanes)):
        tile, word = divmod(channel // spec.lanes, spec.tile_words)
        first = logits.base + pixel * logits.pitch // spec.lanes + word
        addresses = first + (tile * pieces + np.arange(pieces)) * spec.tile_words
        count = min(spec.lanes, channels - channel)
        yield Pass(layer, _zero_rows(spec, pieces, addresses), Mode.SEND, count)


class _Padding:
    """Writes the padding round a region, unless an earlier region has left it there."""

    def __init__(self, spec: EngineSpec, words: int) -> None:
        self._spec = spec
        self._known = np.full(words, _UNKNOWN)

    def around(self, region: Region, layer: str) -> Iterator[Pass]:
        inside, rows, gap = region.inside, region.rows, region.gap
        edge = gap * region.reads_gap
        blocks = [
            (region.address(rows.start) - edge, min(rows.stop, 0) - rows.start),
            (
                region.address(max(inside.stop, rows.start)),
                rows.stop - max(inside.stop, rows.start),
            ),
        ]
        for start, lines in blocks:
            yield from self._fill(region, layer, start, region.row_words, lines)
        if edge:
            start = region.address(inside.start if inside else rows.stop) - gap
            yield from self._fill(region, layer, start, gap, len(inside) + 1)
        self._known[
            self._addresses(region, region.address(inside.start), region.used_words, len(inside))
        ] = _UNKNOWN

    @staticmethod
    def _addresses(region: Region, start: int, words: int, lines: int) -> Integers:
        return start + np.arange(words) + np.arange(lines)[:, None] * region.row_words

    def _fill(
        self, region: Region, layer: str, start: int, words: int, lines: int
    ) -> Iterator[Pass]:
        spec, where = self._spec, self._addresses(region, start, words, lines)
        stored = region.map.fill + region.map.offset(spec.widths)
        if (self._known[where] == stored).all():
            return
        self._known[where] = stored
        whole, rest = divmod(words, spec.tile_words)
        for first, columns, count in ((0, whole, spec.tile_words), (words - rest, 1, rest)):
            if columns and count:
                yield from _within_loops(
                    spec,
                    Pass(
                        layer,
                        _zero_rows(spec, spec.finish_steps),
                        columns=columns,
                        lines=lines,
                        writes=Walk(start + first, count, region.row_words),
                        words=count,
                        bias=np.full(spec.units, region.map.fill),
                        shifts=np.zeros(spec.units, np.int64),
                        span=region.map.span,
                    ),
                )


def _part(whole: Pass, column: int, line: int, columns: int, lines: int) -> Pass:
    reads, writes = (
        replace(walk, start=walk.start + column * walk.column + line * walk.line)
        for walk in (whole.reads, whole.writes)
    )
    columns, lines = min(columns, whole.columns - column), min(lines, whole.lines - line)
    return replace(whole, columns=columns, lines=lines, reads=reads, writes=writes)


def _within_loops(spec: EngineSpec, whole: Pass) -> Iterator[Pass]:
    """Rows that outgrow the cache run a part at a time, for one position at a time."""
    longest = spec.longest_loop if len(whole.rows) <= spec.pass_rows else 1
    starts = (range(0, length, longest) for length in (whole.lines, whole.columns))
    for line, column in itertools.product(*starts):
        part = _part(whole, column, line, longest, longest)
        if len(whole.rows) <= spec.pass_rows:
            yield part
            continue
        # Half of the cache is loaded while the other half is in use.
        chunk = spec.pass_rows // 2
        for first in range(0, len(whole.rows), chunk):
            yield replace(part, rows=whole.rows[first : first + chunk], whole=whole.rows)


@dataclass(frozen=True)
class _Tile:
    word: int
    """The first that it writes, counted from its position's."""
    words: int
    word_step: int
    pixels: Integers
    """For each unit, within the position."""
    channels: Integers
    """For each unit. -1 where it has no output to make, and makes padding."""


@dataclass(frozen=True)
class _Strip:
    """Positions side by side, each of `pixels` pixels."""

    first_pixel: int
    pixels: int
    count: int
    tiles: list[_Tile]


class _Tiler:
    def __init__(self, spec: EngineSpec, task: Task) -> None:
        self._spec, self._task, self._operation = spec, task, task.operation
        operation, lanes = task.operation, spec.lanes
        self._stride = [operation.window.stride[n] * operation.pool.stride[n] for n in (0, 1)]
        steps = (self._stride[1] * task.sources[0].pitch, task.output.pitch)
        self._least_pixels = math.lcm(*(lanes // math.gcd(lanes, step) for step in steps))
        self._scale = operation.scale(spec.widths.guard_bits)
        self._shortest = finish_cycles(spec, operation.output.wide, self._scale)

    def passes(self) -> Iterator[Pass]:
        reloaded = 0
        for strip in min(self._tilings(), key=self._cycles):
            for tile in strip.tiles:
                whole = self._pass(strip, tile)
                if len(whole.rows) > self._spec.pass_rows:
                    reloaded += (whole.positions - 1) * len(whole.rows)
                if reloaded > _MOST_RELOADED_ROWS:
                    raise DoesNotFit(
                        f"Each unit of layer {whole.layer!r} has more weights than the engine's "
                        f"cache holds, {self._spec.pass_rows * self._spec.lanes:,}"
                    )
                yield from _within_loops(self._spec, whole)

    def _tilings(self) -> Iterator[list[_Strip]]:
        spec, output, least = self._spec, self._task.output, self._least_pixels
        yield self._strips(least, by_pixel=False)
        if output.map.wide or output.map.shape[1] == 1:
            return
        words = least * output.pitch // spec.lanes
        if words % spec.tile_words:
            yield self._strips(least * spec.tile_words // math.gcd(words, spec.tile_words), False)
        if output.pitch > spec.lanes and spec.tile_words > 1 and self._operation.groups > 1:
            yield self._strips(math.lcm(least, spec.tile_words), by_pixel=True)

    def _strips(self, pixels: int, by_pixel: bool) -> list[_Strip]:
        count, rest = divmod(self._task.output.map.shape[1], pixels)
        strips = [
            _Strip(0, pixels, count, self._tiles(pixels, by_pixel)),
            _Strip(count * pixels, rest, 1, self._tiles(rest, False)),
        ]
        return [strip for strip in strips if strip.count and strip.pixels]

    def _tiles(self, pixels: int, by_pixel: bool) -> list[_Tile]:
        spec, output = self._spec, self._task.output
        lanes, size, channels = spec.lanes, spec.tile_words, output.map.shape[2]
        units, pixel_words = np.arange(spec.units), output.pitch // lanes

        def tile(word: int, words: int, step: int, pixel: Integers, channel: Integers) -> _Tile:
            real = (pixel < pixels) & (channel < channels)
            return _Tile(word, words, step, pixel, np.where(real, channel, -1))

        if output.map.wide:
            words = size * spec.widths.pieces
            return [
                tile(pixel * pixel_words + at * words, words, 1, units * 0 + pixel, units + first)
                for pixel in range(pixels)
                for at, first in enumerate(range(0, channels, spec.units))
            ]
        if by_pixel:
            return [
                tile(
                    pixel * pixel_words + word,
                    size,
                    pixel_words,
                    pixel + units // lanes,
                    word * lanes + units % lanes,
                )
                for pixel in range(0, pixels, size)
                for word in range(pixel_words)
            ]
        words = -(-pixels * output.pitch // lanes)
        return [
            tile(word, min(size, words - word), 1, *np.divmod(word * lanes + units, output.pitch))
            for word in range(0, words, size)
        ]

    def _cycles(self, strips: list[_Strip]) -> int:
        """A guess, from each strip's first tile."""
        cycles = 0
        for strip in strips:
            each = len(self._rows(strip, strip.tiles[0], self._unpruned))
            cycles += len(strip.tiles) * (strip.count * len(self._task.rows) * each + _PASS_CYCLES)
        return cycles

    @cached_property
    def _unpruned(self) -> tuple[Integers, ...]:
        return tuple(np.broadcast_to(1, each.shape) for each in self._operation.weights)

    def _pass(self, strip: _Strip, tile: _Tile) -> Pass:
        spec, task, operation = self._spec, self._task, self._operation
        source, output = task.sources[0], task.output
        real = tile.channels >= 0
        first_word = strip.first_pixel * output.pitch // spec.lanes + tile.word
        return Pass(
            operation.layer,
            self._rows(strip, tile, operation.weights),
            columns=strip.count,
            lines=len(task.rows),
            reads=Walk(
                0,
                strip.pixels * self._stride[1] * source.pitch // spec.lanes,
                self._stride[0] * source.row_words,
            ),
            writes=Walk(
                output.address(task.rows.start) + first_word,
                strip.pixels * output.pitch // spec.lanes,
                output.row_words,
            ),
            words=tile.words,
            word_step=tile.word_step,
            bias=np.where(real, self._stored_bias[tile.channels], output.map.fill),
            shifts=np.where(real, operation.shifts[tile.channels], 0),
            span=output.map.span,
            wide=output.map.wide,
            even=operation.even,
            scale=self._scale,
        )

    @cached_property
    def _stored_bias(self) -> Integers:
        operation = self._operation
        return operation.bias - sum(
            source.offset(self._spec.widths) * weights.sum(axis=(0, 1, 2))
            for source, weights in zip(operation.sources, operation.weights, strict=True)
        )

    def _rows(self, strip: _Strip, tile: _Tile, kernels: tuple[Integers, ...]) -> Rows:
        """One sum for each place in the pool. All are equally long, as they share a bias."""
        spec, sums = self._spec, []
        for place in np.ndindex(self._operation.pool.kernel):
            parts = [
                self._taps(strip, tile, place, source, kernel)
                for source, kernel in zip(self._task.sources, kernels, strict=True)
            ]
            sums.append([np.concatenate(each) for each in zip(*parts, strict=True)])
        is_alone = len(sums) * strip.count * len(self._task.rows) == 1
        length = max(1 if is_alone else self._shortest, *(len(where) for where, _ in sums))
        addresses = np.tile(np.arange(length), (len(sums), 1))
        weights = np.zeros((len(sums), length, spec.lanes, spec.units), self._weight_type)
        for at, (where, values) in enumerate(sums):
            addresses[at, : len(where)], weights[at, : len(where)] = where, values
        count = np.arange(1, addresses.size + 1)
        weights = weights.reshape(-1, spec.lanes, spec.units)
        return Rows(addresses.ravel(), weights, count % length == 0, count == addresses.size)

    @property
    def _weight_type(self) -> np.dtype:
        return np.min_scalar_type(-1 << self._spec.widths.weight_bits - 1)

    def _taps(
        self, strip: _Strip, tile: _Tile, place: tuple[int, ...], source: Region, kernel: Integers
    ) -> tuple[Integers, NDArray[np.signedinteger]]:
        """The words that a sum reads from one source, and their weights. Zero rows are left out."""
        spec, operation, lanes = self._spec, self._operation, self._spec.lanes
        (units,) = np.nonzero(tile.channels >= 0)
        pixels, channels = tile.pixels[units], tile.channels[units]
        top, left = (
            operation.reach(axis, start, start + 1)[0] + place[axis] * operation.window.stride[axis]
            for axis, start in enumerate((self._task.rows.start, strip.first_pixel + pixels.min()))
        )
        height, width, inputs, count = kernel.shape
        # Values from the start of the first word read, for each unit, kernel column and input.
        first_word, skew = divmod(left * source.pitch, lanes)
        starts = (pixels - pixels.min()) * self._stride[1] * source.pitch + skew
        starts += channels // (count // operation.groups) * inputs
        offsets = np.arange(width)[:, None] * source.pitch + np.arange(inputs)
        words = (starts.max() + offsets.max()) // lanes + 1
        spread = np.zeros((height, words * lanes, spec.units), self._weight_type)
        spread[:, offsets[..., None] + starts, units] = kernel[..., channels]
        spread = spread.reshape(height, words, lanes, spec.units)
        row, word = np.nonzero(spread.any(axis=(2, 3)))
        return source.address(top) + row * source.row_words + first_word + word, spread[row, word]
