"""Holds images out, so that related images stay together and each keeps its split as data grows.

Every image draws a lot between 0 and 1 from its key and the seed. Low lots are test images, and
high ones validation images. A group of related images shares the lot of one member.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Split
from nearfab.core.duplicates import Thumbnails
from nearfab.data.copies import ClassIndex, Rows, first_alike, joined
from nearfab.data.keys import Keys, scrambled
from nearfab.data.ties import rows_by_class

TRAIN, VALIDATION, TEST = range(3)
"""In the order of `parts.ROLES`."""

_SEARCHED_WHOLE = 500
_INSEPARABLE = 0.75
_COPIED_BYTES = 2**26


@dataclass(frozen=True)
class Pool:
    """The images that may be held out. Each field has an entry for each."""

    labels: NDArray[np.int64]
    thumbnails: Thumbnails
    hashes: NDArray[np.uint64]
    keys: Keys
    ties: Keys
    """The key of the group that a file's name or a table's column puts it in, or zero."""


def default_test_share(images: int) -> float:
    """A fifth of a small set. It falls slowly, since every change of share moves some images."""
    return min(0.2, 0.2 * math.sqrt(25_000 / images), 10_000 / images)


def default_validation_share(images: float) -> float:
    """From 15% down to a tenth, and never past the 5,000 images that resolve 0.2 point."""
    return min(float(np.interp(math.log(images), np.log([400, 2000]), [0.15, 0.1])), 5_000 / images)


def assign(
    pool: Pool, test_share: float, validation_share: float, seed: int
) -> tuple[NDArray[np.intp], Rows]:
    """Each image's split, and its group. The shares are of the whole pool, and may be zero."""
    keys = np.where(pool.ties > 0, pool.ties, pool.keys)
    lots, ranks = scrambled(keys, 2 * seed) / 2.0**64, scrambled(keys, 2 * seed + 1)
    classes = rows_by_class(pool.labels, int(pool.labels.max()) + 1)
    classes = [rows for rows in classes if len(rows)]
    groups = _groups(pool, classes, (lots < test_share) | (lots >= 1 - validation_share))
    by_rank = np.argsort(ranks)
    leaders = np.empty_like(groups)
    leaders[by_rank] = by_rank[first_alike(groups[by_rank])]
    lots = lots[leaders]
    sides = np.select([lots < test_share, lots >= 1 - validation_share], [TEST, VALIDATION], TRAIN)
    shares = 1 - test_share - validation_share, validation_share, test_share
    sides[_swamping(groups, classes, np.array(shares)[sides])] = TRAIN
    _even_out(sides, groups, lots, pool.labels, classes, shares)
    return sides, groups


def _groups(pool: Pool, classes: list[Rows], drawn: NDArray[np.bool_]) -> Rows:
    """Joins images that are tied, equal or nearly equal."""
    everyone = np.arange(len(pool.labels))
    tied = np.where(pool.ties > 0, first_alike(pool.ties), everyone)
    roots = joined(tied, everyone, first_alike(pool.hashes))
    neighbours = everyone.copy()
    for rows in classes:
        # In a large class, a group that has no `drawn` member trains whatever else is in it.
        seeds = drawn[rows] | (len(rows) <= _SEARCHED_WHOLE)
        linked = ClassIndex(pool.thumbnails[rows]).linked(first_alike(roots[rows]), seeds)
        # A chain through most of a class is a continuum, such as a tone in every phase.
        if np.bincount(linked).max() <= _INSEPARABLE * len(rows):
            neighbours[rows] = rows[linked]
    return joined(roots, everyone, neighbours)


def _swamping(groups: Rows, classes: list[Rows], shares: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The images of groups that are over twice their split's share of every class they are in."""
    fitting = np.zeros(len(groups), bool)
    for rows in classes:
        _, which, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
        fitting[groups[rows][sizes[which] <= np.maximum(2 * shares[rows] * len(rows), 4)]] = True
    return ~fitting[groups]


def _even_out(
    sides: NDArray[np.intp],
    groups: Rows,
    lots: NDArray[np.float64],
    labels: NDArray[np.int64],
    classes: list[Rows],
    shares: tuple[float, float, float],
) -> None:
    """Where chance left a class far too few images in a split, moves the nearest groups there."""
    counts = np.zeros((int(labels.max()) + 1, 3), np.intp)
    np.add.at(counts, (labels, sides), 1)
    fair = np.array(shares) * counts.sum(axis=1, keepdims=True)
    least = np.ceil(fair * (0.5, 0.2, 0.2))
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], np.arange(len(groups) + 1))
    middle = shares[TEST] + shares[TRAIN] / 2
    for side, aim in (TRAIN, middle), (TEST, 0), (VALIDATION, 1):
        for rows in classes:
            label = labels[rows[0]]
            if counts[label, side] >= least[label, side]:
                continue
            for row in rows[np.argsort(np.abs(lots[rows] - aim), kind="stable")]:
                if (source := sides[row]) == side:
                    continue
                members = order[starts[groups[row]] : starts[groups[row] + 1]]
                moved = np.bincount(labels[members], minlength=len(counts))
                left = (counts[:, source] - moved)[moved > 0]
                # A class's first images in a split matter more than the proportions.
                needed = least[moved > 0, source] if counts[label, side] else 1
                if side == TRAIN or (left >= needed).all():
                    sides[members] = side
                    counts[:, source] -= moved
                    counts[:, side] += moved
                    if counts[label, side] >= least[label, side]:
                        break


def divide(split: Split, parts: dict[str, Rows]) -> dict[str, Split]:
    """The splits of the given rows.

    A large set is moved in place, cycle by cycle, because a copy would double the peak memory.
    """
    wanted = np.concatenate(list(parts.values()))
    uses = np.bincount(wanted, minlength=len(split))
    if split.images.nbytes <= _COPIED_BYTES or uses.max() > 1:
        return {
            role: Split(np.asarray(split.images[rows]), split.labels[rows])
            for role, rows in parts.items()
        }
    images = np.require(np.asarray(split.images), requirements=["C", "W"])
    order = [*wanted.tolist(), *np.flatnonzero(uses == 0).tolist()]
    for start in range(len(order)):
        if order[start] != start:
            first, at = images[start].copy(), start
            while (source := order[at]) != start:
                images[at], order[at], at = images[source], at, source
            images[at], order[at] = first, at
    pieces = np.split(images, np.cumsum([len(rows) for rows in parts.values()]))
    return {
        role: Split(piece, split.labels[rows])
        for (role, rows), piece in zip(parts.items(), pieces, strict=False)
    }
