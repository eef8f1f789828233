"""What an image holds, wherever that is: the strength of its colours, edges and spots."""

import numpy as np

from nearfab.core.dataset import Images
from nearfab.core.neighbours import Array

_CHUNK_VALUES = 1 << 15
"""Its maps stay in the processor's cache."""


def texture(images: Images) -> tuple[Array, Array]:
    """For each image, the means of a few filters' outputs, and their peaks."""
    step = max(_CHUNK_VALUES // images[0].size, 1)
    means, peaks = [], []
    for start in range(0, len(images), step):
        maps = _filtered(images[start : start + step])
        means.append(np.hstack([each.mean(axis=(2, 3)) for each in maps]))
        peaks.append(np.hstack([each.max(axis=(2, 3)) for each in maps]))
    return np.sqrt(np.concatenate(means)), np.sqrt(np.concatenate(peaks))


def _filtered(images: Images) -> list[Array]:
    """Maps that are never negative, of brightness and of the differences between channels."""
    channels = np.ascontiguousarray(np.moveaxis(images, 3, 1), np.float32)
    planes = np.hstack([channels.mean(axis=1, keepdims=True), np.diff(channels, axis=1)])
    centre = planes[..., 1:-1, 1:-1]
    down = 2 * centre - planes[..., :-2, 1:-1] - planes[..., 2:, 1:-1]
    across = 2 * centre - planes[..., 1:-1, :-2] - planes[..., 1:-1, 2:]
    slopes = centre - planes[..., :-2, :-2], centre - planes[..., :-2, 2:]
    # A spot curves both ways alike, which an edge does not.
    signed = centre, -centre, np.minimum(down, across), -np.maximum(down, across)
    return [*(np.maximum(each, 0) for each in signed), *map(np.abs, (down, across, *slopes))]
