"""What false neighbours say about a dataset, level by level. A level ends with a pool."""

import math
from dataclasses import dataclass

import numpy as np

from nearfab.core.dataset import Split
from nearfab.core.duplicates import without_duplicates
from nearfab.core.neighbours import class_by_class, false_labels, weighted_false_labels
from nearfab.core.network import Pair, Window
from nearfab.core.texture import texture
from nearfab.estimate.masks import crop_size, knee, settled_map
from nearfab.estimate.proxy import proxy_layer
from nearfab.estimate.rule import Array
from nearfab.estimate.units import pooled_curve, units_below

UNITS_LEVEL = 0.05
"""A layer needs enough units to bring its false fraction down to this."""
_LARGEST_MASK = 7
_MAP_ERROR = 0.01
_HARD = 0.4
_SMALLEST_FOR_MARKS, _PEAK_IMAGES, _PEAK_VALUES = 16, 600, 1 << 23


@dataclass(frozen=True)
class Level:
    mask_map: Array
    mask: Pair
    units_curve: Array
    units: int
    """The fewest that keep neighbours true."""
    votes: tuple[Pair, ...] = ()
    """The paper's candidates, where it chose the mask."""


@dataclass(frozen=True)
class Survey:
    levels: tuple[Level, ...]
    false_labels: tuple[float, ...]
    """On the pixels, then on each level's output."""
    false_labels_anywhere: float
    """On the last level's output averaged over positions: what is there, but not where."""
    chance: float
    """The share of false labels if images said nothing about their class."""
    false_labels_at_peaks: float = 1.0
    """By the strongest edges and spots alone, wherever they are, and at the images' full size."""

    @property
    def sees_a_mark(self) -> bool:
        """Whether the class lies in some small mark, which an average would drown."""
        others = min(*self.false_labels, self.false_labels_anywhere)
        return self.false_labels_at_peaks < min(others / 2, others - 0.1)

    @property
    def difficulty(self) -> float:
        """From 0, where neighbours share their class, to 1, where they do so only by chance."""
        least = min(*self.false_labels, self.false_labels_anywhere)
        least = self.false_labels_at_peaks if self.sees_a_mark else least
        return min(least / self.chance, 1) if self.chance else 0

    @property
    def is_hard(self) -> bool:
        """Whether accuracy will be limited by the network, more than by noise in the labels."""
        return self.difficulty > _HARD

    @property
    def position_matters(self) -> float:
        """The log of how much false labels grow when position is averaged away."""
        # The constant keeps a handful of images from deciding.
        return math.log((self.false_labels_anywhere + 0.01) / (np.mean(self.false_labels) + 0.01))


def pool_size(size: Pair) -> Pair:
    """Halve each side of at least 4, or quarter one that is far the longer, as in a signal."""
    rows, columns = (
        4 if side >= max(32, 4 * other) else 2 if side >= 4 else 1
        for side, other in (size, size[::-1])
    )
    return rows, columns


def survey(sample: Split, random: np.random.Generator) -> Survey:
    # A copy is its original's nearest neighbour, and would make any task look easy.
    sample = without_duplicates(sample)
    maps, levels = sample.images, []
    shares = [false_labels(maps, sample.labels)]
    while True:
        levels.append(level := _study(maps, random))
        pool = pool_size(maps.shape[1:3])
        maps = proxy_layer(maps, level.mask, 2 * level.units, Window(pool, pool), random)
        shares.append(false_labels(maps, sample.labels))
        if max(maps.shape[1:3]) <= 4:
            break
    anywhere = false_labels(maps.mean(axis=(1, 2)), sample.labels)
    chance = 1 - np.square(np.bincount(sample.labels) / len(sample)).sum()
    # No network tells identical images apart, so they are no reason for a large one.
    varied = np.ptp(sample.images, axis=0).any()
    return Survey(tuple(levels), tuple(shares), anywhere, float(chance * varied))


def false_labels_at_peaks(train: Split, random: np.random.Generator) -> float:
    if min(train.images.shape[1:3]) < _SMALLEST_FOR_MARKS:
        return 1.0
    count = min(max(_PEAK_VALUES // train.images[0].size, 50), _PEAK_IMAGES, len(train))
    rows = np.sort(class_by_class(train.labels, random)[:count])
    sample = without_duplicates(Split(train.images[rows], train.labels[rows]))
    return float(weighted_false_labels(texture(sample.images)[1], sample.labels, 1).mean())


def _study(maps: Array, random: np.random.Generator) -> Level:
    # Larger masks leave too few positions for their false fraction to mean anything.
    rows, columns = (
        min(_LARGEST_MASK, max(side // 2, min(side, 3))) for side in crop_size(maps.shape[1:])
    )
    fractions = settled_map(maps, (rows, columns), random, _MAP_ERROR)
    # Odd sides of at least 3 have a centre, and see both sides of an edge. A signal has only one
    # direction to look in, so it looks further.
    least = 3 if min(rows, columns) > 1 else 5
    heights, widths = (range(min(side, least), side + 1, 2) for side in (rows, columns))
    masks = sorted(((r, c) for r in heights for c in widths), key=math.prod)
    mask = knee(fractions, masks)
    curve = pooled_curve(maps, mask, random)
    return Level(fractions, mask, curve, units_below(curve, UNITS_LEVEL))
