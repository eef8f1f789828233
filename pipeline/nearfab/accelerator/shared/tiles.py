"""The ways to share a task's outputs among the units.

A position makes a few neighbouring pixels: enough for what it reads and writes to start on a word.
The units of a tile may belong to different pixels of it. That keeps the array busy on depthwise
layers, and on images with fewer channels than the array has lanes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nearfab.accelerator.shared.regions import Task
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core.integer import Integers


@dataclass(frozen=True)
class Tile:
    word: int
    """The first that it writes, counted from its position's."""
    words: int
    word_step: int
    pixels: Integers
    """For each unit, within the position."""
    channels: Integers
    """For each unit, of the operation's. -1 where it has no output to make, and makes padding."""


@dataclass(frozen=True)
class Strip:
    """Positions side by side, each of `pixels` pixels."""

    first_pixel: int
    pixels: int
    count: int
    tiles: list[Tile]


class Arrangements:
    """Each is the strips that make `columns` of the task's output."""

    def __init__(self, spec: EngineSpec, task: Task, columns: range) -> None:
        self._spec, self._task, self._operation, self._columns = spec, task, task.operation, columns
        steps = (task.operation.stride[1] * task.sources[0].pitch, task.output.pitch)
        self._least_pixels = math.lcm(*(spec.lanes // math.gcd(spec.lanes, step) for step in steps))
        self._tile_words = (spec.gate_units if task.operation.gated else spec.units) // spec.lanes

    def __iter__(self) -> Iterator[list[Strip]]:
        spec, output, least = self._spec, self._task.output, self._least_pixels
        size = self._tile_words
        yield self._strips(least, by_pixel=False)
        if output.map.wide or len(self._columns) == 1:
            return
        words = least * output.pitch // spec.lanes
        if words % size and not self._is_part:
            yield self._strips(least * size // math.gcd(words, size), by_pixel=False)
        is_starved = self._operation.groups > 1 or self._is_part
        if output.pitch > spec.lanes and size > 1 and is_starved:
            yield self._strips(math.lcm(least, size), by_pixel=True)

    @property
    def _is_part(self) -> bool:
        """Whether other operations write the rest of each pixel."""
        spec, output = self._spec, self._task.output
        return output.pitch > spec.lanes and self._pixel_words < output.pitch // spec.lanes

    @property
    def _pixel_words(self) -> int:
        """That this operation writes."""
        return -(-self._operation.units // self._spec.lanes)

    def _strips(self, pixels: int, by_pixel: bool) -> list[Strip]:
        first, (count, rest) = self._columns.start, divmod(len(self._columns), pixels)
        strips = [Strip(first, pixels, count, self._tiles(pixels, by_pixel))] if count else []
        if rest:
            strips.append(Strip(first + count * pixels, rest, 1, self._tiles(rest, False)))
        return strips

    def _tiles(self, pixels: int, by_pixel: bool) -> list[Tile]:
        spec, output, channels = self._spec, self._task.output, self._operation.units
        lanes, size, units = spec.lanes, self._tile_words, np.arange(spec.units)
        step, own = output.pitch // lanes, self._pixel_words

        def tile(word: int, words: int, step: int, pixel: Integers, channel: Integers) -> Tile:
            real = (pixel < pixels) & (channel < channels) & (units < words * lanes)
            return Tile(word, words, step, pixel, np.where(real, channel, -1))

        if output.map.wide:
            words = size * spec.widths.pieces
            return [
                tile(pixel * step + at * words, words, 1, units * 0 + pixel, units + first)
                for pixel in range(pixels)
                for at, first in enumerate(range(0, channels, spec.units))
            ]
        if by_pixel:
            return [
                tile(
                    pixel * step + word,
                    size,
                    step,
                    pixel + units // lanes,
                    word * lanes + units % lanes,
                )
                for pixel in range(0, pixels, size)
                for word in range(own)
            ]
        if self._is_part:
            return [
                tile(
                    pixel * step + word,
                    min(size, own - word),
                    1,
                    units * 0 + pixel,
                    word * lanes + units,
                )
                for pixel in range(pixels)
                for word in range(0, own, size)
            ]
        words = -(-pixels * output.pitch // lanes)
        return [
            tile(word, min(size, words - word), 1, *np.divmod(word * lanes + units, output.pitch))
            for word in range(0, words, size)
        ]
