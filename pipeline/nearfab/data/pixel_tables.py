"""A table with one image in each row: its label, and a column for each pixel."""

import re
from collections import Counter
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput
from nearfab.data.inspection import square_shape
from nearfab.data.parts import MAX_CLASSES, Source, Subset, Subsets, Unlabelled, check_size, words
from nearfab.data.tables import Table, is_index


def pixel_table_source(table: Table) -> Source:
    return Source([table.path], lambda: _read(table))


def _read(table: Table) -> Subsets:
    header = _header(table)
    split = table.split_column(header)
    label = table.label_column(header)
    columns = [
        column
        for column in range(table.width)
        if column not in (label, split) and not (header and is_index(header[column]))
    ]
    wordy, odd = _odd_columns(table, header, columns)
    if label is None:
        label = next((found[0] for found in (wordy, odd) if len(found) == 1), None)
    named = header and any(words(header[column]) for column in columns)
    if label is None and named and not (wordy or odd) and square_shape(len(columns)):
        raise Unlabelled(f"{table.path} has pixels but no label column.")
    if label is None and (wordy or odd[1:]):
        raise _unclear(table.path)
    columns = [column for column in columns if column != label]
    spare = {*wordy, *(odd if square_shape(len({*columns} - {*odd, *wordy})) else ())} - {label}
    columns = _in_order([column for column in columns if column not in spare], header)
    if len(columns) < 2:
        raise BadInput(f"{table.path} has neither pixels nor the names of image files that exist.")

    values, labels, roles, pick = bytearray(), [], [], itemgetter(*columns)
    for row in table.rows(header):
        roles.append(table.role(row, split))
        labels.append("" if label is None else table.label(row, label))
        values += _numbers(table, row[0], pick(row[1]), columns).tobytes()
        check_size(len(values), table.path)
    if not labels:
        raise BadInput(f"{table.path} has a header but no rows.")
    pixels = np.frombuffer(values, np.float32).reshape(len(labels), -1)
    found = np.array(labels)
    if label is None:
        first = _label_comes_first(pixels, table.path)
        found, pixels = (pixels[:, 0], pixels[:, 1:]) if first else (pixels[:, -1], pixels[:, :-1])
    notes = [f"Column {at + 1} of {table.path} is not pixels, and is left out." for at in spare]
    chosen = {role: np.array(roles) == role for role in sorted(set(roles))}
    return {
        role: Subset(
            table.path, pixels if rows.all() else pixels[rows], found[rows], None, notes[:]
        )
        for role, rows in chosen.items()
    }


def _header(table: Table) -> list[str] | None:
    """The first row, if it is mostly words or counts the columns, as pandas does by default."""
    cells = [cell.strip() for cell in table.head[0][1]]
    numbers = [number for number in map(table.number, cells) if number is not None]
    counts = len(numbers) > 3 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    if counts or 2 * len(numbers) < len(cells):
        if len(cells) < table.width:
            problem = f"the header has {len(cells)} columns, but the rows have {table.width}"
            raise table.fault(table.head[0][0], problem)
        return cells
    return None


def _odd_columns(
    table: Table, header: list[str] | None, columns: list[int]
) -> tuple[list[int], list[int]]:
    """Those that hold words, and those whose names are unlike pixel1, pixel2 and so on."""
    rows = [cells for _, cells in table.head[bool(header) :] if len(cells) == table.width]
    wordy = [c for c in columns if 2 * sum(table.number(r[c]) is None for r in rows) > len(rows)]
    stems = {column: tuple(words(header[column])) for column in columns} if header else {}
    uses = Counter(stems.values())
    return wordy, [column for column, stem in stems.items() if uses[stem] == 1]


def _in_order(columns: list[int], header: list[str] | None) -> list[int]:
    """pixel2 comes before pixel10, even in a table whose columns were sorted by name."""
    found = [re.fullmatch(r"(\D*)(\d{1,9})", header[at]) for at in columns] if header else []
    if not found or not all(found) or len({match[1] for match in found if match}) > 1:
        return columns
    numbers = [int(match[2]) for match in found if match]
    return [column for _, column in sorted(zip(numbers, columns, strict=True))]


def _numbers(
    table: Table, line: int, cells: tuple[str, ...], columns: list[int]
) -> NDArray[np.float32]:
    try:
        values = np.array(cells, np.float32)
    except ValueError:
        values = np.array(list(map(table.number, cells)), np.float32)
    if not np.isfinite(values).all():
        at = int(np.isfinite(values).argmin())
        found = repr(cells[at]) if cells[at].strip() else "empty"
        raise table.fault(line, f"column {columns[at] + 1} is {found}, where a number is needed")
    return values


def _label_comes_first(values: NDArray[Any], path: str) -> bool:
    """Whether the label is in the first column or the last. The signs of it must all agree."""
    ends = (values[:, 0], values[:, 1]), (values[:, -1], values[:, -2])
    counts = [np.unique(column, return_counts=True)[1] for column, _ in ends]
    possible = [
        bool((column == column.round()).all()) and 2 <= len(count) <= MAX_CLASSES
        for (column, _), count in zip(ends, counts, strict=True)
    ]
    signs = [possible]
    if all(possible):
        distinct = [len(count) for count in counts]
        signs += [
            # A corner pixel follows its neighbour, or is nearly always background, or is varied.
            [near.std() == 0 or np.corrcoef(column, near)[0, 1] < 0.6 for column, near in ends],
            [count.max() < 0.9 * len(values) for count in counts],
            [count < 3 * min(distinct) for count in distinct],
        ]
    votes = {bool(first) for first, last in signs if first != last}
    if len(votes) != 1:
        raise _unclear(path)
    return votes.pop()


def _unclear(path: str) -> BadInput:
    return BadInput(
        f"Cannot tell which column of {path} is the label. Give its name or position: "
        "--set data.label_column=0 for the first, or -1 for the last."
    )
