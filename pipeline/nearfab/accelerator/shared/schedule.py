"""Where each map lies in memory, and in which order its rows are made.

A map is stored with its padding around it, so that the engine needs no logic for borders. Where
whole maps do not fit, the first operations run band by band, and only a band of each is kept.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nearfab.accelerator.shared.operations import Map, Operation
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core.errors import DoesNotFit

_MOST_CUTS = 12
_BAND_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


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
        """Of one row."""
        return -(-self.map.shape[1] * self.pitch // self.lanes)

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


@dataclass(frozen=True)
class Schedule:
    image: Region
    tasks: list[Task]

    @cached_property
    def lifetimes(self) -> dict[Region, range]:
        """In tasks. The image arrives before the first."""
        found = {self.image: range(1)}
        for time, task in enumerate(self.tasks, 1):
            for region in (*task.sources, task.output):
                found[region] = _hull(found.get(region), time, time + 1)
        return found

    @property
    def words(self) -> int:
        return max(region.base + region.words for region in self.lifetimes)


def find_schedule(spec: EngineSpec, image: Map, work: list[Operation], room: int) -> Schedule:
    """The one that does the least work twice, of those whose maps fit in `room` words."""
    memory, least = _Memory(spec, image, work), math.inf
    for count, bands in band_options(work):
        schedule = memory.schedule(count, bands)
        if (words := _peak(schedule)) <= room and (words := _place(schedule)) <= room:
            return schedule
        least = min(least, words)
    size = spec.lanes * spec.widths.value_bits // 8
    raise DoesNotFit(
        f"Even band by band its maps take {least * size:,} bytes, and there is room "
        f"for {max(room, 0) * size:,}"
    )


def band_options(work: list[Operation]) -> Iterator[tuple[int, int]]:
    """How many operations run in how many bands: none first, then ever more work done twice."""
    yield 0, 1
    cuts = [count for count in range(2, len(work)) if _is_closed(work, count)]
    options = [
        (count, bands)
        for count in cuts[:_MOST_CUTS]
        for bands in _BAND_COUNTS
        if bands <= work[count - 1].output.shape[0]
    ]
    yield from sorted(options, key=lambda option: _repeated_work(work, *option))


def _is_closed(work: list[Operation], count: int) -> bool:
    """Whether the last of the first `count` operations is the only one that is read later."""
    inner = {each.output.name for each in work[: count - 1]}
    return not any(source.name in inner for each in work[count:] for source in each.sources)


def _bands(work: list[Operation], bands: int) -> Iterator[dict[str, range]]:
    """For each band of the last output, the rows of each map that it needs, padding included."""
    last = work[-1].output
    for band in range(bands):
        start, stop = (last.shape[0] * edge // bands for edge in (band, band + 1))
        needed = {last.name: range(start, stop)}
        for each in reversed(work):
            rows = needed[each.output.name]
            start, stop = each.reach(0, max(rows.start, 0), min(rows.stop, each.output.shape[0]))
            for source in each.sources:
                needed[source.name] = _hull(needed.get(source.name), start, stop)
        yield needed


def _hull(rows: range | None, start: int, stop: int) -> range:
    return range(min(start, rows.start), max(stop, rows.stop)) if rows else range(start, stop)


def _repeated_work(work: list[Operation], count: int, bands: int) -> int:
    """In products, counting the loading of a weight as one."""
    repeated = 0
    for needed in _bands(work[:count], bands):
        for each in work[:count]:
            rows, columns, _ = each.output.shape
            extra = len(needed[each.output.name]) - rows / bands
            repeated += round(each.weights[0].size * (1 + max(extra, 0) * columns))
    return repeated


class _Memory:
    def __init__(self, spec: EngineSpec, image: Map, work: list[Operation]) -> None:
        self._spec, self._image, self._work = spec, image, work
        self._rows = {each.name: range(each.shape[0]) for each in (image, *self._outputs(work))}
        # One address walks all terms of a sum, so maps of one size have the same gap.
        self._gaps: dict[tuple[int, int], int] = defaultdict(int)
        self._reads_gap: set[str] = set()
        for each in work:
            rows, columns = (each.reach(axis, 0, each.output.shape[axis]) for axis in (0, 1))
            for source in each.sources:
                self._rows[source.name] = _hull(self._rows[source.name], *rows)
                if (pixels := max(-columns[0], columns[1] - source.shape[1])) > 0:
                    words = -(-pixels * spec.pitch(source.shape[2]) // spec.lanes)
                    self._gaps[source.shape[1:]] = max(self._gaps[source.shape[1:]], words)
                    self._reads_gap.add(source.name)

    @staticmethod
    def _outputs(work: list[Operation]) -> list[Map]:
        return [each.output for each in work]

    def schedule(self, count: int, bands: int) -> Schedule:
        """The first `count` operations run in `bands` bands."""
        work, tasks = self._work, []
        whole = [self._image, *self._outputs(work[max(count - 1, 0) :])]
        regions = {each.name: self._region(each, self._rows[each.name]) for each in whole}

        def add(operation: Operation, rows: range) -> None:
            sources = tuple(regions[source.name] for source in operation.sources)
            tasks.append(Task(operation, sources, regions[operation.output.name], rows))

        for needed in _bands(work[:count], bands) if count else ():
            for each in work[: count - 1]:
                band = regions[each.output.name] = self._region(
                    each.output, needed[each.output.name]
                )
                add(each, band.inside)
            add(work[count - 1], needed[work[count - 1].output.name])
        for each in work[count:]:
            add(each, range(each.output.shape[0]))
        return Schedule(regions[self._image.name], tasks)

    def _region(self, of: Map, rows: range) -> Region:
        spec = self._spec
        if of.wide:
            pitch = -(-of.shape[2] // spec.units) * spec.units * spec.widths.pieces
            return Region(of, rows, spec.lanes, pitch, 0, False)
        pitch, gap = spec.pitch(of.shape[2]), self._gaps[of.shape[1:]]
        return Region(of, rows, spec.lanes, pitch, gap, of.name in self._reads_gap)


def _peak(schedule: Schedule) -> int:
    """The most words that are in use at once: no placement can do with fewer."""
    used = [0] * (len(schedule.tasks) + 1)
    for region, lifetime in schedule.lifetimes.items():
        for time in lifetime:
            used[time] += region.words
    return max(used)


def _place(schedule: Schedule) -> int:
    """Gives each region the lowest address that is free for its lifetime. Returns the top."""
    lives = schedule.lifetimes

    def placed(order: list[Region]) -> dict[Region, int]:
        bases: dict[Region, int] = {}
        for region in order:
            taken = sorted(
                (base, base + other.words)
                for other, base in bases.items()
                if lives[other].start < lives[region].stop
                and lives[region].start < lives[other].stop
            )
            bases[region] = 0
            for start, stop in taken:
                if start < bases[region] + region.words:
                    bases[region] = max(bases[region], stop)
        return bases

    def top(bases: dict[Region, int]) -> int:
        return max(base + region.words for region, base in bases.items())

    by_size = sorted(lives, key=lambda region: -region.words)
    best = min(placed(by_size), placed([*lives]), key=top)
    for region, base in best.items():
        region.base = base
    return top(best)
