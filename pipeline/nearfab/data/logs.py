"""Recognises a sensor's log, whose rows are instants rather than samples."""

import re
from itertools import islice

import numpy as np

from nearfab.core.errors import BadInput
from nearfab.data.flat_rows import square_shape
from nearfab.data.parts import words
from nearfab.data.tables import Table

_TIME_WORDS = {"t", "ts", "time", "timestamp", "datetime", "millis", "micros", "seconds", "elapsed"}
_AXIS = re.compile(r"(?:[agm]|acc\w*|gyr\w*|mag\w*)?[xyz](?:axis|acc\w*|gyr\w*)?")
_ROWS, _WIDEST = 400, 72


def refuse_log(table: Table, header: list[str] | None, columns: list[int]) -> None:
    """`columns` are those that would be read as a sample's values."""
    if len(columns) > _WIDEST:
        return
    titles = [header[at] for at in columns if not re.search(r"\d", header[at])] if header else []
    if len(columns) < 16 or 2 * len(titles) > len(columns):
        timed = any(_TIME_WORDS.intersection(words(title)) for title in titles)
        axes = sum(bool(_AXIS.fullmatch("".join(words(title)))) for title in titles)
        is_log = timed or axes >= 3 or any(_trends(table, header, columns))
    else:  # many numbered channels, unless they are the pixels of a small camera's frames
        pixels = any(square_shape(len(columns) - spare) for spare in (len(titles), 1))
        is_log = not pixels and _trends(table, header, columns)[1]
    if is_log:
        raise BadInput(
            f"{table.path} looks like a log, with a row for each instant. A sample is a stretch of "
            "time: cut the log into windows first, and save them as samples x steps x channels in "
            "an .npz, with each window's user or recording as data.group_column. If each row is a "
            "whole sample, set data.stored_shape."
        )


def _trends(table: Table, header: list[str] | None, columns: list[int]) -> tuple[bool, bool]:
    """Whether one column ticks like a clock, and whether most carry on smoothly from row to row."""
    rows = islice(table.rows(header), _ROWS)
    values = np.array([[table.number(cells[at]) for at in columns] for _, cells in rows], float)
    if len(values) < 50:
        return False, False
    values = values[:, np.isfinite(values).all(axis=0)]
    values = values[:, np.count_nonzero(np.diff(values, axis=0), axis=0) > len(values) / 2]
    steps = np.diff(values, axis=0)
    ticks = ((steps > 0).mean(axis=0) > 0.98).any()
    # Rows that are sorted by class differ as much from the next row as from the tenth.
    smooth = np.abs(steps).mean(axis=0) < 0.5 * np.abs(values[10:] - values[:-10]).mean(axis=0)
    return bool(ticks), bool(2 * smooth.sum() > len(smooth))
