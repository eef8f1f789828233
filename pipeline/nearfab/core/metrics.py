"""How logits are scored against labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def accuracy(logits: Array, labels: Array) -> float:
    return float(np.mean(logits.argmax(axis=1) == labels))


def balanced_accuracy(logits: Array, labels: Array) -> float:
    """The mean over the classes that occur of the share of their images that is right."""
    counts = np.bincount(labels)
    right = np.bincount(labels, weights=logits.argmax(axis=1) == labels)
    return float(np.mean(right[counts > 0] / counts[counts > 0]))


def uneven(labels: Array) -> bool:
    """Whether one class has over twice the images of another, so that accuracy can mislead."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() > 2 * counts.min())
