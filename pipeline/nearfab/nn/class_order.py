"""Finds the order of classes that an imported model's outputs really have."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

Array = NDArray[Any]

_LUCK = 0.02


def output_classes(logits: Array, labels: Array) -> Array:
    """For each output, the class that it stands for: its own number, unless the answers say not."""
    order = np.arange(logits.shape[1])
    answers = logits.argmax(axis=1)
    involved = np.unique([answers, labels])
    counts = np.zeros((len(involved),) * 2, np.float32)
    np.add.at(counts, (involved.searchsorted(answers), involved.searchsorted(labels)), 1)
    # The half keeps a class in its place where the counts tie.
    _, best = linear_sum_assignment(counts + np.eye(len(counts)) / 2, maximize=True)
    for cycle in _cycles(best):
        moved, kept = counts[cycle, best[cycle]], counts[best[cycle], best[cycle]]
        images = counts[:, best[cycle]].sum(axis=0)
        # A class that is merely mistaken for another gains from a swap, but the other does not.
        mutual = np.mean((moved > kept)[images > 0]) >= 0.75
        gained, lost = int(moved.sum()), int(kept.sum())
        luck = binom.logsf(gained - 1, gained + lost, 0.5)
        # The best of so many cycles helps even a model that guesses, though never to near 100%.
        if gained < max(0.8 * images.sum(), 3 * np.count_nonzero(images)):
            luck += math.log(math.perm(len(involved), len(cycle)) // len(cycle))
        if mutual and luck < math.log(_LUCK):
            order[involved[cycle]] = involved[best[cycle]]
    return order


def _cycles(permutation: Array) -> Iterator[list[int]]:
    left = set(np.flatnonzero(permutation != np.arange(len(permutation))).tolist())
    while left:
        cycle = [min(left)]
        while (following := int(permutation[cycle[-1]])) != cycle[0]:
            cycle.append(following)
        left -= set(cycle)
        yield cycle
