"""Chooses the size of large images: the smallest at which false labels have stopped falling.

Two views of an image are compared with its neighbours'. Pixels show detail that is always in one
place. The strength of edges and spots, wherever they are, shows textures and small marks.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nearfab.core.dataset import Images, Split
from nearfab.core.neighbours import weighted_false_labels
from nearfab.core.network import Pair, Shape
from nearfab.core.sizes import SizeTrial
from nearfab.core.texture import texture

Array = NDArray[Any]

_SIDES = (32, 48, 64, 96, 128)
BACKBONE_SIDES = (48, 64, 80, 96, 128, 160)
_MOST_BYTES = 1 << 31
"""A dataset gets no size above the smallest at which it would take more."""
_NEIGHBOURS = 10
_WORTHWHILE, _SURE = 0.01, 2.0
"""A larger size must cut false labels by this much, and by this many standard errors."""
_TELLING, _UNTOLD = 0.5, 2
"""Neighbours that make over half of chance's errors cannot tell which detail matters. Then the
size is at least the third, which trains better on photos and costs no more behind a stride."""


def in_proportion(height: int, width: int, side: int) -> Pair:
    """A size with about as many pixels as a square of that `side`."""
    scale = side / math.sqrt(height * width)
    # Multiples of four pass through two pooling layers with no rows left over.
    return max(4, 4 * round(height * scale / 4)), max(4, 4 * round(width * scale / 4))


def sizes_for(original: Shape, images: int, sides: tuple[int, ...] = _SIDES) -> list[Pair]:
    """The sizes to consider for so many images, the smallest first."""
    height, width, channels = original
    most = min(height * width, _MOST_BYTES / (images * channels))
    allowed = (side for side in sides if side == sides[0] or side * side <= most)
    return [in_proportion(height, width, side) for side in allowed]


def choose_size(sample: Split, sizes: list[Pair]) -> list[SizeTrial]:
    """The evidence for each of `sizes`. `sample` holds distinct images at the last of them."""
    textures: list[Array] = []
    false = []
    for size in sizes:
        images = resized(sample.images, size)
        # A network sees the coarser scales too.
        textures += texture(images)
        views = images.mean(axis=3, dtype=np.float32).reshape(len(images), -1), np.hstack(textures)
        both = [weighted_false_labels(view, sample.labels, _NEIGHBOURS) for view in views]
        false.append(min(both, key=np.mean))
    best = min(false, key=np.mean)

    def loses_detail(own: Array) -> bool:
        excess = own - best
        return bool(excess.mean() > max(_WORTHWHILE, _SURE * excess.std() / math.sqrt(len(own))))

    chance = 1 - np.square(np.bincount(sample.labels) / len(sample)).sum()
    least = _UNTOLD if best.mean() > _TELLING * chance else 0
    enough = next(at for at, own in enumerate(false) if not loses_detail(own))
    chosen = sizes[min(max(enough, least), len(sizes) - 1)]
    return [
        SizeTrial(size=list(size), false_labels=float(own.mean()), chosen=size == chosen)
        for size, own in zip(sizes, false, strict=True)
    ]


def resized(images: Images, size: Pair) -> Images:
    if images.shape[1:3] == size:
        return images
    result = np.empty((len(images), *size, images.shape[3]), np.uint8)
    for index, channel in np.ndindex(len(images), images.shape[3]):
        plane = Image.fromarray(images[index, :, :, channel])
        result[index, :, :, channel] = np.asarray(
            plane.resize(size[::-1], Image.Resampling.BILINEAR)
        )
    return result
