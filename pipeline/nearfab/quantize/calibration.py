"""What a network's maps look like on training images."""

import math

import numpy as np
from numpy.typing import NDArray

from nearfab.core import reference
from nearfab.core.network import Conv, Format, Layer, Network
from nearfab.core.reference import Maps

_MAP_VALUES = 1 << 25
"""All of the calibration images' maps together: 128 MB."""
_PATCH_VALUES = 1 << 23
_MAX_PATCHES = 1 << 15
_RANGE_VALUES = 1 << 16
_CACHED_VALUES = 1 << 18
_CLIPPING_COST = 2.0
"""Saturation always errs the same way, and on the strongest features, so it counts for more."""


def affordable_images(network: Network, most: int) -> int:
    """How many images' maps may be in memory together."""
    values = sum(map(math.prod, network.shapes.values()))
    return min(most, max(_MAP_VALUES // values, 16))


def apply(layer: Layer, maps: dict[str, Maps]) -> Maps:
    """One layer's output, a few images at a time."""
    inputs = [maps[name] for name in layer.inputs]
    size = max(_CACHED_VALUES // inputs[0][0].size, 1)
    return np.concatenate(
        [
            reference.apply(layer, [values[start : start + size] for values in inputs])
            for start in range(0, len(inputs[0]), size)
        ]
    )


def patches(conv: Conv, values: Maps) -> NDArray[np.float32]:
    """Windows by group, sample and weight. Maps of one shape are sampled at the same places."""
    view = reference.windows(conv.window, values)
    places, size = math.prod(view.shape[:3]), math.prod(view.shape[3:])
    count = min(places, _MAX_PATCHES, max(_PATCH_VALUES // size, 2048))
    chosen = np.sort(np.random.default_rng(0).choice(places, count, replace=False))
    grouped = view[np.unravel_index(chosen, view.shape[:3])].reshape(
        count, conv.window.area, conv.groups, -1
    )
    return grouped.transpose(2, 0, 1, 3).reshape(conv.groups, count, -1).astype(np.float32)


def some_values(values: Maps) -> Maps:
    """A sample of a map's pixels, one a row."""
    pixels = values.reshape(-1, values.shape[-1])
    count = max(_RANGE_VALUES // pixels.shape[1], 2048)
    if len(pixels) <= count:
        return pixels
    return pixels[np.random.default_rng(0).integers(len(pixels), size=count)]


def fit_format(values: Maps, bits: int, signed: bool) -> tuple[Format, float]:
    """The format that loses least, so that outliers saturate, and the squared error it leaves."""
    values = values[values != 0]
    if not values.size:
        return Format(bits, signed, 0), 0.0
    high = max(Format(bits, signed, 0).high, 1)
    widest = math.ceil(math.log2(np.abs(values).max() / high))
    errors = {}
    for exponent in range(widest, widest - 6, -1):
        grid = Format(bits, signed, exponent)
        steps = values * 2.0**-exponent
        inside = steps.clip(grid.low, grid.high)
        rounding, clipping = np.square(inside - inside.round()), np.square(steps - inside)
        errors[grid] = float(rounding.sum() + _CLIPPING_COST * clipping.sum()) * 4.0**exponent
    return min(errors.items(), key=lambda entry: entry[1])
