"""Holds images out: stratified, seeded, and with near-duplicates kept on one side."""

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images, Split
from nearfab.core.duplicates import Likeness, thumbnails

_CHECKED = 1000


def default_test_count(images: int) -> int:
    return min(round(0.2 * images), 10_000)


def default_validation_count(images: int) -> int:
    """A tenth, but up to 15% to reach 100, and never past the 5,000 that resolve 0.2 point."""
    return round(min(max(0.1 * images, min(100, 0.15 * images)), 5_000))


def hold_out(
    split: Split, among: NDArray[np.intp], count: int, rng: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Divides the indices `among` into those that stay and about `count` that are held out."""
    labels = split.labels[among]
    held = np.zeros(len(among), bool)
    for label, quota in enumerate(_quotas(np.bincount(labels), count)):
        if quota:
            members = rng.permutation(np.flatnonzero(labels == label))
            held[members[_choose(split.images[among[members]], quota)]] = True
    return among[~held], among[held]


def divide(split: Split, groups: dict[str, NDArray[np.intp]]) -> dict[str, Split]:
    """The splits of the given rows, which between them are all of the rows.

    The images are moved in place, cycle by cycle, because a copy would double the peak memory.
    """
    images = np.require(np.asarray(split.images), requirements=["C", "W"])
    order = np.concatenate(list(groups.values())).tolist()
    for start in range(len(order)):
        if order[start] != start:
            first, at = images[start].copy(), start
            while (source := order[at]) != start:
                images[at], order[at], at = images[source], at, source
            images[at], order[at] = first, at
    pieces = np.split(images, np.cumsum([len(rows) for rows in groups.values()]))
    return {
        role: Split(piece, split.labels[rows])
        for (role, rows), piece in zip(groups.items(), pieces, strict=False)
    }


def near_duplicate_share(train: Split, held: Split) -> float:
    """The share of (a sample of) `held` that has a near-duplicate in its class in `train`."""
    images, labels = held.images[:_CHECKED], held.labels[:_CHECKED]
    found = 0
    for label in np.intersect1d(labels, train.labels):
        likeness = Likeness(train.images[train.labels == label])
        found += int(np.count_nonzero(likeness.counts(thumbnails(images[labels == label]))))
    return found / len(labels)


def _quotas(sizes: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """In proportion, but every class of two or more gives one image, and keeps one."""
    exact = sizes * count / sizes.sum()
    quotas = exact.astype(np.intp)
    quotas[np.argsort(quotas - exact, kind="stable")[: count - quotas.sum()]] += 1
    return np.minimum(np.maximum(quotas, 1), np.maximum(sizes - 1, 0))


def _choose(images: Images, quota: int) -> NDArray[np.intp]:
    """The first `quota` images of a class, taking each with all its near-duplicates or not at all.

    Groups grow outwards from the candidates only, so the cost is not quadratic in the class.
    """
    likeness = Likeness(images)
    small = likeness.thumbnails
    alone = likeness.counts(small[:quota]) <= 1  # the usual case, settled in bulk
    chosen, refused = np.zeros((2, len(images)), bool)
    room, effort = quota, 4 * quota + 100
    for first in range(len(images)):
        if room == 0 or effort <= 0:
            break
        if chosen[first] or refused[first]:
            continue
        group, frontier = {first}, [] if first < quota and alone[first] else [first]
        while frontier and len(group) <= room and not refused[frontier].any():
            asked, frontier = frontier[:32], frontier[32:]
            effort -= len(asked)
            near = set(np.flatnonzero(likeness.near(small[asked]).any(axis=0)).tolist())
            frontier += sorted(near - group)
            group |= near
        (refused if frontier else chosen)[list(group)] = True
        room -= 0 if frontier else len(group)
    if room > quota // 2:
        # The groups are too large to keep apart. The caller measures what leaks, and warns.
        chosen[np.flatnonzero(~chosen)[:room]] = True
    return np.flatnonzero(chosen)
