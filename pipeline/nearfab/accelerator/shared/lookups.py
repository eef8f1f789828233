"""Lookup tables as the engine stores them, and when each is loaded."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nearfab.accelerator.shared.passes import Pass, StoredTable
from nearfab.accelerator.shared.spec import LONGEST_RUN, EngineSpec
from nearfab.core.integer import Integers


def stored_table(spec: EngineSpec, results: Integers, first: int) -> StoredTable:
    """`results` are the stored values for the inputs from `first` on. An input's low bits are its
    place, and words that no input reaches are left out."""
    bits, size = spec.widths.value_bits, 1 << spec.widths.lookup_bits
    places = np.arange(first, first + len(results)) % size
    values = np.zeros(size, f"<u{bits // 8}")
    values[places] = results
    words = values.reshape(spec.lookup_words, -1)
    used = np.unique(places // words.shape[1])
    cuts = np.flatnonzero((np.diff(used) != 1) | (used[1:] % LONGEST_RUN == 0)) + 1
    return tuple((int(run[0]), words[run].tobytes()) for run in np.split(used, cuts))


def with_slots(spec: EngineSpec, passes: list[Pass]) -> Iterator[Pass]:
    """A table that is not held takes the slot of the one whose next use is furthest off."""
    needs = [[*dict.fromkeys(filter(None, each.tables))] for each in passes]
    uses: dict[StoredTable, deque[int]] = defaultdict(deque)
    for time, tables in enumerate(needs):
        for table in tables:
            uses[table].append(time)
    held: dict[StoredTable, int] = {}

    def next_use(table: StoredTable) -> int:
        return next(itertools.chain(uses[table], [len(passes)]))

    for each, tables in zip(passes, needs, strict=True):
        assert len(tables) <= spec.lookup_slots
        missing = [table for table in tables if table not in held]
        for table in missing:
            is_full = len(held) == spec.lookup_slots
            held[table] = held.pop(max(held, key=next_use)) if is_full else len(held)
        for table in tables:
            uses[table].popleft()
        slots = tuple(held[table] if table else 0 for table in each.tables)
        loads = tuple((held[table], table) for table in missing)
        yield replace(each, slots=slots, loads=loads) if tables else each
