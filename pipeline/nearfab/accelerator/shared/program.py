"""Passes as the words that the engine's loader reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from amaranth.lib.data import StructLayout

from nearfab.accelerator.shared.passes import Pass, Rows, Walk
from nearfab.accelerator.shared.spec import LONGEST_RUN, EngineSpec, Mode, Run
from nearfab.core.integer import Integers

HEADER_CYCLES = 2


@dataclass(frozen=True, eq=False)
class Runs:
    """A pass's rows, cut where their addresses jump or their kind changes."""

    starts: Integers
    counts: Integers
    kinds: Integers
    planes: Integers
    """The width of each run's weights."""
    words: int
    """Of the whole pass, with its headers and its table."""
    cycles: int
    """For the loader, if it never waits for a word."""
    late_words: int
    """The last ones, which wait for all earlier passes: lookup tables, and what follows them."""

    @property
    def weighted_rows(self) -> int:
        return int(self.counts[self.kinds != Run.ZERO].sum())


def runs_of(spec: EngineSpec, each: Pass) -> Runs:
    rows, table = each.rows, _table_words(spec, each)
    if not len(rows):
        none = np.zeros(0, np.int64)
        return Runs(none, none, none, none, 1 + table, HEADER_CYCLES + table, 0)
    used = rows.weights != 0
    kinds = np.where(used.any(axis=(1, 2)), Run.DIAGONAL, Run.ZERO)
    kinds[(used & ~spec.diagonal).any(axis=(1, 2))] = Run.DENSE
    jumps = (np.diff(rows.addresses) != 1) | (np.diff(kinds) != 0) | (rows.ends | rows.commits)[:-1]
    index = np.arange(len(rows))
    begun = np.maximum.accumulate(index * np.append(True, jumps))
    (starts,) = np.nonzero((index - begun) % LONGEST_RUN == 0)
    counts, kinds = np.diff(starts, append=len(rows)), kinds[starts]
    sizes = np.maximum(rows.weights, ~rows.weights).max(axis=(1, 2))
    planes = np.frexp(np.maximum.reduceat(sizes, starts))[1].astype(np.int64) + 1
    in_word = np.where(kinds == Run.DENSE, spec.dense_planes, spec.diagonal_planes)
    row_words = -(-planes // in_word) * (kinds != Run.ZERO)
    loads = [8 * len(run) // spec.lookup_word_bits for _, stored in each.loads for _, run in stored]
    headers, tables = len(starts) + len(loads) + 1, sum(loads) + table
    words = headers + int(counts @ row_words) + tables
    cycles = HEADER_CYCLES * headers + int(counts @ planes) + tables
    return Runs(starts, counts, kinds, planes, words, cycles, (len(loads) + tables) * bool(loads))


def encode(
    spec: EngineSpec, passes: Sequence[Pass], streamed: Sequence[bool]
) -> tuple[bytes, bytes]:
    """The resident and the streamed part. A header is read from where the words before it were."""
    parts, source = (bytearray(), bytearray()), not spec.has_resident
    assert streamed[-1] == source, "a frame must start as a reset does"
    for each, is_streamed, missing in zip(passes, streamed, _shortfalls(spec, passes), strict=True):
        for header, words in _runs(spec, each, missing):
            parts[source].extend(
                _word(spec, _packed(spec.header, header | {"streamed": is_streamed}))
            )
            source = is_streamed
            parts[source].extend(words)
    return bytes(parts[0]), bytes(parts[1])


def _shortfalls(spec: EngineSpec, passes: Sequence[Pass]) -> Iterator[Integers]:
    """By how much each unit's first total of a pass falls short. Earlier passes may begin it."""

    def of(rows: Rows) -> Integers:
        counts = spec.falls_short(np.roll(rows.commits & ~rows.ends, 1))
        return (spec.widths.in_logic.shortfall(rows.weights) * counts).sum(axis=(0, 1))

    carried = np.zeros(spec.units, np.int64)
    for each in passes:
        rows, ends = each.rows, np.flatnonzero(each.rows.ends) + 1
        if each.mode != Mode.COMPUTE or spec.dsp_units == spec.units:
            yield carried
        elif len(ends):
            yield carried + of(rows[: ends[0]])
            carried = of(rows[ends[-1] :])
        else:
            yield carried
            carried = carried + of(rows) * each.positions


def _table_words(spec: EngineSpec, each: Pass) -> int:
    return (spec.descriptor_words + spec.finish_steps * _has_entries(each)) * spec.table_parts


def _has_entries(each: Pass) -> bool:
    return each.mode == Mode.COMPUTE and bool(each.rows.ends.any())


def _runs(
    spec: EngineSpec, each: Pass, missing: Integers
) -> Iterator[tuple[dict[str, int], bytes]]:
    def header(kind: int, count: int, planes: int, **tap: int) -> dict[str, int]:
        lengths = {"count": count - 2, "planes": planes - 2}
        return {"kind": kind, "tap": _packed(spec.tap, tap), **lengths}

    rows, runs = each.rows, runs_of(spec, each)
    for start, count, kind, planes in zip(
        runs.starts, runs.counts, runs.kinds, runs.planes, strict=True
    ):
        part = rows[start : start + count]
        tap = {"ends": part.ends[-1], "commits": part.commits[-1]}
        tap["address"] = each.reads.start + part.addresses[0]
        yield header(kind, count, planes, **tap), _planes(spec, part.weights, kind, planes)
    size = spec.lookup_word_bits // 8
    for slot, stored in each.loads:
        for first, run in stored:
            starts = range(0, len(run), size)
            words = b"".join(run[at : at + size].ljust(spec.word_bits // 8, b"\0") for at in starts)
            yield (
                header(Run.LOOKUP, len(starts), 1, address=slot * spec.lookup_words + first),
                words,
            )
    table, parts = [*_entries(spec, each, missing), *_descriptor(spec, each)], spec.table_parts
    first = spec.finish_steps + spec.descriptor_words - len(table)
    words = b"".join(value.to_bytes(parts * spec.word_bits // 8, "little") for value in table)
    yield header(Run.TABLE, len(table) * parts, 1, address=first * parts), words


def _planes(spec: EngineSpec, weights: np.ndarray, kind: int, planes: int) -> bytes:
    if kind == Run.ZERO:
        return b""
    if kind == Run.DIAGONAL:
        values, in_word = weights.sum(axis=1), spec.diagonal_planes
    else:
        values, in_word = weights.transpose(0, 2, 1).reshape(len(weights), -1), spec.dense_planes
    places = np.arange(-(-planes // in_word) * in_word, dtype=np.int8)
    bits = (values[:, None] >> places[:, None] & 1).reshape(-1, in_word * values.shape[1])
    padded = np.pad(bits.astype(np.uint8), ((0, 0), (0, spec.word_bits - bits.shape[1])))
    return np.packbits(padded, axis=1, bitorder="little").tobytes()


def _entries(spec: EngineSpec, each: Pass, missing: Integers) -> Iterator[int]:
    if not _has_entries(each):
        return
    shifts = np.minimum(each.shifts, spec.widths.longest_shift) + spec.widths.guard_bits
    slots = each.slots or (0,) * spec.units
    entries = [
        _packed(spec.entry, {"bias": bias, "shift": shift, "lookup": slot})
        for bias, shift, slot in zip(each.bias + missing, shifts, slots, strict=True)
    ]
    for first in range(0, spec.units, spec.finishers):
        step = entries[first : first + spec.finishers]
        yield sum(entry << at * spec.entry.size for at, entry in enumerate(step))


def _descriptor(spec: EngineSpec, each: Pass) -> Iterator[int]:
    def line_jump(walk: Walk) -> int:
        return walk.line - (each.columns - 1) * walk.column

    written = (each.words - 1) * each.word_step
    fields = {
        "mode": each.mode,
        "rows": len(each.rows) - 2,
        "columns": each.columns - 2,
        "lines": each.lines - 2,
        "read_column_jump": each.reads.column,
        "read_line_jump": line_jump(each.reads),
        "write_address": each.writes.start,
        "write_word_jump": each.word_step,
        "write_column_jump": each.writes.column - written,
        "write_line_jump": line_jump(each.writes) - written,
        "last_word": each.words - 1,
        "low": each.span.low,
        "high": each.span.high,
        "offset": each.offset,
        "wide": each.wide,
        "even": each.even,
        "ends_frame": each.ends_frame,
        "looks_up": bool(each.tables),
        "gate_stays": each.gate_stays,
    }
    if scale := each.scale:
        fields["scales_negative"], fields["scales_positive"] = True, not scale.only_negative
        fields["scale_steps"] = scale.bits - 1
        fields["scale"] = int(f"{scale.numerator:0{scale.bits}b}"[::-1], 2)
    # The words are shifted in from the top.
    spare = spec.descriptor_words * spec.table_bits - spec.descriptor.size
    bits = _packed(spec.descriptor, fields) << spare
    for word in range(spec.descriptor_words):
        yield bits >> word * spec.table_bits & (1 << spec.table_bits) - 1


def _packed(layout: StructLayout, values: Mapping[str, int]) -> int:
    """Addresses wrap, and so do sums whose total fits."""
    fields = ((layout[name], int(value)) for name, value in values.items())
    return sum(value % (1 << field.width) << field.offset for field, value in fields)


def _word(spec: EngineSpec, value: int) -> bytes:
    return value.to_bytes(spec.word_bits // 8, "little")
