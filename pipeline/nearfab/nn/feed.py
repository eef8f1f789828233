"""Shuffled, augmented batches, made on a second thread. No TensorFlow is involved."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images, Split
from nearfab.core.settings.train import Method

Labels = NDArray[np.int64]

NO_CLASS = -1
"""The label of an outlier."""

_BATCH_FOR_AN_OUTLIER = 8
_CHUNK_BYTES = 1 << 21
_MOST_CHUNK_STEPS = 64
_COLOUR_SAMPLE = 1 << 20


class Feeder:
    """An epoch's batches follow from the seed and its number alone, so a run can resume.

    Only `method`'s batch size, balance and augmentation are read, and what is unset is off. Any
    `outliers` take the place of one image in eight.
    """

    def __init__(
        self, split: Split, method: Method, seed: int, outliers: Images | None = None
    ) -> None:
        self._outliers = outliers
        self._split, self._method, self._seed = split, method, seed
        self.batch_size = method.batch_size or 128
        self.steps = -(-len(split) // self.batch_size)
        """Batches in an epoch. All are full: the last wraps around."""
        counts = np.bincount(split.labels)[split.labels]
        weights = counts ** -(method.balance or 0.0)
        self._visits = weights * (len(split) / weights.sum())
        self._colours = _colour_axes(split.images) if method.colour_noise else None

    def batches(self, epoch: int) -> Iterator[tuple[Images, Labels]]:
        """Raw pixels and labels, a batch at a time."""
        for images, labels in self.chunks(epoch):
            yield from zip(images, labels, strict=True)

    def chunks(self, epoch: int) -> Iterator[tuple[Images, Labels]]:
        """The same batches, stacked several at a time for a loop that runs inside a graph."""
        random = np.random.default_rng([self._seed, epoch])
        order = self._order(random)
        fitting = _CHUNK_BYTES // (self.batch_size * self._split.images[0].size)
        size = min(max(fitting, 1), _MOST_CHUNK_STEPS)
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(self._augmented, order[:size], random)
            for start in range(size, self.steps, size):
                ready = ahead
                ahead = thread.submit(self._augmented, order[start : start + size], random)
                yield ready.result()
            yield ahead.result()

    def _order(self, random: np.random.Generator) -> NDArray[np.intp]:
        """Image numbers by step. Balanced data has each image once; rare classes repeat."""
        shuffled = random.permutation(len(self._split))
        due = np.floor(self._visits[shuffled].cumsum() + random.uniform(0.01, 0.99)).astype(int)
        drawn = random.permutation(shuffled.repeat(np.diff(due, prepend=0)))
        return np.resize(drawn, (self.steps, self.batch_size))

    def _augmented(
        self, order: NDArray[np.intp], random: np.random.Generator
    ) -> tuple[Images, Labels]:
        source, labels = self._split.images[order.ravel()], self._split.labels[order.ravel()]
        if self._outliers is not None and len(self._outliers):
            taken = random.random(len(source)) < 1 / _BATCH_FOR_AN_OUTLIER
            source[taken] = self._outliers[random.integers(len(self._outliers), size=taken.sum())]
            labels[taken] = NO_CLASS
        tints = np.zeros((len(source), source.shape[3]))
        if self._colours is not None:
            tints = random.normal(0, self._method.colour_noise or 0, tints.shape) @ self._colours
        images = augment(source, self._method, random, tints)
        return images.reshape(*order.shape, *source.shape[1:]), labels.reshape(order.shape)


def augment(
    source: Images,
    method: Method,
    random: np.random.Generator,
    tints: NDArray[np.float64] | None = None,
) -> Images:
    """Each image moved at random, as far as `method` allows, and with its row of `tints` added."""
    count, height, width, channels = source.shape
    images, mappings = np.empty_like(source), _mappings(method, count, height, width, random)
    _warp(source, mappings, np.zeros((count, channels)) if tints is None else tints, images)
    return images


def _colour_axes(images: Images) -> NDArray[np.float64]:
    """The principal components of colour, one a row, each as long as its eigenvalue.

    AlexNet's noise is in units of eigenvalues, with pixels from 0 to 1.
    """
    sample = images[:: max(images.size // _COLOUR_SAMPLE, 1)].reshape(-1, images.shape[3]) / 255
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(sample.T)))
    return (vectors * values).T * 255


def _mappings(
    method: Method, count: int, height: int, width: int, random: np.random.Generator
) -> NDArray[np.float64]:
    """For each image, the 2x3 matrix that takes (row, column, 1) to where that pixel is read."""

    def spread(limit: float | None, *shape: int) -> NDArray[np.float64]:
        return random.uniform(-1, 1, (count, *shape)) * (limit or 0)

    sides = np.array([height, width])
    centre = (sides - 1) / 2
    angle = np.radians(spread(method.rotation))
    matrix = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], axis=1)
    kept = random.uniform(method.crop or 1, 1, (count, 1))
    may_flip = [method.flip in ("vertical", "both"), method.flip in ("horizontal", "both")]
    mirror = np.where(random.integers(0, 2, (count, 2)) & may_flip, -1, 1)
    matrix = matrix.reshape(count, 2, 2) * (kept * (1 + spread(method.zoom, 1)) * mirror)[:, None]
    # Whole pixels, so that an image which is only shifted stays sharp.
    reach = np.floor(sides * (method.shift or 0)).astype(int)
    shift = random.integers(-reach, reach + 1, (count, 2)) + spread(1, 2) * (1 - kept) * centre
    return np.concatenate([matrix, (centre + shift - matrix @ centre)[..., None]], axis=2)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _warp(source: Images, mappings: np.ndarray, tints: np.ndarray, out: Images) -> None:
    """Bilinear sampling; beyond an edge, the edge repeats."""
    count, height, width, channels = source.shape
    for n in range(count):
        image, m = source[n], mappings[n]
        for row in range(height):
            for column in range(width):
                y = min(max(m[0, 0] * row + m[0, 1] * column + m[0, 2], 0.0), height - 1.0)
                x = min(max(m[1, 0] * row + m[1, 1] * column + m[1, 2], 0.0), width - 1.0)
                top, left = int(y), int(x)
                down, across = y - top, x - left
                # Unsigned indices spare Numba a test for negative ones.
                y0, y1 = np.uint32(top), np.uint32(min(top + 1, height - 1))
                x0, x1 = np.uint32(left), np.uint32(min(left + 1, width - 1))
                for c in range(channels):
                    upper = image[y0, x0, c] * (1 - across) + image[y0, x1, c] * across
                    lower = image[y1, x0, c] * (1 - across) + image[y1, x1, c] * across
                    value = upper * (1 - down) + lower * down + tints[n, c]
                    out[n, row, column, c] = int(min(max(value, 0.0), 255.0) + 0.5)
