"""Decodes image files, in batches, and notes every one that is damaged."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nearfab.core import progress
from nearfab.core.dataset import Images
from nearfab.core.errors import BadInput
from nearfab.core.preparation import (
    DEEP_MODES,
    Pixels,
    Preparation,
    Shape,
    eight_bit,
    naming,
    open_image,
    with_channels,
)
from nearfab.data.jpeg import decode_plain
from nearfab.data.keys import Keys, pixel_keys, sample_keys
from nearfab.data.units import clipped_count

# Pillow lets go of the interpreter lock while it decodes, which pays from about this size.
_THREADED_PIXELS = 96 * 96
_BATCH = 128


@dataclass
class Prepared:
    images: Images
    keys: Keys
    clipped: int = 0
    faults: list[str] = field(default_factory=list)
    """A sentence for each damaged file. Its image is black."""
    hashes: Keys | None = None
    """Those of `images`, where finding the keys gave them too."""


def read_files(files: list[str], preparation: Preparation, original: Shape) -> Prepared:
    """Files that are all grey come back with one channel, whatever the preparation asks for."""
    large = original[0] * original[1] >= _THREADED_PIXELS
    threads = min(8, os.cpu_count() or 1) if large else 1

    def batch(start: int) -> Prepared:
        return _read_batch(files[start : start + _BATCH], preparation)

    images = np.empty((len(files), *preparation.shape[:2], 1), np.uint8)
    result = Prepared(images, np.empty(len(files), np.uint64))
    starts = range(0, len(files), _BATCH)
    with (
        progress.task("Reading images", len(files)) as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        for start, part in zip(
            starts, (pool.map if threads > 1 else map)(batch, starts), strict=True
        ):
            if part.images.shape[3] > result.images.shape[3]:
                grey = result.images
                result.images = np.empty((len(files), *part.images.shape[1:]), np.uint8)
                result.images[:start] = grey[:start]
            result.images[start : start + _BATCH] = part.images
            result.keys[start : start + _BATCH] = part.keys
            result.clipped += part.clipped
            result.faults += part.faults
            advance(len(part.images))
    return result


def _read_batch(files: list[str], preparation: Preparation) -> Prepared:
    height, width, most_channels = preparation.shape
    images, keys, clipped, faults = [], [], 0, []
    fast = False
    for file in files:
        if fast and (plain := decode_plain(file, height, width)):
            images.append(plain[0])
            keys.append(zlib.crc32(plain[1]))
            continue
        try:
            image, key, wild = _with_pillow(file, preparation)
        except BadInput as error:
            image, key, wild = np.zeros((height, width, 1), np.uint8), 0, 0
            faults.append(str(error))
        # `predict` uses Pillow, so the fast path runs only where its libjpeg gives the same pixels.
        if not images and (plain := decode_plain(file, height, width)):
            fast = np.array_equal(plain[0], image)
        images.append(image)
        keys.append(key)
        clipped += wild
    channels = min(most_channels, max(image.shape[2] for image in images))
    stacked = np.array([with_channels(image, channels) for image in images])
    return Prepared(stacked, np.array(keys, np.uint64), clipped, faults)


def _with_pillow(file: str, preparation: Preparation) -> tuple[Pixels, int, int]:
    """The pixels, the key, and the number of values that were clipped."""
    with naming(file), open_image(file) as opened:
        image = preparation.drafted(opened)
        if image.mode in DEEP_MODES:
            values = np.asarray(image)[None, ..., None]
            pixels, key = preparation.decode(image), int(sample_keys(values, preparation)[0])
            return pixels, key, clipped_count(values, preparation) if preparation.ranges else 0
        if opened.format in ("JPEG", "MPO"):  # decoded at a scale that depends on the size
            return preparation.decode(image), zlib.crc32(Path(file).read_bytes()), 0
        image = eight_bit(image)
        pixels = preparation.decode(image)
        resized = pixels.shape[:2] != (image.height, image.width)
        whole = np.atleast_3d(np.asarray(image)) if resized else pixels
        return pixels, int(pixel_keys(whole[None])[0]), 0
