"""Searches a class for near-duplicates, without comparing every pair."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images
from nearfab.core.duplicates import Likeness, Thumbnails
from nearfab.core.preparation import batches

Rows = NDArray[np.intp]

_ASKED, _COMPARED = 128, 8192
_SAMPLED = 64
_NEAR_IN_FULL = 0.3  # looser than for thumbnails, which average noise away


class ClassIndex:
    """A class's thumbnails, sorted along the direction in which they vary most.

    Images that are near are near along it too, so only a narrow band is compared.
    """

    def __init__(self, members: Thumbnails) -> None:
        self._members = members
        self._least_cosine = Likeness(members).least_cosine
        self._radius = float(np.sqrt(2 - 2 * self._least_cosine))
        self._direction = _main_direction(members)
        along = members @ self._direction
        self._order = np.argsort(along)
        self._along, self._sorted = along[self._order], members[self._order]

    def linked(self, roots: Rows, seeds: NDArray[np.bool_]) -> Rows:
        """Joins groups that hold near-duplicates, outwards from the images marked in `seeds`."""
        asked = np.zeros(len(roots), bool)
        while len(frontier := np.flatnonzero(np.isin(roots, roots[seeds]) & ~asked)):
            asked[frontier] = True
            for rows, columns, cosines in self._bands(self._members[frontier]):
                near = cosines >= self._least_cosine
                if np.count_nonzero(near) > len(near) * 8:  # else too few pairs to be worth sifting
                    near &= roots[frontier[rows], None] != roots[columns]
                one, other = np.divmod(np.flatnonzero(near), len(columns))
                roots = joined(roots, frontier[rows[one]], columns[other])
        return roots

    def originals(self, asked: Thumbnails) -> Rows:
        """The member that each of `asked` seems to be a copy of, or -1.

        Where a class is a continuum, such as a tone in every phase, any new image has a close
        neighbour. A copy is much closer than members are to each other, or shares an island with
        the members that it is near.
        """
        nearest, best = np.full(len(asked), -1), np.zeros(len(asked), np.float32)
        for rows, columns, cosines in self._bands(asked):
            highest = cosines.max(axis=1)
            better = (highest >= self._least_cosine) & (highest > best[rows])
            nearest[rows[better]] = columns[cosines[better].argmax(axis=1)]
            best[rows[better]] = highest[better]
        if len(suspects := np.flatnonzero(nearest >= 0)):
            if (spacing := self._spacing()) > self._radius:
                suspects = suspects[_distance(best[suspects]) >= spacing / 4]
            near, around = np.zeros((2, len(suspects)), np.intp)
            for rows, _, cosines in self._bands(asked[suspects], reach=3):
                near[rows] += (cosines >= self._least_cosine).sum(axis=1)
                around[rows] += (cosines >= 1 - 9 * (1 - self._least_cosine)).sum(axis=1)
            nearest[suspects[4 * (around - near) > near]] = -1
        return nearest

    def _spacing(self) -> float:
        """The usual distance from a member to the nearest one that differs from it."""
        cosines = self._sorted[:: max(1, len(self._sorted) // _SAMPLED)] @ self._sorted.T
        return float(np.median(_distance(np.where(cosines < 1 - 1e-6, cosines, -1).max(axis=1))))

    def _bands(
        self, asked: Thumbnails, reach: int = 1
    ) -> Iterator[tuple[Rows, Rows, NDArray[np.float32]]]:
        """Some rows of `asked`, some members that they may be near, and the cosines between."""
        along = asked @ self._direction
        order = np.argsort(along)
        for start in range(0, len(order), _ASKED):
            rows = order[start : start + _ASKED]
            margin = reach * self._radius
            low, high = np.searchsorted(self._along, along[rows[[0, -1]]] + (-margin, margin))
            for first in range(low, high, _COMPARED):
                band = slice(first, min(first + _COMPARED, high))
                yield rows, self._order[band], asked[rows] @ self._sorted[band].T


def agree_in_detail(images: Images, originals: Images, usual: Images) -> NDArray[np.bool_]:
    """Whether each pair is also close in full, compared with the `usual` images of their class."""

    def unit_vectors(batch: Images) -> NDArray[np.float32]:
        flat = batch.reshape(len(batch), -1).astype(np.float32)
        flat -= flat.mean(axis=1, keepdims=True)
        return flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1)

    limit = _NEAR_IN_FULL**2 * 2 * unit_vectors(usual).var(axis=0).sum()
    gaps = (unit_vectors(images[rows]) - unit_vectors(originals[rows]) for rows in batches(images))
    return np.concatenate([(gap**2).sum(axis=1) for gap in gaps]) <= limit


def first_alike(values: NDArray[Any]) -> Rows:
    """For each value, the first place that has it."""
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    return first[which]


def joined(roots: Rows, one: Rows, other: Rows) -> Rows:
    """Merges the groups of each pair. A group is known by its root, which is its first row."""
    while (apart := roots[one] != roots[other]).any():
        one, other = one[apart], other[apart]
        pair, roots = (roots[one], roots[other]), roots.copy()
        np.minimum.at(roots, np.maximum(*pair), np.minimum(*pair))
        while ((above := roots[roots]) != roots).any():
            roots = above
    return roots


def _distance(cosines: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


def _main_direction(members: Thumbnails) -> NDArray[np.float32]:
    """By a few rounds of power iteration. Any unit vector is right, and a better one is faster."""
    some = members[:: max(1, len(members) // 256)]
    some = some - some.mean(axis=0)
    direction = some[0]
    for _ in range(4):
        direction = (some @ direction) @ some
        direction /= max(float(np.linalg.norm(direction)), 1e-12)
    return direction
