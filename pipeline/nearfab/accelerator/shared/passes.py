"""A pass: one tile of units, which runs its rows at each of a grid of positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from nearfab.accelerator.shared.operations import Scale
from nearfab.accelerator.shared.spec import EngineSpec, Mode
from nearfab.core.integer import Integers, Span

_NOTHING = Span(0, 0)

StoredTable = tuple[tuple[int, bytes], ...]
"""A lookup table as runs of words, each with the place of its first."""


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
    offset: bool = False
    """Whether the clamped values are stored with their top bit flipped."""
    gate_stays: bool = False
    tables: tuple[StoredTable | None, ...] = ()
    """For each unit, if the pass looks its values up. None where the result does not matter."""
    slots: tuple[int, ...] = ()
    """Where each of `tables` is held."""
    loads: tuple[tuple[int, StoredTable], ...] = ()
    """The tables that it first puts in their slots."""

    @property
    def positions(self) -> int:
        return self.columns * self.lines


def finish_cycles(spec: EngineSpec, wide: bool, scale: Scale | None) -> int:
    """For the totals of one sum. The next must not come sooner."""
    return (
        spec.finish_steps * (spec.widths.pieces if wide else 1) * (scale.bits + 2 if scale else 1)
    )


def zero_rows(spec: EngineSpec, count: int, addresses: Integers | None = None) -> Rows:
    last = np.arange(count) == count - 1
    weights = np.zeros((count, spec.lanes, spec.units), np.int8)
    return Rows(np.arange(count) if addresses is None else addresses, weights, last, last)


def _part(whole: Pass, column: int, line: int, columns: int, lines: int) -> Pass:
    reads, writes = (
        replace(walk, start=walk.start + column * walk.column + line * walk.line)
        for walk in (whole.reads, whole.writes)
    )
    columns, lines = min(columns, whole.columns - column), min(lines, whole.lines - line)
    return replace(whole, columns=columns, lines=lines, reads=reads, writes=writes)


def within_loops(spec: EngineSpec, whole: Pass) -> Iterator[Pass]:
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
            yield replace(part, rows=whole.rows[first : first + chunk])
