"""Gives each region an address that is free for as long as it is needed.

Rows are needed from when they are written until they are last read. So a map that is made band by
band can grow into the rows that its source has given up.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nearfab.accelerator.shared.regions import Region, Task

_MOST_WAYS = 200


class _Piece(NamedTuple):
    """Words of a region, and the first and the last task that need them."""

    start: int
    stop: int
    born: int
    dies: int


_Pieces = dict[Region, list[_Piece]]
_Bases = dict[Region, int]


def place(image: Region, tasks: list[Task], room: int) -> int:
    """Sets each region's base, and returns the words that they take together: more than `room`
    if no way was found."""
    pieces = _pieces(image, tasks)
    if (peak := _peak(pieces)) > room:
        return peak

    def top(bases: _Bases) -> int:
        return max(base + region.words for region, base in bases.items())

    by_size = sorted(pieces, key=lambda region: -region.words)
    best = min(_first_fit(by_size, pieces), _first_fit([*pieces], pieces), key=top)
    if top(best) > room:
        best = _search(pieces, room) or best
    for region, base in best.items():
        region.base = base
    return top(best)


def _peak(pieces: _Pieces) -> int:
    """The most words that are needed at once."""
    changes: Counter[int] = Counter()
    for piece in itertools.chain(*pieces.values()):
        changes[piece.born] += piece.stop - piece.start
        changes[piece.dies + 1] -= piece.stop - piece.start
    return max(itertools.accumulate(changes[time] for time in sorted(changes)))


def _pieces(image: Region, tasks: list[Task]) -> _Pieces:
    """The image arrives at time 0, and the tasks follow from 1."""
    writes: dict[Region, list[tuple[int, range]]] = defaultdict(list, {image: [(0, image.rows)]})
    reads: dict[Region, list[tuple[int, range]]] = defaultdict(list)
    for time, task in enumerate(tasks, 1):
        writes[task.output].append((time, task.rows))
        for region, rows in task.rows_read():
            reads[region].append((time, rows))
    return {
        region: [*_cut(region, written, reads[region] or [(len(tasks), region.rows)])]
        for region, written in writes.items()
    }


def _cut(
    region: Region, writes: list[tuple[int, range]], reads: list[tuple[int, range]]
) -> Iterator[_Piece]:
    """Padding is written just before the first read, so every row is needed then."""
    padded = reads[0][0]
    if len(writes) == len(reads) == 1:
        yield _Piece(0, region.words, writes[0][0], padded)
        return
    born = {row: time for time, rows in reversed(writes) for row in rows}
    dies = {row: time for time, rows in reads for row in rows}
    lives = ((born.get(row, padded), dies.get(row, padded)) for row in region.rows)
    start = 0
    for life, rows in itertools.groupby(lives):
        stop = start + len([*rows]) * region.row_words
        yield _Piece(start, stop + region.gap, *life)
        start = stop


def _free_bases(own: list[_Piece], placed: list[_Piece]) -> Iterator[tuple[int, float]]:
    """The lowest and the highest of each run of bases at which `own` meets nothing."""
    barred = sorted(
        (other.start - piece.stop, other.stop - piece.start)
        for piece in own
        for other in placed
        if other.born <= piece.dies and piece.born <= other.dies
    )
    lowest = 0
    for highest, next_free in barred:
        if lowest <= highest:
            yield lowest, highest
        lowest = max(lowest, next_free)
    yield lowest, math.inf


def _moved(own: list[_Piece], base: int) -> list[_Piece]:
    return [_Piece(base + start, base + stop, born, dies) for start, stop, born, dies in own]


def _first_fit(order: list[Region], pieces: _Pieces) -> _Bases:
    bases: _Bases = {}
    placed: list[_Piece] = []
    for region in order:
        bases[region], _ = next(_free_bases(pieces[region], placed))
        placed += _moved(pieces[region], bases[region])
    return bases


def _search(pieces: _Pieces, room: int) -> _Bases | None:
    """Places the regions as they are born, each at either end of a free run. Ways that leave the
    living pieces in the same places are the same from there on, so few have to be followed."""
    ways: dict[frozenset[_Piece], _Bases] = {frozenset(): {}}
    for region, own in pieces.items():
        born, longer = min(piece.born for piece in own), {}
        for placed, bases in ways.items():
            living = [piece for piece in placed if piece.dies >= born]
            for lowest, highest in _free_bases(own, living):
                highest = int(min(highest, room - region.words))
                for base in (lowest, highest) if lowest <= highest else ():
                    longer[frozenset(living + _moved(own, base))] = bases | {region: base}
        ways = dict(itertools.islice(longer.items(), _MOST_WAYS))
    return next(iter(ways.values()), None)
