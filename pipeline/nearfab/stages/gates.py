"""The statistics that the gates share. Import this inside functions: it loads NumPy."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images, Split

Array = NDArray[Any]
SIGNIFICANCE = 0.05


def mismatches(logits: Array, expected: Array) -> int:
    """How many images have any logit unlike the expected one."""
    if logits.shape != expected.shape:
        return len(expected)
    return int(np.any(logits != expected, axis=1).sum())


def binomial_tail(successes: int, trials: int, chance: float) -> float:
    """The probability of at least that many successes."""
    from scipy.stats import binom

    return float(binom.sf(successes - 1, trials, chance))


@dataclass(frozen=True)
class Comparison:
    """Two models on the same images. Only images that one alone gets right tell them apart."""

    images: int
    lost: int
    gained: int

    @property
    def loss(self) -> float:
        """Accuracy lost, as a fraction: 0.002 is 0.2 point."""
        return (self.lost - self.gained) / self.images

    def exceeds(self, allowed: float) -> bool:
        """Whether the loss is above `allowed`, and more than noise (McNemar's exact test)."""
        if self.loss <= allowed or math.isclose(self.loss, allowed):
            return False
        return binomial_tail(self.lost, self.lost + self.gained, 0.5) < SIGNIFICANCE


def compare(before: Array, after: Array, labels: Array) -> Comparison:
    """The paired comparison of two sets of logits."""
    was_right, is_right = before.argmax(axis=1) == labels, after.argmax(axis=1) == labels
    return Comparison(
        len(labels), int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum())
    )


def extreme_images(shape: tuple[int, ...]) -> Images:
    """Inputs that push totals to their limits: black, white, chequers and noise."""
    chequer = np.indices(shape).sum(axis=0) % 2 * 255
    random = np.random.default_rng(0)
    noise = [random.integers(0, 2, shape) * 255, random.integers(0, 256, shape)]
    flat = [np.zeros(shape), np.full(shape, 255)]
    return np.stack([*flat, chequer, 255 - chequer, *noise]).astype(np.uint8)


def check_images(test: Split, count: int | None) -> tuple[Images, NDArray[np.intp]]:
    """`count` test images (None: all of them) followed by the extreme ones, and their indices.

    Score the first `len(indices)`: `job.score(logits[: len(indices)], indices)`. The sample is
    random, since test sets are often sorted by class, and a smaller one is part of a larger one.
    """
    indices = np.sort(np.random.default_rng(0).permutation(len(test))[:count])
    return np.concatenate([test.images[indices], extreme_images(test.images.shape[1:])]), indices
