"""Label-aware false neighbours: images whose nearest neighbour belongs to another class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images, Split
from nearfab.core.network import Pair, Shape

Array = NDArray[Any]

_MAX_IMAGES, _MAX_PIXELS = 2000, 48 * 48
_MAX_VALUES = _MAX_IMAGES * _MAX_PIXELS * 4


def reduction(shape: Shape) -> Pair:
    """The blocks to average, so that at most 48x48 pixels are left. The longer side gives way.

    Their sides run 1, 2, 3, 4, 6, 8, 12: a small stride after a pool that divides for free.
    """
    block = [1, 1]
    while (rows := shape[0] // block[0]) * (columns := shape[1] // block[1]) > _MAX_PIXELS:
        for axis, grows in enumerate((2 * rows >= columns, 2 * columns >= rows)):
            block[axis] += grows << max(block[axis].bit_length() - 2, 0)
    return block[0], block[1]


def reduced_pixels(shape: Shape) -> int:
    rows, columns = reduction(shape)
    return (shape[0] // rows) * (shape[1] // columns)


def draw(split: Split, random: np.random.Generator) -> Split:
    """A random sample with the large images reduced, so that its size has a bound."""
    return reduced(split, sample_rows(split, random))


def sample_rows(split: Split, random: np.random.Generator) -> NDArray[np.intp]:
    shape = split.images.shape[1:]
    count = min(
        _MAX_IMAGES, len(split), max(_MAX_VALUES // (reduced_pixels(shape) * shape[2]), 100)
    )
    return random.choice(len(split), count, replace=False)


def class_by_class(labels: Array, random: np.random.Generator) -> NDArray[np.intp]:
    """An order whose beginning takes from the classes in turn, so that a rare one has its say.

    A turn is ten images: with hundreds of classes, some wait so that the others have neighbours.
    """
    rows = random.permutation(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    turn = (np.arange(len(rows)) - labels[rows].searchsorted(labels[rows])) // 10
    return rows[np.argsort(turn, kind="stable")]


def reduced(split: Split, rows: NDArray[np.intp]) -> Split:
    block = reduction(split.images.shape[1:])
    return Split(np.stack([_reduce(split.images[row], block) for row in rows]), split.labels[rows])


def _reduce(image: Images, block: Pair) -> Images:
    if block == (1, 1):
        return image
    rows, columns = image.shape[0] // block[0], image.shape[1] // block[1]
    strips = image[: rows * block[0]].reshape(rows, block[0], -1, image.shape[2])
    summed = strips.sum(axis=1, dtype=np.uint32)
    total = sum(summed[:, first :: block[1]][:, :columns] for first in range(block[1]))
    return np.rint(total / (block[0] * block[1])).astype(np.uint8)


def false_labels(maps: Array, labels: Array) -> float:
    """The share of images whose nearest neighbour, by their maps, has another label."""
    return float(np.mean(labels[squared_distances(_flat(maps)).argmin(axis=1)] != labels))


def weighted_false_labels(features: Array, labels: Array, most_neighbours: int) -> Array:
    """For each image, the share of its neighbours that belong to another class.

    A feature counts by how much it differs between the classes. That is measured on one half of
    the images and tried on the other, or else more features would always seem better.
    """
    features = features.astype(np.float32)
    features -= features.mean(axis=0)
    variances = np.maximum(np.einsum("ij,ij->j", features, features) / len(features), 1e-6)
    classes, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    neighbours = int(np.clip(np.median(counts) // 4, 1, most_neighbours))
    half, false = np.argsort(np.argsort(labels, kind="stable")) % 2 == 0, np.empty(len(labels))
    for fitted in half, ~half:
        members = ((labels == np.arange(len(classes))[:, None]) & fitted).astype(np.float32)
        between = (members @ features) ** 2 / members.sum(axis=1, keepdims=True).clip(1)
        explained = between.sum(axis=0) / variances
        distances = squared_distances(features * np.sqrt(explained / variances))
        nearest = np.argpartition(distances[~fitted], neighbours - 1)[:, :neighbours]
        false[~fitted] = (labels[nearest] != labels[~fitted, None]).mean(axis=1)
    return false


def nearest_labels(known: Split, images: Images) -> NDArray[np.int64]:
    """For each image, the label of the nearest known one."""
    examples, queries = _flat(known.images) - 128, _flat(images) - 128
    closeness = queries @ examples.T - np.square(examples).sum(axis=1) / 2
    return known.labels[closeness.argmax(axis=1)]


def squared_distances(vectors: Array) -> Array:
    """Between all pairs of rows, by one matrix product; infinite from a row to itself."""
    centred = vectors - vectors.mean(axis=0)
    distances = centred @ centred.T
    norms = distances.diagonal().copy()
    distances *= -2
    distances += norms
    distances += norms[:, None]
    np.fill_diagonal(distances, np.inf)
    return distances


def _flat(maps: Array) -> Array:
    return maps.reshape(len(maps), -1).astype(np.float32, copy=False)
