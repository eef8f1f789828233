"""A table that lists image files with their labels."""

import os
import re
from pathlib import Path

from nearfab.core.errors import BadInput
from nearfab.data.folders import IMAGE_ENDINGS
from nearfab.data.parts import Source, Subset, Subsets, Unlabelled, faults, role_of
from nearfab.data.tables import Row, Table, is_index

_WIDEST = 16


def listing_source(table: Table, inside: str | None) -> Source | None:
    """None if the table names no images. `inside` is a folder that its paths may not leave."""
    if not (found := _path_column(table)):
        return None
    column, endings, places = found
    first = [cell.strip() for cell in table.head[0][1]]
    first += [""] * (table.width - len(first))
    is_data = _is_image(first[column]) or any(_find(first[column], endings, p) for p in places)
    header = None if is_data else first
    split, group = table.split_column(header), table.group_column(header)
    rest = [
        other
        for other in range(table.width)
        if other not in (column, split, group) and not (header and is_index(first[other]))
    ]
    label = table.label_column(header, rest)
    if label is None and not rest:
        return Source([table.path], lambda: _unlabelled(table))
    label = rest[0] if label is None and len(rest) == 1 else label
    if label is None:
        marks = {table.number(c[at]) for _, c in table.head[1:] for at in rest if at < len(c)}
        if not header or marks - {0, 1}:
            raise table.unclear_label(header, rest)

    rows: dict[str, list[Row]] = {}
    for row in table.rows(header):
        rows.setdefault(table.role(row, split), []).append(row)
    parts, missing = {}, []
    for role, listed in rows.items():
        said = role_of(Path(table.path).name) if split is None else role
        folder = _folder(table, said, places, [cells[column] for _, cells in listed], endings)
        labels: dict[str, str] = {}
        groups = []
        for row in listed:
            line, cells = row
            if not (file := _find(cells[column], endings, folder)):
                missing.append(
                    table.fault(line, f"there is no image {cells[column]!r} in {folder}")
                )
                continue
            if inside and not Path(file).resolve().is_relative_to(Path(inside).resolve()):
                raise table.fault(line, f"the path {cells[column]!r} leads out of the archive")
            name = _marked(table, row, header, rest) if label is None else table.label(row, label)
            if file not in labels:
                labels[file] = name
                groups += [] if group is None else [table.group(row, group)]
            elif labels[file] != name:
                problem = f"{cells[column]!r} is both {labels[file]!r} and {name!r}"
                raise table.fault(line, f"{problem}, but an image must be in exactly one class")
        parts[role] = Subset(table.path, list(labels), list(labels.values()), groups=groups or None)
    if missing:
        raise faults(list(map(str, missing)), "listed images are missing")
    return Source(
        [table.path, *(file for part in parts.values() for file in part.samples)], lambda: parts
    )


def _is_image(cell: str) -> bool:
    return cell.strip().lower().endswith(IMAGE_ENDINGS)


def _path_column(table: Table) -> tuple[int, tuple[str, ...], list[str]] | None:
    """The column of files, the endings that its names may lack, and where they may start from."""
    cells = table.head[len(table.head) // 2][1][: table.width]
    named = [column for column, cell in enumerate(cells) if _is_image(cell)]
    if not named and table.width > _WIDEST:
        return None
    endings = ("",) if named else (*IMAGE_ENDINGS, *map(str.upper, IMAGE_ENDINGS))
    here = Path(table.path).parent
    below = _subfolders(here)
    # images/train beside the table, or beside the table's folder.
    deeper = [
        sub for top in (*below, here.parent, here.parent / "images") for sub in _subfolders(top)
    ]
    nearby = here, *below, here.parent, *(sub for sub in deeper if role_of(sub.name))
    places = list(dict.fromkeys(map(str, nearby)))
    # A column of ids has no repeats, which tells it from labels that are numbers too.
    ids = [
        column
        for column in range(len(cells))
        if len({tuple(row[column : column + 1]) for _, row in table.head}) == len(table.head)
    ]
    for column in named or ids:
        if any(_find(cells[column], endings, place) for place in places):
            return column, endings, places
    # Beside pixels, file names only say where they came from.
    return (named[0], endings, places) if named and table.width <= _WIDEST else None


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(e.path) for e in entries if e.is_dir() and e.name[0] != ".")
    except OSError:
        return []


def _folder(
    table: Table, role: str | None, places: list[str], names: list[str], endings: tuple[str, ...]
) -> str:
    """The one place that has the images of a split. train.csv means train/1.png, not test/1.png."""
    here, stem = Path(table.path).parent, Path(table.path).name.partition(".")[0]
    some = [*names[:: max(1, len(names) // 16)], names[-1]]
    hits = {place: sum(bool(_find(name, endings, place)) for name in some) for place in places}
    if 2 * hits[str(here)] > len(some) or not any(hits.values()):
        return str(here)
    holding = [Path(place) for place, count in hits.items() if count]
    own = [place for place in holding if role and role_of(place.name) == role]
    own = own or [place for place in holding if _tokens(place.name) & _tokens(stem)]
    own = own or [place for place in holding if hits[str(place)] == max(hits.values())]
    own = [place for place in own if place.is_relative_to(here)] or own
    if len(own) > 1:
        raise BadInput(
            f"{table.path} may mean the images in {own[0]} or those in {own[1]}, which have the "
            "same names. Put the folder in the table's paths."
        )
    return str(own[0])


def _tokens(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _find(cell: str, endings: tuple[str, ...], folder: str) -> str | None:
    name = cell.strip().replace("\\", "/")
    paths = (os.path.join(folder, name + end) for end in endings)  # noqa: PTH118
    return next(filter(os.path.isfile, paths), None)


def _marked(table: Table, row: Row, header: list[str] | None, columns: list[int]) -> str:
    """The label in a table with a column of 0s and 1s for each class."""
    line, cells = row
    marks = [table.number(cells[column]) for column in columns]
    if not header or set(marks) - {0, 1}:
        raise table.unclear_label(header, columns)
    if sum(filter(None, marks)) != 1:
        raise table.fault(line, "an image must be in exactly one class")
    return header[columns[marks.index(1)]]


def _unlabelled(table: Table) -> Subsets:
    raise Unlabelled(f"{table.path} lists images but no labels.")
