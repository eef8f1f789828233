"""Numbers that stand for images and groups, and decide their splits.

An image's key comes from the image as it was stored. So it does not depend on other images, on the
file's name, or on the size and range that the dataset is given.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images
from nearfab.core.duplicates import hashes
from nearfab.core.preparation import Preparation, batches
from nearfab.data.units import EIGHT_BIT_RANGES

Keys = NDArray[np.uint64]


def sample_keys(samples: NDArray[Any], preparation: Preparation) -> Keys:
    """8-bit pictures have the same keys as floats or 16-bit numbers."""
    convertible = all(limits in EIGHT_BIT_RANGES for limits in preparation.ranges)
    keys = np.empty(len(samples), np.uint64)
    for rows in batches(samples):
        if (batch := samples[rows]).dtype == np.uint8:
            keys[rows] = pixel_keys(batch)
            continue
        levels = preparation.levels(batch)
        pixels = levels.round().clip(0, 255).astype(np.uint8)
        exact = convertible & (np.abs(levels - pixels).max(axis=(1, 2, 3)) < 1e-3)
        keys[rows][exact] = pixel_keys(pixels[exact])
        keys[rows][~exact] = hashes(batch[~exact].astype("<f4"))
    return keys


def pixel_keys(images: Images, hashed: Keys | None = None) -> Keys:
    """Their hashes, which may be `hashed` already; but grey stored as RGB has the key of grey."""
    keys = np.array(hashes(images) if hashed is None else hashed)
    if images.shape[3] == 3:
        grey = np.arange(len(images))
        for step in 7, 1:  # a few pixels rule out nearly every colour image
            some = images[:, ::step, ::step][grey]
            grey = grey[(some == some[..., :1]).all(axis=(1, 2, 3))]
        keys[grey] = hashes(images[grey, :, :, 0])
    return keys


def text_key(text: str) -> int:
    """Never zero, which stands for no group."""
    encoded = text.encode(errors="surrogateescape")
    return zlib.adler32(encoded) << 32 | zlib.crc32(encoded) | 1 << 63


def scrambled(keys: Keys, salt: int) -> Keys:
    """Evenly spread, and unrelated from one salt to the next: SplitMix64's output function."""
    mixed = keys + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed ^ mixed >> np.uint64(31)
