"""Rows of a CSV as spreadsheets and people write them: any separator, titles, empty rows."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, islice
from operator import eq
from pathlib import Path
from typing import Self

from nearfab.core.errors import BadInput
from nearfab.core.preparation import naming
from nearfab.core.settings.data import DataSettings
from nearfab.data import parts
from nearfab.data.arrays import open_maybe_gzipped
from nearfab.data.parts import MAX_IMAGES, ROLES, check_size, role_of, words

Row = tuple[int, list[str]]
"""A line number and its cells."""

MAX_ROW_CHARACTERS = 2**23
_MAX_LINES = 4 * MAX_IMAGES
_LONG_ROW = f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
_MANY_LINES = f"it has more than the limit of {MAX_IMAGES:,} rows"
_BEST_COMPRESSION = 1032  # of deflate
# One cell may hold all of an image's pixels.
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))

# The comma comes late because it is also a decimal mark, and the space last.
_SEPARATORS = "\t;|, "
_HEAD_LINES, _HEAD_CHARACTERS = 40, 2**22
_LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")
_NO_VALUE = re.compile(r"|NaN|nan|-?inf|[Nn]/[Aa]|NULL|null|#N/A|#[A-Z/0]+[!?]")
_SPLIT_NAMES = (["split"], ["set"], ["subset"], ["usage"], ["partition"], ["data", "set"])


@dataclass(frozen=True)
class Table:
    path: str
    separator: str
    head: list[Row]
    """The first rows under any title. The very first may be a header."""
    width: int
    """The number of columns, not counting empty ones at the right."""
    settings: DataSettings

    @classmethod
    def open(cls, path: str, settings: DataSettings) -> Self:
        _check_text_size(path)
        lines, size = [], 0
        for line in islice(_lines(path), 10 * _HEAD_LINES):
            lines.append(line)
            if (size := size + len(line)) > _HEAD_CHARACTERS and len(lines) > 4:
                break
        for separator in _SEPARATORS:
            try:
                rows = list(islice(_rows(path, lines, separator), _HEAD_LINES))
            except BadInput:  # by the wrong separator, quotes do not pair up
                continue
            widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
            if 2 * widths.total() > len(rows):
                break
        else:
            raise BadInput(f"{path} has no rows with both a label and an image.")
        usual = max(widths, key=lambda width: (widths[width], width))
        head = list(dropwhile(lambda row: _is_title(row[1], usual), rows)) or rows
        return cls(path, separator, head, max(usual, len(head[0][1])), settings)

    def rows(self, header: list[str] | None) -> Iterator[Row]:
        """Every row of data, `width` cells long."""
        first = self.head[0][0]
        for count, (line, cells) in enumerate(_rows(self.path, _lines(self.path), self.separator)):
            if count > MAX_IMAGES + _HEAD_LINES:
                raise BadInput(f"{self.path} has more than the limit of {MAX_IMAGES:,} rows.")
            if line < first:
                continue
            if len(cells) > self.width:
                raise self.fault(line, f"{len(cells)} columns, where other rows have {self.width}")
            cells += [""] * (self.width - len(cells))
            # The header comes again wherever two files were joined.
            if not (header and all(map(eq, map(str.strip, cells), header))):
                yield line, cells

    def label_column(self, header: list[str] | None, among: list[int]) -> int | None:
        """The column that the settings name, or that the header calls the label."""
        if self.settings.label_column is not None:
            return self._column(header, self.settings.label_column, "data.label_column")
        titles = (
            {at: words(header[at]) for at in among if not header[at][-1:].isdigit()}
            if header
            else {}
        )
        for name in _LABEL_NAMES:
            for said in [name, "name"], [name], [name, "id"]:
                if found := [column for column, title in titles.items() if title == said]:
                    return found[0] if name != "y" else self._y_column(header, titles, found[0])
        return None

    def group_column(self, header: list[str] | None) -> int | None:
        wanted = self.settings.group_column
        # A test table need not have it.
        if wanted is None or (isinstance(wanted, str) and _position(header, wanted) is None):
            return None
        return self._column(header, wanted, "data.group_column")

    def wordy_columns(self, header: list[str] | None, among: Iterable[int]) -> list[int]:
        """Those that mostly hold something other than a number."""
        rows = [cells for _, cells in self.head[bool(header) :] if len(cells) == self.width]
        return [c for c in among if 2 * sum(self.number(r[c]) is None for r in rows) > len(rows)]

    def unclear_label(self, header: list[str] | None, candidates: list[int]) -> BadInput:
        names = [repr(header[at]) if header else f"column {at}" for at in candidates[:8]]
        return BadInput(
            f"Cannot tell which column of {self.path} is the label: {' or '.join(names)}. Give its "
            "name or position as data.label_column: 0 is the first, and -1 the last."
        )

    def _y_column(
        self, header: list[str] | None, titles: dict[int, list[str]], y: int
    ) -> int | None:
        """It is a coordinate beside an x, and doubtful beside a column of words."""
        if ["x"] in titles.values():
            return None
        if rivals := self.wordy_columns(header, [at for at in titles if titles[at] and at != y]):
            raise self.unclear_label(header, [y, *rivals])
        return y

    def _column(self, header: list[str] | None, wanted: str | int, setting: str) -> int:
        if isinstance(wanted, int) and -self.width <= wanted < self.width:
            return wanted % self.width
        if (position := _position(header, str(wanted))) is None:
            raise BadInput(f"{self.path} has no column {wanted!r}; correct {setting}.")
        return position

    def split_column(self, header: list[str] | None) -> int | None:
        return next((i for i, name in enumerate(header or ()) if words(name) in _SPLIT_NAMES), None)

    def role(self, row: Row, column: int | None) -> str:
        line, cells = row
        if role := "train" if column is None else role_of(cells[column]):
            return role
        raise self.fault(line, f"the split is {cells[column or 0]!r}, not {' or '.join(ROLES)}")

    def label(self, row: Row, column: int) -> str:
        line, cells = row
        if "\n" in cells[column].strip():
            raise self.fault(line, "the label runs over several lines, as with a quote left open")
        label = " ".join(cells[column].split())
        if _NO_VALUE.fullmatch(label):
            raise self.fault(line, "the label is missing" + f" ({label})" * bool(label))
        return _plain_number(label, self.number(label))

    def group(self, row: Row, column: int) -> str:
        line, cells = row
        if _NO_VALUE.fullmatch(group := " ".join(cells[column].split())):
            raise self.fault(line, "the group is missing")
        return _plain_number(group, self.number(group))

    def number(self, cell: str) -> float | None:
        try:
            return float(cell if self.separator == "," else cell.replace(",", "."))
        except ValueError:
            return None

    def fault(self, line: int, problem: str) -> BadInput:
        return BadInput(f"{self.path}, line {line}: {problem}.")


def is_index(name: str) -> bool:
    """Whether a header names a column of row numbers, as pandas and databases add."""
    return name.casefold() in ("", "id", "index", "unnamed: 0", "row", "#", "no", "no.")


def _position(header: list[str] | None, name: str) -> int | None:
    return next(
        (at for at, title in enumerate(header or ()) if title.casefold() == name.casefold()), None
    )


def _plain_number(text: str, value: float | None) -> str:
    """3.0 and 3E+00 are class 3, but 03 may be the name of a folder or of a part."""
    if value is None or not value.is_integer() or re.fullmatch(r"[0-9_]+", text):
        return text
    return str(int(value))


def _check_text_size(path: str) -> None:
    """Unzipping is a hundred times faster than parsing, so it finds a table that is too large."""
    with naming(path):
        check_size(size := Path(path).stat().st_size, "it")
        if path.lower().endswith(".gz") and size * _BEST_COMPRESSION > parts.MAX_BYTES:
            size = lines = 0
            with gzip.open(path) as file:
                while block := file.read(MAX_ROW_CHARACTERS + 1):
                    check_size(size := size + len(block), "unzipped, it")
                    ends = block.count(b"\n") or block.count(b"\r")
                    if not ends and len(block) > MAX_ROW_CHARACTERS:
                        raise BadInput(_LONG_ROW)
                    if (lines := lines + ends) > _MAX_LINES:
                        raise BadInput(_MANY_LINES)


def _lines(path: str) -> Iterator[str]:
    with naming(path), open_maybe_gzipped(path)(path, "rt", encoding="utf-8-sig", newline="") as f:
        try:
            for count, line in enumerate(iter(partial(f.readline, MAX_ROW_CHARACTERS + 1), "")):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise BadInput(_LONG_ROW)
                if count >= _MAX_LINES:
                    raise BadInput(_MANY_LINES)
                yield line
        except UnicodeDecodeError:
            raise BadInput('it is not UTF-8 text; save it as "CSV UTF-8"') from None


def _rows(path: str, lines: Iterable[str], separator: str) -> Iterator[Row]:
    size = 0

    def measured() -> Iterator[str]:
        """Quotes let one row run over any number of lines."""
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise csv.Error(_LONG_ROW)
            yield line

    reader = csv.reader(measured(), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            size = 0
            while cells and not cells[-1].strip():
                cells.pop()
            if cells and not (len(cells) == 1 and cells[0].startswith("#")):
                yield reader.line_num, cells
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: {error}; is a quote left open?") from None


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    return len(filled) <= max(1, width // 2 - 1) and any(map(str.isalpha, filled[0]))
