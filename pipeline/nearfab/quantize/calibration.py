"""What a network's maps look like on training images."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nearfab.core import reference
from nearfab.core.dataset import Images
from nearfab.core.network import INPUT, Conv, Format, Layer, Network
from nearfab.core.reference import Maps

_MAP_VALUES = 1 << 25
"""All of the calibration images' maps together. It bounds the time of a pass."""
_LARGEST_MAP_VALUES = 1 << 26
"""One layer's maps of all the images: 256 MB."""
_ENOUGH_IMAGES, _FEWEST_IMAGES = 128, 16
_PATCH_VALUES = 1 << 23
_MAX_PATCHES, _ENOUGH_PATCHES = 1 << 15, 2048
_PATCHES_PER_WEIGHT = 64
_RANGE_VALUES = 1 << 16
_CACHED_VALUES = 1 << 18
_CLIPPING_COST = 2.0
"""Saturation always errs the same way, and on the strongest features, so it counts for more."""


def affordable_images(network: Network, most: int) -> int:
    """How many images may pass through the network together."""
    sizes = [math.prod(shape) for shape in network.shapes.values()]
    quick = max(_MAP_VALUES // sum(sizes), _ENOUGH_IMAGES)
    return min(most, quick, max(_LARGEST_MAP_VALUES // max(sizes), _FEWEST_IMAGES))


def walk(network: Network, images: Images) -> Iterator[tuple[Layer, dict[str, Maps]]]:
    """Each layer in turn, with maps that include its inputs and its output."""
    maps = {INPUT: images.astype(np.float32)}
    for index, layer in enumerate(network.layers):
        maps[layer.name] = apply(layer, maps)
        yield layer, maps
        maps = still_needed(network, index, maps)


def still_needed(network: Network, index: int, maps: dict[str, Maps]) -> dict[str, Maps]:
    """The maps that layers after the one at `index` read."""
    read = {name for layer in network.layers[index + 1 :] for name in layer.inputs}
    return {name: values for name, values in maps.items() if name in read}


def logits(network: Network, images: Images) -> NDArray[np.float64]:
    """In float32, a layer at a time: quicker than the reference, and as good for comparisons."""
    size, last = affordable_images(network, len(images)), network.layers[-1]
    batches = [
        maps[last.name].reshape(-1, network.classes)
        for start in range(0, len(images), size)
        for layer, maps in walk(network, images[start : start + size])
        if layer is last
    ]
    return np.concatenate(batches, dtype=np.float64)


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
    count = min(places, _MAX_PATCHES, max(_PATCH_VALUES // size, _ENOUGH_PATCHES))
    if conv.groups > 1:
        count = min(count, max(_PATCHES_PER_WEIGHT * size // conv.groups, _ENOUGH_PATCHES))
    chosen = np.sort(np.random.default_rng(0).choice(places, count, replace=False))
    grouped = view[np.unravel_index(chosen, view.shape[:3])].reshape(
        count, conv.window.area, conv.groups, -1
    )
    return (
        grouped.transpose(2, 0, 1, 3).reshape(conv.groups, count, -1).astype(np.float32, copy=False)
    )


def some_values(values: Maps) -> Maps:
    """A sample of a map's pixels, one a row."""
    pixels = values.reshape(-1, values.shape[-1])
    count = max(_RANGE_VALUES // pixels.shape[1], 2048)
    if len(pixels) <= count:
        return pixels
    return pixels[np.random.default_rng(0).integers(len(pixels), size=count)]


def ends(values: Maps) -> Maps:
    """Each channel's lowest and highest value."""
    # Images first: NumPy reduces long rows much faster than a few channels.
    return np.stack([values.min(axis=0).min(axis=(0, 1)), values.max(axis=0).max(axis=(0, 1))])


def peaks(values: Maps) -> Maps:
    """Each channel's largest magnitude."""
    return np.abs(ends(values)).max(axis=0)


def covering_format(values: Maps, bits: int, signed: bool) -> Format:
    """The finest format under which nothing saturates."""
    peak, high = max(values.max(), -values.min()), max(Format(bits, signed, 0).high, 1)
    return Format(bits, signed, math.ceil(math.log2(peak / high)) if peak else 0)


def fit_format(values: Maps, bits: int, signed: bool) -> tuple[Format, float]:
    """The format that loses least, so that outliers saturate, and the squared error it leaves."""
    values = values[values != 0]
    if not values.size:
        return Format(bits, signed, 0), 0.0
    widest = covering_format(values, bits, signed).exponent
    errors: dict[Format, float] = {}
    for exponent in range(widest, widest - 6, -1):
        grid = Format(bits, signed, exponent)
        steps = values * 2.0**-exponent
        inside = steps.clip(grid.low, grid.high)
        rounding, clipping = inside - np.rint(inside), steps - inside
        clipped = _CLIPPING_COST * float(clipping @ clipping) * 4.0**exponent
        errors[grid] = float(rounding @ rounding) * 4.0**exponent + clipped
        if clipped > min(errors.values()):  # A finer step only clips more.
            break
    return min(errors.items(), key=lambda entry: entry[1])
