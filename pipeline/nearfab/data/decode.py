"""Turns a source's parts into pixels and label indices."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nearfab.core import progress
from nearfab.core.dataset import Images, Split
from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation, Shape, describe, naming, open_image, with_channels
from nearfab.core.settings.data import DataSettings
from nearfab.data.inspection import survey
from nearfab.data.jpeg import decode_plain
from nearfab.data.labels import encode
from nearfab.data.parts import MAX_IMAGES, Subset, Subsets, check_size

MAX_SAMPLE_VALUES = 512 * 512 * 3
# Pillow lets go of the interpreter lock while it decodes, which pays from about this size.
_THREADED_PIXELS = 96 * 96
_BATCH = 128


@dataclass
class Decoded:
    """A source's own splits, before any more are held out."""

    classes: tuple[str, ...]
    splits: dict[str, Split]
    names: dict[str, NDArray[np.str_]]
    """Each image's file, for the splits that came from files."""
    preparation: Preparation
    original: Shape
    warnings: list[str]


def decode(
    parts: Subsets, settings: DataSettings, shape: Shape | None, outputs: int | None
) -> Decoded:
    classes, labels = encode(parts, settings.classes, outputs)
    preparation, original = survey(parts["train"], settings, shape)
    _check_limits(sum(map(len, labels.values())), preparation.shape)
    large = original[0] * original[1] >= _THREADED_PIXELS
    threads = min(8, os.cpu_count() or 1) if large else 1

    images = {"train": _pixels(parts["train"], preparation, threads)}
    if not (shape or settings.channels) and _is_grey(images["train"]):
        images["train"] = np.ascontiguousarray(images["train"][..., :1])
        preparation = replace(preparation, shape=(*preparation.shape[:2], 1))
    for role in parts.keys() - {"train"}:
        images[role] = _pixels(parts[role], preparation, threads)
    return Decoded(
        classes,
        {
            role: Split(with_channels(images[role], preparation.shape[2]), labels[role])
            for role in parts
        },
        {
            role: _names(part.samples)
            for role, part in parts.items()
            if isinstance(part.samples, list)
        },
        preparation,
        original,
        [warning for part in parts.values() for warning in part.warnings],
    )


def _check_limits(count: int, shape: Shape) -> None:
    if count > MAX_IMAGES:
        raise BadInput(f"{count:,} images are more than the limit of {MAX_IMAGES:,}.")
    if math.prod(shape) > MAX_SAMPLE_VALUES:
        raise BadInput(
            f"An input of {describe(shape)} is over the limit of {MAX_SAMPLE_VALUES:,} values. "
            "Set a smaller data.size."
        )
    check_size(count * math.prod(shape), f"{count:,} images of {describe(shape)}")


def _pixels(part: Subset, preparation: Preparation, threads: int) -> Images:
    """Files that are all grey come back with one channel, whatever the preparation asks for."""
    files = part.samples
    if not isinstance(files, list):
        with naming(part.origin):
            return preparation.arrays(files)

    def batch(start: int) -> Images:
        return _decode_files(files[start : start + _BATCH], preparation)

    result = np.empty((len(files), *preparation.shape[:2], 1), np.uint8)
    starts = range(0, len(files), _BATCH)
    with (
        progress.task("Reading images", len(files)) as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        for start, images in zip(
            starts, (pool.map if threads > 1 else map)(batch, starts), strict=True
        ):
            if images.shape[3] > result.shape[3]:
                grey, result = result, np.empty((len(files), *images.shape[1:]), np.uint8)
                result[:start] = grey[:start]
            result[start : start + _BATCH] = images
            advance(len(images))
    return result


def _decode_files(files: list[str], preparation: Preparation) -> Images:
    def with_pillow(file: str) -> Images:
        with naming(file), open_image(file) as image:
            return preparation.decode(preparation.drafted(image))

    height, width, most_channels = preparation.shape
    images = [with_pillow(files[0])]
    # `predict` uses Pillow, so the fast path runs only where its libjpeg gives the same pixels.
    fast = np.array_equal(decode_plain(files[0], height, width), images[0])  # type: ignore[arg-type]
    for file in files[1:]:
        image = decode_plain(file, height, width) if fast else None
        images.append(with_pillow(file) if image is None else image)
    channels = min(most_channels, max(image.shape[2] for image in images))
    return np.array([with_channels(image, channels) for image in images])


def _is_grey(images: Images) -> bool:
    _, height, _, channels = images.shape
    if channels != 3 or height == 1:
        return channels == 1
    batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
    return all((batch == batch[..., :1]).all() for batch in batches)


def _names(files: list[str]) -> NDArray[np.str_]:
    """The paths without the folders that they share, which are nobody else's business."""
    shared = os.path.commonprefix(files).rfind(os.sep) + 1  # noqa: RUF071 (cut at a separator)
    names = os.fsencode("\0".join(file[shared:] for file in files)).decode(errors="replace")
    return np.array(names.split("\0"))
