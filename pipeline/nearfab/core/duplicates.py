"""Finds images that are the same, or nearly so."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images, Split

Thumbnails = NDArray[np.float32]

_CELLS = 144
# Images are near-duplicates when their squared distance is below this share of their class's usual.
_NEAR = 0.01
_TILE = 2**21
_MOST_COUNTED, _ASKED_SHARE = 60_000, 1 / 30


def hashes(images: NDArray[Any]) -> NDArray[np.uint64]:
    rows = np.ascontiguousarray(images)
    digests = b"".join([hashlib.sha256(image).digest()[:8] for image in rows])
    return np.frombuffer(digests, "<u8")


def without_duplicates(split: Split) -> Split:
    """One image of each group of copies and near-duplicates. Classes are compared pair by pair."""
    kept = []
    for label in np.unique(split.labels):
        members = np.flatnonzero(split.labels == label)
        members = members[np.sort(np.unique(hashes(split.images[members]), return_index=True)[1])]
        likeness = Likeness(thumbnails(split.images[members]))
        repeats = np.tril(likeness.near(likeness.thumbnails), -1).any(axis=1)
        kept.append(members[~repeats])
    rows = np.sort(np.concatenate(kept))
    return Split(split.images[rows], split.labels[rows])


def distinct_count(split: Split) -> float:
    """About how many images there are, if near-duplicates count as one. At most 60,000."""
    counted = np.random.default_rng(0).permutation(len(split))[:_MOST_COUNTED]
    labels, total = split.labels[counted], 0.0
    for label in np.unique(labels):
        likeness = Likeness(thumbnails(split.images[counted[labels == label]]))
        size = len(likeness.thumbnails)
        company = likeness.counts(likeness.thumbnails[: max(round(size * _ASKED_SHARE), 50)])
        total += size * float(np.mean(1 / np.maximum(company, 1)))
    return total


class Likeness:
    """Compares images with those of one class, ignoring brightness and contrast."""

    def __init__(self, members: Thumbnails) -> None:
        self.thumbnails = members
        mean = members.mean(axis=0, dtype=np.float64)
        lengths = np.einsum("ij,ij->i", members, members).mean(dtype=np.float64)
        usual = 2 * float(lengths - mean @ mean)
        # Between unit vectors, the squared distance is 2 - 2 * cosine.
        self.least_cosine = 1 - max(_NEAR * usual / 2, 1e-5)

    def near(self, asked: Thumbnails) -> NDArray[np.bool_]:
        """Whether each of `asked` (rows) is near each image of the class (columns)."""
        return asked @ self.thumbnails.T >= self.least_cosine

    def counts(self, asked: Thumbnails) -> NDArray[np.intp]:
        """How many images of the class each of `asked` is near."""
        counts = np.zeros(len(asked), np.intp)
        step = max(1, _TILE // len(asked))
        for start in range(0, len(self.thumbnails), step):
            near = self.thumbnails[start : start + step] @ asked.T >= self.least_cosine
            counts += np.bincount(np.flatnonzero(near) % len(asked), minlength=len(asked))
        return counts


def thumbnails(images: Images) -> Thumbnails:
    """Unit vectors of about 144 block averages. Those of flat images are zero, and near nothing."""
    count, height, width, channels = images.shape
    cells = max(_CELLS // channels, 16)
    rows = min(height, round(math.sqrt(cells)))
    down, across = _averaging(height, rows), _averaging(width, min(width, round(cells / rows)))
    vectors = np.empty((count, rows * len(across) * channels), np.float32)
    step = max(1, 2**17 // images[0].size)  # a batch that stays in the processor's cache
    for start in range(0, count, step):
        batch = images[start : start + step].astype(np.float32)
        lines = down @ batch.reshape(-1, height, width * channels)
        blocks = np.tensordot(lines.reshape(-1, width, channels), across, axes=(1, 1))
        vectors[start : start + step] = blocks.reshape(len(batch), -1)
    vectors -= vectors.mean(axis=1, keepdims=True)
    vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1)[:, None]
    return vectors


def _averaging(size: int, cells: int) -> NDArray[np.float32]:
    member = np.arange(size) * cells // size == np.arange(cells)[:, None]
    return (member / member.sum(axis=1, keepdims=True)).astype(np.float32)
