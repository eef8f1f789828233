"""Chooses which operations run band by band, where whole maps do not fit.

Only a band of each map inside such a *segment* is kept. Neighbouring bands share a few rows, which
are computed twice, and each band loads the weights again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from nearfab.accelerator.shared.operations import Operation
from nearfab.accelerator.shared.regions import Layout, hull

_LONGEST_SEGMENT = 16
_BAND_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_PRODUCTS_FOR_A_WEIGHT = 8
"""What loading a weight again is taken to cost. Most of that time is hidden."""


@dataclass(frozen=True)
class Segment:
    """The operations from `start` up to `stop`."""

    start: int
    stop: int
    bands: int = 1


def rows_needed(work: list[Operation], band: int, bands: int) -> dict[str, range]:
    """The rows of each map, padding included, that one band of the last output needs."""
    last = work[-1].output
    needed = {last.name: range(last.shape[0] * band // bands, last.shape[0] * (band + 1) // bands)}
    for each in reversed(work):
        rows = needed[each.output.name]
        inside = max(rows.start, 0), min(rows.stop, each.output.shape[0])
        for source in each.sources:
            needed[source.name] = hull(needed.get(source.name), *each.reach(source, 0, *inside))
    return needed


class Banding:
    def __init__(self, layout: Layout, work: list[Operation]) -> None:
        self._work = work
        maps = (layout.image, *(each.output for each in work))
        regions = {each.name: layout.region(each) for each in maps}
        self._words = {name: region.words for name, region in regions.items()}
        self._row_words = {name: region.row_words for name, region in regions.items()}
        self._born = {layout.image.name: -1}
        self._dies: dict[str, int] = {}
        for time, each in enumerate(work):
            self._born.setdefault(each.output.name, time)
            self._dies |= {used.name: time for used in (*each.sources, each.output)}
        self._whole = [
            sum(self._words[name] for name in self._alive(time, time + 1))
            for time in range(len(work))
        ]
        self._estimate = cache(self._estimate_once)

    def options(self, room: int) -> Iterator[list[Segment]]:
        """Ways to run all the work that should about fit `room` words, the cheapest first.

        The estimates are rough and memory fragments, so each leaves more to spare than the last.
        """
        target = 1.05 * room
        while found := self._cheapest(target):
            yield found
            target = min(0.98 * target, self._peak(found) - 1)

    def least_words(self) -> int:
        """About what the thriftiest way takes."""
        least = [0.0] + [math.inf] * len(self._work)
        for stop in range(1, len(least)):
            for each in self._ending_at(stop, 0):
                least[stop] = min(least[stop], max(least[each.start], self._estimate(each)[0]))
        return math.ceil(least[-1])

    def is_closed(self, start: int, stop: int) -> bool:
        """Whether only the last output of these operations is used by others."""
        inner = {each.output.name for each in self._work[start:stop]}
        inner.remove(self._work[stop - 1].output.name)
        return all(start <= self._born[name] and self._dies[name] < stop for name in inner)

    def _cheapest(self, target: float) -> list[Segment]:
        best: dict[int, tuple[float, list[Segment]]] = {0: (0, [])}
        for stop in range(1, len(self._work) + 1):
            for each in self._ending_at(stop, target):
                if each.start in best and (estimate := self._estimate(each))[0] <= target:
                    cost, before = best[each.start]
                    if stop not in best or cost + estimate[1] < best[stop][0]:
                        best[stop] = cost + estimate[1], [*before, each]
        return best.get(len(self._work), (0, []))[1]

    def _ending_at(self, stop: int, target: float) -> Iterator[Segment]:
        """Bands are tried only where whole maps would take more than `target` words."""
        yield Segment(stop - 1, stop)
        last = self._work[stop - 1].output
        counts = [count for count in _BAND_COUNTS if count <= last.shape[0] and not last.wide]
        for start in reversed(range(max(stop - _LONGEST_SEGMENT, 0), stop)):
            if self._work[start].output.shape[0] == 1:
                return  # Every band would need all of what that row is made from.
            if max(self._whole[start:stop]) > target and self.is_closed(start, stop):
                yield from (Segment(start, stop, count) for count in counts)

    def _peak(self, segments: list[Segment]) -> float:
        return max(self._estimate(each)[0] for each in segments)

    def _alive(self, start: int, stop: int) -> Iterator[str]:
        return (
            name for name, born in self._born.items() if born < stop and self._dies[name] >= start
        )

    def _estimate_once(self, segment: Segment) -> tuple[float, float]:
        """The words that it takes at once, and the products that it adds."""
        start, stop, bands = segment.start, segment.stop, segment.bands
        if bands == 1:
            return self._whole[start], 0
        work = self._work[start:stop]
        needed, last = rows_needed(work, bands // 2, bands), work[-1].output

        def band_words(name: str) -> int:
            return len(needed[name]) * self._row_words[name]

        # What is held in the first band and in the last: sources shrink, and the output grows.
        held, inner = [0, 0], [0] * len(work)
        for name in self._alive(start, stop):
            whole, born, dies = self._words[name], self._born[name], self._dies[name]
            if born < start:
                shrinks = dies < stop and name != last.name
                held[0] += whole
                held[1] += band_words(name) if shrinks else whole
            elif name == last.name:
                held[0] += band_words(name)
                held[1] += whole
            else:
                for time in range(born, dies + 1):
                    inner[time - start] += band_words(name)
        products = 0.0
        for each in work:
            rows, columns, _ = each.output.shape
            repeated = max(min(len(needed[each.output.name]), rows) * bands - rows, 0)
            reloaded = (bands - 1) * _PRODUCTS_FOR_A_WEIGHT
            products += each.weights[0].size * (repeated * columns + reloaded)
        return max(held) + max(inner), products
