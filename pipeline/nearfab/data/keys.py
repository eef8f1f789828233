"""Numbers that stand for images and groups, and decide their splits.

An image's key comes from the image as it was stored. So it does not depend on other images, on the
file's name, or on the size and range that the dataset is given.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.preparation import Preparation, batches
from nearfab.data.units import EIGHT_BIT_RANGES

Keys = NDArray[np.uint64]


def sample_keys(samples: NDArray[Any], preparation: Preparation) -> Keys:
    """8-bit pictures have the same keys as floats or 16-bit numbers, and grey ones as RGB."""
    keys: list[int] = []
    convertible = all(limits in EIGHT_BIT_RANGES for limits in preparation.ranges)
    for rows in batches(samples):
        batch = samples[rows]
        if batch.dtype == np.uint8:
            keys += map(pixels_key, batch)
            continue
        levels = preparation.levels(batch)
        pixels = levels.round().clip(0, 255).astype(np.uint8)
        exact = convertible & (np.abs(levels - pixels).max(axis=(1, 2, 3)) < 1e-3)
        keys += [
            pixels_key(pixels[at]) if exact[at] else zlib.crc32(values.astype("<f4").tobytes())
            for at, values in enumerate(batch)
        ]
    return np.array(keys, np.uint64)


def pixels_key(pixels: NDArray[np.uint8]) -> int:
    if pixels.shape[2] == 3:
        red = pixels[..., 0].tobytes()
        if red == pixels[..., 1].tobytes() == pixels[..., 2].tobytes():
            return zlib.crc32(red)
    return zlib.crc32(pixels.tobytes())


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
