"""Units: how many random directions a layer's patches need before their neighbours are true."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nearfab.core.neighbours import squared_distances
from nearfab.core.network import Pair
from nearfab.estimate.kernels import nested_nearest
from nearfab.estimate.masks import crop
from nearfab.estimate.rule import Array, parted_fraction

MAX_UNITS = 50


def sample_patches(maps: Array, mask: Pair, count: int, random: np.random.Generator) -> Array:
    """Random patches as rows, each in the order channel, row, column."""
    windows = sliding_window_view(maps, mask, axis=(1, 2))
    image, row, column = random.integers(0, windows.shape[:3], (count, 3)).T
    return windows[image, row, column].reshape(count, -1).astype(np.float32)


def paper_curve(maps: Array, mask: Pair, random: np.random.Generator, planes: int = 24) -> Array:
    """The paper's curve: the false fraction for one plane's patches in 1 to 50 dimensions."""
    curves = []
    for image, channel in random.integers(0, [len(maps), maps.shape[3]], (planes, 2)):
        windows = sliding_window_view(crop(maps[image, ..., channel], random), mask)
        vectors = windows.reshape(-1, mask[0] * mask[1]).astype(np.float64)
        if len(vectors) < 3 or not np.ptp(vectors):
            continue
        # Equal patches must stay equal, whatever order a matrix product sums their rows in.
        distinct, position = np.unique(vectors, axis=0, return_inverse=True)
        projected = _project(distinct, random)[position]
        nearest = nested_nearest(projected[:-1])
        curves.append([parted_fraction(projected[:, : k + 1], j) for k, j in enumerate(nearest)])
    return np.mean(curves, axis=0) if curves else np.zeros(MAX_UNITS)


def pooled_curve(maps: Array, mask: Pair, random: np.random.Generator, rounds: int = 4) -> Array:
    """The false fraction of distinct patches from many images, in 1 to 50 dimensions.

    A neighbour in the projection is false if it is really over twice as far as the nearest patch.
    Unlike the paper's curve, this one sees all channels at once, and falls to zero.
    """
    curves = []
    for _ in range(rounds):
        patches = np.unique(sample_patches(maps, mask, 4000, random).round(3), axis=0)
        patches = random.permutation(patches)[:800].astype(np.float64)
        if len(patches) < 3:
            continue
        distances = squared_distances(patches)
        found = distances[np.arange(len(patches)), nested_nearest(_project(patches, random))]
        curves.append(np.mean(found > 2**2 * distances.min(axis=1) + 1e-9, axis=1))
    return np.mean(curves, axis=0) if curves else np.zeros(MAX_UNITS)


def _project(vectors: Array, random: np.random.Generator) -> Array:
    return (vectors @ random.standard_normal((vectors.shape[1], MAX_UNITS))).astype(np.float32)


def units_below(curve: Array, level: float) -> int:
    """The fewest dimensions whose false fraction is at most `level`, or else lowest."""
    return int(np.argmax(curve <= max(level, curve.min()))) + 1
