"""Gives each region an address that is free for as long as it is needed.

Rows are needed from when they are written until they are last read. So a map that is made band by
band can grow into the rows that its source has given up.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nearfab.accelerator.shared.regions import Region, Task


class _Piece(NamedTuple):
    """Words of a region, and the first and the last task that need them."""

    start: int
    stop: int
    born: int
    dies: int


def place(image: Region, tasks: list[Task]) -> int:
    """Sets each region's base. Returns the words that they take together."""
    pieces = _pieces(image, tasks)
    by_size = sorted(pieces, key=lambda region: -region.words)
    # A map has to lie below the source that it grows into, so the later one is placed first.
    backwards = sorted(pieces, key=lambda region: len(pieces[region]) > 1)[::-1]

    def top(bases: dict[Region, int]) -> int:
        return max(base + region.words for region, base in bases.items())

    best = min((_first_fit(order, pieces) for order in (by_size, [*pieces], backwards)), key=top)
    for region, base in best.items():
        region.base = base
    return top(best)


def _pieces(image: Region, tasks: list[Task]) -> dict[Region, list[_Piece]]:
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


def _first_fit(order: list[Region], pieces: dict[Region, list[_Piece]]) -> dict[Region, int]:
    bases: dict[Region, int] = {}
    placed: list[_Piece] = []
    for region in order:
        # The bases, between these ends, at which one of its pieces would meet another.
        barred = sorted(
            (other.start - own.stop, other.stop - own.start)
            for own in pieces[region]
            for other in placed
            if other.born <= own.dies and own.born <= other.dies
        )
        base = 0
        for above, below in barred:
            if above < base:
                base = max(base, below)
        bases[region] = base
        placed += [_Piece(base + own.start, base + own.stop, *own[2:]) for own in pieces[region]]
    return bases
