"""A table with one sample in each row: its label, and a column for each value or one for all."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput
from nearfab.data.flat_rows import square_shape
from nearfab.data.logs import refuse_log
from nearfab.data.parts import MAX_CLASSES, Source, Subset, Subsets, check_size, unlabelled, words
from nearfab.data.tables import Row, Table, is_index

_PACKING = re.compile(r"[\s,;\[\]()]+")
_LEAST_PACKED = 8
_COLOURS = ({"r", "g", "b"}, {"red", "green", "blue"})


def pixel_table_source(table: Table) -> Source:
    return Source([table.path], lambda: _read(table))


def _read(table: Table) -> Subsets:
    header = _header(table)
    split, group = table.split_column(header), table.group_column(header)
    columns = [
        column
        for column in range(table.width)
        if column not in (split, group) and not (header and is_index(header[column]))
    ]
    packed = _packed_column(table, columns)
    if packed is None and not table.settings.stored_shape:
        refuse_log(table, header, columns)
    label = table.label_column(header, [column for column in columns if column != packed])
    columns = [column for column in columns if column not in (label, packed)]
    if packed is None:
        label, columns, spare, labelled = _divided(table, header, label, columns)
        values_of = _column_reader(table, columns)
    else:
        if label is None and len(columns) > 1:
            raise table.unclear_label(header, columns)
        label = columns.pop() if label is None and columns else label
        spare, labelled, values_of = columns, label is not None, _packed_reader(table, packed)

    values, labels, roles, groups = bytearray(), [], [], []
    for row in table.rows(header):
        roles.append(table.role(row, split))
        labels.append("" if label is None else table.label(row, label))
        groups.append("" if group is None else table.group(row, group))
        values += values_of(row).tobytes()
        check_size(len(values), table.path)
    if not labels:
        raise BadInput(f"{table.path} has a header but no rows.")
    pixels = np.frombuffer(values, np.float32).reshape(len(labels), -1)
    if not labelled:
        raise unlabelled(f"{table.path} has pixels but no label column.", table.path, pixels)
    found = np.array(labels)
    if label is None:
        if (first := _label_comes_first(pixels)) is None:
            raise table.unclear_label(header, [columns[0], columns[-1]])
        found, pixels = (pixels[:, 0], pixels[:, 1:]) if first else (pixels[:, -1], pixels[:, :-1])
    elif header and packed is None and not table.settings.stored_shape:
        pixels = _as_channels(pixels, [header[column] for column in columns])
    notes = [f"Column {at + 1} of {table.path} is not pixels, and is left out." for at in spare]
    chosen = {role: np.array(roles) == role for role in sorted(set(roles))}
    return {
        role: Subset(
            table.path,
            pixels if rows.all() else pixels[rows],
            found[rows],
            warnings=notes[:],
            groups=None if group is None else np.array(groups)[rows],
        )
        for role, rows in chosen.items()
    }


def _divided(
    table: Table, header: list[str] | None, label: int | None, columns: list[int]
) -> tuple[int | None, list[int], list[int], bool]:
    """The label's column, those of the values, the spare ones, and whether there is any label.

    With no column for it, the label is the first or the last of the values.
    """
    wordy, odd = table.wordy_columns(header, columns), _odd_columns(header, columns)
    if label is None:
        label = next((found[0] for found in (wordy, odd) if len(found) == 1), None)
    if label is None and (wordy or odd):
        raise table.unclear_label(header, wordy or odd)
    named = header and any(words(header[column]) for column in columns)
    labelled = label is not None or not (named and square_shape(len(columns)))
    # Beside a run of numbered columns, one such as "user" or "time" is no part of the sample.
    numbered = len({*columns} - {*odd, *wordy}) >= max(4 * len(odd), 16)
    spare = sorted({*wordy, *(odd if numbered else ())} - {label})
    columns = _in_order([column for column in columns if column not in (label, *spare)], header)
    if len(columns) < 2:
        raise BadInput(f"{table.path} has neither pixels nor the names of image files that exist.")
    return label, columns, spare, labelled


def _packed_column(table: Table, columns: list[int]) -> int | None:
    """The column that holds a whole sample in each cell, as in "70 80 82" or "[70, 80, 82]"."""
    cells = table.head[len(table.head) // 2][1]
    found = [at for at in columns if at < len(cells) and _is_packed(cells[at])]
    if len(found) > 1:
        raise BadInput(
            f"Columns {found[0] + 1} and {found[1] + 1} of {table.path} each hold a whole sample. "
            "Keep one; or, if they are channels, save samples x steps x channels in an .npz."
        )
    return found[0] if found else None


def _is_packed(cell: str) -> bool:
    return len(cell) >= 2 * _LEAST_PACKED - 1 and bool(
        re.match(rf"[\[(\s]*(?:[-+.\deE]++{_PACKING.pattern}+){{{_LEAST_PACKED - 1}}}", cell)
    )


def _column_reader(table: Table, columns: list[int]) -> Callable[[Row], NDArray[np.float32]]:
    pick = itemgetter(*columns)
    return lambda row: _numbers(table, row[0], pick(row[1]), lambda at: f"column {columns[at] + 1}")


def _packed_reader(table: Table, column: int) -> Callable[[Row], NDArray[np.float32]]:
    def unpacked(cells: list[str]) -> list[str]:
        return _PACKING.sub(" ", cells[column]).split()

    lengths = Counter(len(unpacked(cells)) for _, cells in table.head if len(cells) > column)
    usual = max(lengths, key=lambda length: (lengths[length], length))

    def read(row: Row) -> NDArray[np.float32]:
        line, cells = row
        if len(values := unpacked(cells)) != usual:
            raise table.fault(line, f"{len(values):,} values, where other rows have {usual:,}")
        return _numbers(table, line, values, lambda at: f"value {at + 1}")

    return read


def _as_channels(rows: NDArray[np.float32], titles: list[str]) -> NDArray[np.float32]:
    """Columns such as ax0, ay0, ax1, ay1 are the channels of a signal."""
    channels: dict[str, list[int]] = {}
    for at, title in enumerate(titles):
        channels.setdefault(" ".join(words(title)), []).append(at)
    lengths = {len(columns) for columns in channels.values()}
    if len(channels) < 2 or len(lengths) > 1 or min(lengths) < 4 * len(channels):
        return rows
    coloured = {name.split()[-1] for name in channels if name} in _COLOURS
    if coloured and square_shape(len(titles)):
        return rows
    return rows[:, np.array(list(channels.values())).T][:, None]


def _header(table: Table) -> list[str] | None:
    """The first row, if it is mostly words or counts the columns, as pandas does by default."""
    cells = [cell.strip() for cell in table.head[0][1]]
    numbers = [number for number in map(table.number, cells) if number is not None]
    counts = len(numbers) > 3 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    if (counts or 2 * len(numbers) < len(cells)) and not any(map(_is_packed, cells)):
        if len(cells) < table.width:
            problem = f"the header has {len(cells)} columns, but the rows have {table.width}"
            raise table.fault(table.head[0][0], problem)
        return cells
    return None


def _odd_columns(header: list[str] | None, columns: list[int]) -> list[int]:
    """Those whose names are unlike pixel1, pixel2 and so on."""
    stems = {column: tuple(words(header[column])) for column in columns} if header else {}
    uses = Counter(stems.values())
    return [column for column, stem in stems.items() if uses[stem] == 1]


def _in_order(columns: list[int], header: list[str] | None) -> list[int]:
    """pixel2 comes before pixel10, even in a table whose columns were sorted by name."""
    found = [re.fullmatch(r"(\D*)(\d{1,9})", header[at]) for at in columns] if header else []
    if not found or not all(found) or len({match[1] for match in found if match}) > 1:
        return columns
    numbers = [int(match[2]) for match in found if match]
    return [column for _, column in sorted(zip(numbers, columns, strict=True))]


def _numbers(
    table: Table, line: int, cells: Sequence[str], place: Callable[[int], str]
) -> NDArray[np.float32]:
    try:
        values = np.array(cells, np.float32)
    except ValueError:
        values = np.array(list(map(table.number, cells)), np.float32)
    if not np.isfinite(values).all():
        at = int(np.isfinite(values).argmin())
        found = repr(cells[at]) if cells[at].strip() else "empty"
        raise table.fault(line, f"{place(at)} is {found}, where a number is needed")
    return values


def _label_comes_first(values: NDArray[Any]) -> bool | None:
    """Whether the label is in the first column or the last; None unless all signs agree."""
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
    return votes.pop() if len(votes) == 1 else None
