"""Looks at the training images to choose their preparation."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags

from nearfab.core.errors import BadInput
from nearfab.core.preparation import (
    DEEP_MODES,
    Preparation,
    Ranges,
    Shape,
    describe,
    extremes,
    naming,
    open_image,
    oriented,
)
from nearfab.core.settings.data import DataSettings
from nearfab.data.parts import Subset

_LARGEST_KEPT = 64 * 64
_SHRUNK_SIDE = 32
_SURVEYED = 256


def survey(part: Subset, settings: DataSettings, shape: Shape | None) -> tuple[Preparation, Shape]:
    """The preparation, and the usual shape of the originals. `shape` is an imported model's.

    Files count as colour here: only decoding all of them tells whether they are.
    """
    if isinstance(part.samples, list):
        found = _survey_files(part.samples, settings)
    else:
        with naming(part.origin):
            found = _survey_array(part.samples, settings, shape)
    size = settings.size or _default_size(*found.shape[:2])
    if shape and (settings.size or shape[:2], settings.channels or shape[2]) != (
        shape[:2],
        shape[2],
    ):
        raise BadInput(f"The model takes {describe(shape)}: unset data.size and data.channels.")
    target = shape or (*size, settings.channels or found.shape[2])
    clip = settings.value_range is not None
    return replace(found, shape=target, fit=settings.fit, clip=clip), found.shape


def _default_size(height: int, width: int) -> tuple[int, int]:
    if height == 1 or height * width <= _LARGEST_KEPT:
        return height, width
    scale = _SHRUNK_SIDE / math.sqrt(height * width)
    # Multiples of four pass through two pooling layers with no rows left over.
    return max(4, 4 * round(height * scale / 4)), max(4, 4 * round(width * scale / 4))


def _survey_files(files: list[str], settings: DataSettings) -> Preparation:
    sizes: Counter[tuple[int, int]] = Counter()
    deep = False
    for file in files[:: max(1, len(files) // _SURVEYED)]:
        with naming(file), open_image(file) as image:
            # Asking a PNG for its EXIF would decode it, unless the header had some.
            tagged = image.format != "PNG" or "exif" in image.info
            turned = tagged and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[image.size if turned and image.format != "TIFF" else image.size[::-1]] += 1
            deep |= image.mode in DEEP_MODES
    (height, width), count = max(sizes.items(), key=lambda item: (item[1], item[0]))
    if 2 * count <= sizes.total():
        height, width = np.median(list(sizes.elements()), axis=0).astype(int).tolist()
    ranges: Ranges = (settings.value_range,) if settings.value_range else ()
    if deep and not ranges:
        ranges = _ranges(np.concatenate([_deep_extremes(file) for file in files]), deep=True)
    return Preparation((height, width, 3), ranges=ranges)


def _deep_extremes(file: str) -> NDArray[Any]:
    with naming(file), open_image(file) as image:
        if image.mode not in DEEP_MODES:
            return np.empty(0, np.uint16)
        return np.array(extremes(np.asarray(image)), float if image.mode == "F" else int)


def _survey_array(values: NDArray[Any], settings: DataSettings, shape: Shape | None) -> Preparation:
    stored, size = settings.stored_shape, math.prod(values.shape[1:])
    if stored and math.prod(stored) != size:
        raise BadInput(f"a row has {size:,} values, which is not {describe(stored)}")
    flat = size in values.shape[1:]
    if not stored and shape and math.prod(shape) == size:
        stored = shape
    elif not stored and flat:
        stored = square_shape(size)
    planar = bool(stored and flat and _is_planar(values[:_SURVEYED], stored))
    samples = oriented(values, stored, planar)
    _, height, width, channels = samples.shape
    if settings.stored_shape not in (None, (height, width, channels)):
        raise BadInput(f"samples of {describe(values.shape[1:])} do not match data.stored_shape")
    ranges = (settings.value_range,) if settings.value_range else _ranges(samples)
    if channels == 4 and height > 1 and _is_alpha(samples[..., 3]):
        return Preparation((height, width, 3), "stretch", ranges, planar, (height, width, 4))
    stored = height, width, channels
    return Preparation(stored, "stretch", ranges, planar, stored)


def square_shape(size: int) -> Shape | None:
    """A flat row is a square image if its length allows, and otherwise a signal."""
    for channels in 1, 3:
        side = math.isqrt(size // channels)
        if side > 3 and side * side * channels == size:
            return side, side, channels
    return None


def _is_planar(rows: NDArray[Any], shape: Shape) -> bool:
    """Whether the images are clearly smoother when read as one colour plane after another."""

    def roughness(planar: bool) -> float:
        images = oriented(rows, shape, planar).astype(np.float64)
        return sum(np.abs(np.diff(images, axis=axis)).sum() for axis in (1, 2))

    return roughness(True) < 0.9 * roughness(False)


def _is_alpha(plane: NDArray[Any]) -> bool:
    """A fourth channel that is nearly all opaque or clear, rather than another band of light."""
    return bool(np.isin(plane[:_SURVEYED], (0, plane.max())).mean() > 0.8)


def _ranges(values: NDArray[Any], deep: bool = False) -> Ranges:
    """Nothing for the usual 0-1 and 0-255; otherwise the values that become 0 and 255."""
    if values.dtype == np.uint8:
        return ()
    least, most = extremes(values)
    some = values[:: max(1, len(values) // 4096)]
    whole = values.dtype.kind != "f" or bool((some == some.round()).all())
    if least >= 0 and most <= 1 and values.dtype.kind == "f":
        return ()
    if least >= 0 and most <= 255 and (whole or most > 127):
        return ((0, 255),) if deep else ()
    if values.ndim == 4 and values.shape[1] == 1:
        # A signal's channels have units of their own, and one spike must not flatten the rest.
        lows, highs = np.quantile(some, (0.0001, 0.9999), axis=(0, 1, 2)).tolist()
        return tuple((lo, hi if hi > lo else lo + 1) for lo, hi in zip(lows, highs, strict=True))
    if least >= 0 and whole:
        return ((0, 2 ** int(most).bit_length() - 1),)  # as many bits as the camera has
    return ((least, most if most > least else least + 1),)
