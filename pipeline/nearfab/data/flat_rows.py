"""Tells what a flat row of values is: a square image, in which order, or a signal."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput
from nearfab.core.preparation import Shape, describe, oriented

_SURVEYED = 256


def square_shape(size: int) -> Shape | None:
    """The grey or RGB square that has so many values."""
    for channels in 1, 3:
        side = math.isqrt(size // channels)
        if side > 3 and side * side * channels == size:
            return side, side, channels
    return None


def row_shape(rows: NDArray[Any]) -> Shape:
    """An image if the values line up in columns when the row is cut into a square."""
    signal = 1, rows.shape[1], 1
    if not (square := square_shape(rows.shape[1])) or rows.dtype.kind not in "buif":
        return signal
    some = _some(rows)
    some = some[np.ptp(some, axis=1) > 0]
    if not len(some):
        return square
    side = square[0]
    lines = oriented(some, square, is_planar(some, square)).mean(axis=3).reshape(len(some), -1)

    def differences(lag: int) -> NDArray[np.float64]:
        return (lines[:, lag:] - lines[:, :-lag]) ** 2

    # In an image, a pixel is more like the one below it than any well to either side of that; or
    # else the ends of lines show as seams.
    below, next_one = differences(side).mean(axis=1), differences(1)
    offsets = np.unique(np.linspace(max(side // 4, 2), side // 2, 4).astype(int))
    aside = np.min([differences(side + by).mean(axis=1) for by in (*offsets, *-offsets)], axis=0)
    seams = next_one[:, side - 1 :: side].mean(axis=1) > 3 * next_one.mean(axis=1)
    lined_up = np.mean((below < 0.85 * aside) | seams)
    smooth = np.median(next_one.mean(axis=1) - lines.var(axis=1)) < 0
    whole = bool((some == some.round()).all())
    like_pixels = some.min() >= 0 and some.max() <= (255 if whole else 1)
    if lined_up > 0.7 or (like_pixels and (lined_up > 0.4 or not smooth)):
        return square
    if lined_up <= 0.4:
        return signal
    raise BadInput(
        f"a row may be a {describe(square)} image or a signal of {rows.shape[1]:,} steps; set "
        f"data.stored_shape to {list(square)} or to {list(signal)}"
    )


def is_planar(rows: NDArray[Any], shape: Shape) -> bool:
    """Whether the images are clearly smoother when read as one colour plane after another."""

    def roughness(planar: bool) -> float:
        images = oriented(_some(rows), shape, planar)
        return sum(np.abs(np.diff(images, axis=axis)).sum() for axis in (1, 2))

    return shape[2] > 1 and roughness(True) < 0.9 * roughness(False)


def _some(rows: NDArray[Any]) -> NDArray[np.float64]:
    return rows[:: max(1, len(rows) // _SURVEYED)].astype(np.float64)
