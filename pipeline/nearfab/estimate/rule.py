"""The false-neighbour rule, for any sequence of vectors.

Vector i and its nearest neighbour j are false neighbours when their successors part: with every
coordinate scaled to 0-1, d0 from i to j and d1 from i+1 to j+1, (d0 + d1) / d0 > 10. The last
vector has no successor and takes no part. Of equally near neighbours the first counts. Pairs at
distance zero say nothing about unfolding, so they are left out; with no pair left, none is false.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

Array = NDArray[Any]

PARTING = (10 - 1) ** 2 * (1 + 1e-9)
"""The rule as d1² > PARTING * d0². Pixels often hit 10 exactly; rounding must not decide those."""


def parted_fraction(vectors: Array, nearest: Array) -> float:
    """The share of false pairs, given the nearest neighbour of every vector but the last."""
    span = np.ptp(vectors, axis=0)
    scaled = vectors / np.where(span > 0, span, 1)
    before = np.square(scaled[:-1] - scaled[nearest]).sum(axis=1)
    after = np.square(scaled[1:] - scaled[nearest + 1]).sum(axis=1)
    counted = before > 0
    return float(np.mean(after[counted] > PARTING * before[counted])) if counted.any() else 0.0


def series_fractions(series: ArrayLike, dimensions: int = 8, delay: int = 1) -> Array:
    """The false fraction of a series, embedded with `delay` in 1 to `dimensions` dimensions."""
    values = np.asarray(series, dtype=np.float64)
    if values.ndim != 1 or len(values) < (dimensions + 2) * delay:
        raise ValueError(f"Need a flat series of at least {(dimensions + 2) * delay} values.")
    fractions = []
    for size in range(1, dimensions + 1):
        # Thinning by the delay makes a vector's successor hold the next delayed coordinate.
        vectors = sliding_window_view(values[::delay], size)
        nearest = KDTree(vectors[:-1]).query(vectors[:-1], k=2)[1][:, 1]
        fractions.append(parted_fraction(vectors, nearest))
    return np.array(fractions)


def embedding_dimension(series: ArrayLike, delay: int = 1, dimensions: int = 8) -> int | None:
    """The first dimension with under 1% false neighbours; None if `dimensions` is not enough."""
    (unfolded,) = np.nonzero(series_fractions(series, dimensions, delay) < 0.01)
    return int(unfolded[0]) + 1 if len(unfolded) else None
