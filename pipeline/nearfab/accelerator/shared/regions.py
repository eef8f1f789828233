"""How a map lies in memory: with its padding around it, so that borders need no logic."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from nearfab.accelerator.shared.operations import Map, Operation
from nearfab.accelerator.shared.spec import EngineSpec


@dataclass(eq=False)
class Region:
    """The memory of some rows of a map. A gap lies before, between and after them."""

    map: Map
    rows: range
    """Those above and below the map are padding."""
    lanes: int
    pitch: int
    gap: int
    """In words. It is the padding to the right of one row, and to the left of the next."""
    reads_gap: bool
    base: int = 0

    @property
    def used_words(self) -> int:
        """Of one row, with as many more pixels as make it end on a word."""
        group = math.lcm(self.pitch, self.lanes)
        return -(-self.map.shape[1] * self.pitch // group) * group // self.lanes

    @property
    def row_words(self) -> int:
        return self.used_words + self.gap

    @property
    def words(self) -> int:
        return len(self.rows) * self.row_words + self.gap

    @property
    def inside(self) -> range:
        return range(max(self.rows.start, 0), min(self.rows.stop, self.map.shape[0]))

    def address(self, row: int) -> int:
        """Of the row's first pixel."""
        return self.base + self.gap + (row - self.rows.start) * self.row_words


@dataclass(frozen=True, eq=False)
class Task:
    """Makes some rows of an operation's output."""

    operation: Operation
    sources: tuple[Region, ...]
    output: Region
    rows: range

    def rows_read(self) -> Iterator[tuple[Region, range]]:
        operation = self.operation
        for source, region in zip(operation.sources, self.sources, strict=True):
            yield region, range(*operation.reach(source, 0, self.rows.start, self.rows.stop))


def hull(rows: range | None, start: int, stop: int) -> range:
    return range(min(start, rows.start), max(stop, rows.stop)) if rows else range(start, stop)


class Layout:
    """The padding that each map needs."""

    def __init__(self, spec: EngineSpec, image: Map, work: list[Operation]) -> None:
        self._spec, self.image = spec, image
        maps = (image, *(each.output for each in work))
        self._rows = {each.name: range(each.shape[0]) for each in maps}
        # One address walks all terms of a sum, so maps of one size have the same gap.
        self._gaps: dict[tuple[int, int], int] = defaultdict(int)
        self._reads_gap: set[str] = set()
        for each in work:
            for source in each.sources:
                rows, columns = (each.reach(source, n, 0, each.output.shape[n]) for n in (0, 1))
                self._rows[source.name] = hull(self._rows[source.name], *rows)
                if (pixels := max(-columns[0], columns[1] - source.shape[1])) > 0:
                    words = -(-pixels * self._pitch(source) // spec.lanes)
                    self._gaps[source.shape[1:]] = max(self._gaps[source.shape[1:]], words)
                    self._reads_gap.add(source.name)

    def region(self, of: Map, rows: range | None = None) -> Region:
        """For some rows, or for all."""
        rows = self._rows[of.name] if rows is None else rows
        gap = 0 if of.wide else self._gaps[of.shape[1:]]
        return Region(of, rows, self._spec.lanes, self._pitch(of), gap, of.name in self._reads_gap)

    def _pitch(self, of: Map) -> int:
        spec = self._spec
        if of.wide:
            return -(-of.shape[2] // spec.units) * spec.units * spec.widths.pieces
        return spec.image_pitch if of.name == self.image.name else spec.pitch(of.shape[2])
