"""A table that lists image files with their labels."""

import os
from pathlib import Path

from nearfab.core.errors import BadInput
from nearfab.data.folders import IMAGE_ENDINGS
from nearfab.data.parts import MAX_IMAGES, Source, Subset, Subsets, Unlabelled
from nearfab.data.tables import Row, Table, is_index

_WIDEST = 16


def listing_source(table: Table, inside: str | None) -> Source | None:
    """None if the table names no images. `inside` is a folder that its paths may not leave."""
    if not (found := _path_column(table)):
        return None
    column, endings, folder = found
    first = [cell.strip() for cell in table.head[0][1]]
    first += [""] * (table.width - len(first))
    is_data = _is_image(first[column]) or _find(first[column], endings, folder)
    header = None if is_data else first
    split = table.split_column(header)
    label = table.label_column(header)
    rest = [
        other
        for other in range(table.width)
        if other not in (column, split) and not (header and is_index(first[other]))
    ]
    if label is None and not rest:
        return Source([table.path], lambda: _unlabelled(table))
    label = rest[0] if label is None and len(rest) == 1 else label

    files: dict[str, list[str]] = {}
    labels: dict[str, list[str]] = {}
    for count, row in enumerate(table.rows(header)):
        line, cells = row
        if count >= MAX_IMAGES:
            raise BadInput(f"{table.path} lists more than the limit of {MAX_IMAGES:,} images.")
        if not (file := _find(cells[column], endings, folder)):
            raise table.fault(line, f"there is no image {cells[column]!r} in {folder}")
        if inside and not Path(file).resolve().is_relative_to(Path(inside).resolve()):
            raise table.fault(line, f"the path {cells[column]!r} leads out of the archive")
        role = table.role(row, split)
        files.setdefault(role, []).append(file)
        name = _marked(table, row, header, rest) if label is None else table.label(row, label)
        labels.setdefault(role, []).append(name)
    return Source(
        [table.path, *(file for group in files.values() for file in group)],
        lambda: {role: Subset(table.path, files[role], labels[role]) for role in files},
    )


def _is_image(cell: str) -> bool:
    return cell.strip().lower().endswith(IMAGE_ENDINGS)


def _path_column(table: Table) -> tuple[int, tuple[str, ...], str] | None:
    """The column of files, the endings that its names may lack, and the folder they start from."""
    cells = table.head[len(table.head) // 2][1][: table.width]
    named = [column for column, cell in enumerate(cells) if _is_image(cell)]
    if not named and table.width > _WIDEST:
        return None
    endings = ("",) if named else (*IMAGE_ENDINGS, *map(str.upper, IMAGE_ENDINGS))
    here, stem = Path(table.path).parent, Path(table.path).stem
    below = sorted(path for path in here.iterdir() if path.is_dir())
    # train.csv means train/1.png, even when there is a test/1.png too.
    below.sort(key=lambda path: not (path.name in stem or stem in path.name))
    # A column of ids has no repeats, which tells it from labels that are numbers too.
    ids = [
        column
        for column in range(len(cells))
        if len({tuple(row[column : column + 1]) for _, row in table.head}) == len(table.head)
    ]
    for column in named or ids:
        for folder in here, *below, here.parent:
            if _find(cells[column], endings, str(folder)):
                return column, endings, str(folder)
    # Beside pixels, file names only say where they came from.
    return (named[0], endings, str(here)) if named and table.width <= _WIDEST else None


def _find(cell: str, endings: tuple[str, ...], folder: str) -> str | None:
    name = cell.strip().replace("\\", "/")
    paths = (os.path.join(folder, name + end) for end in endings)  # noqa: PTH118
    return next(filter(os.path.isfile, paths), None)


def _marked(table: Table, row: Row, header: list[str] | None, columns: list[int]) -> str:
    """The label in a table with a column of 0s and 1s for each class."""
    line, cells = row
    marks = [table.number(cells[column]) for column in columns]
    if not header or set(marks) - {0, 1}:
        raise BadInput(
            f"Cannot tell which column of {table.path} is the label; set data.label_column."
        )
    if sum(filter(None, marks)) != 1:
        raise table.fault(line, "an image must be in exactly one class")
    return header[columns[marks.index(1)]]


def _unlabelled(table: Table) -> Subsets:
    raise Unlabelled(f"{table.path} lists images but no labels.")
