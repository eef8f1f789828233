"""Looks at the training images to choose their preparation."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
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
from nearfab.data import units
from nearfab.data.flat_rows import is_planar, row_shape
from nearfab.data.parts import Subset
from nearfab.data.sizes import in_proportion

_LARGEST_KEPT = 64 * 64
_SHRUNK_SIDE = 32
_SURVEYED = 256
_SKETCH = 512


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
    return in_proportion(height, width, _SHRUNK_SIDE)


def _survey_files(files: list[str], settings: DataSettings) -> Preparation:
    sizes: Counter[tuple[int, int]] = Counter()
    deep = False
    for file in files[:: max(1, len(files) // _SURVEYED)]:
        # Decoding names the damaged files, all at once.
        with suppress(BadInput), naming(file), open_image(file) as image:
            # Asking a PNG for its EXIF would decode it, unless the header had some.
            tagged = image.format != "PNG" or "exif" in image.info
            turned = tagged and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[image.size if turned and image.format != "TIFF" else image.size[::-1]] += 1
            deep |= image.mode in DEEP_MODES
    sizes = sizes or Counter([(_SHRUNK_SIDE, _SHRUNK_SIDE)])
    (height, width), count = max(sizes.items(), key=lambda item: (item[1], item[0]))
    if 2 * count <= sizes.total():
        height, width = np.median(list(sizes.elements()), axis=0).astype(int).tolist()
    ranges: Ranges = (settings.value_range,) if settings.value_range else ()
    if deep and not ranges and (sketches := list(_deep_sketches(files))):
        ranges = units.choose_ranges(np.array(sketches).reshape(len(sketches), 2, -1, 1))
    return Preparation((height, width, 3), ranges=ranges)


def _deep_sketches(files: list[str]) -> Iterator[NDArray[Any]]:
    """For each file of more than 8 bits, evenly spaced ranks of its values, the extremes too."""
    for file in files:
        with suppress(BadInput), naming(file), open_image(file) as image:
            if image.mode in DEEP_MODES:
                ordered = np.sort(np.asarray(image), axis=None)
                extremes(ordered)
                yield ordered[np.linspace(0, len(ordered) - 1, _SKETCH).round().astype(int)]


def _survey_array(values: NDArray[Any], settings: DataSettings, shape: Shape | None) -> Preparation:
    oriented(values, None)  # refuses what is no batch of numbers
    stored, size = settings.stored_shape, math.prod(values.shape[1:])
    if stored and math.prod(stored) != size:
        raise BadInput(f"a row has {size:,} values, which is not {describe(stored)}")
    if not stored and shape and math.prod(shape) == size:
        stored = shape
    elif not stored and values.ndim == 2:
        stored = row_shape(values)
    elif not stored and values.ndim == 3:
        stored = _short_signal(values)
    flat = size in values.shape[1:]
    planar = bool(stored and flat and is_planar(values, stored))
    samples = oriented(values, stored, planar)
    _, height, width, channels = samples.shape
    if settings.stored_shape not in (None, (height, width, channels)):
        raise BadInput(f"samples of {describe(values.shape[1:])} do not match data.stored_shape")
    alpha = channels == 4 and height > 1 and _is_alpha(samples[..., 3])
    ranges = (settings.value_range,) if settings.value_range else units.choose_ranges(samples)
    if alpha and len(ranges) > 1:
        ranges = ((0, extremes(samples[..., 3])[1]),)
    found = Preparation(
        (height, width, 3 if alpha else channels),
        ranges=ranges,
        planar=planar,
        stored_shape=(height, width, channels),
    )
    spread = units.least_spread(samples, found)
    return replace(found, peak=units.peak(samples, found), least_spread=spread)


def _short_signal(values: NDArray[Any]) -> Shape | None:
    """Steps x a few channels of values that are no pixels, even if the steps are few."""
    _, steps, channels = values.shape
    if channels <= 16 and steps >= 2 * channels:
        ranges = units.choose_ranges(values[..., None])
        if not Preparation((steps, channels, 1), ranges=ranges).is_picture:
            return 1, steps, channels
    return None


def _is_alpha(plane: NDArray[Any]) -> bool:
    """A fourth channel that is nearly all opaque or clear, rather than another band of light."""
    return bool(np.isin(plane[:_SURVEYED], (0, plane.max())).mean() > 0.8)
