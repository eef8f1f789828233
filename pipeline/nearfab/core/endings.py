"""Compares a network's logits with a model's outputs, which may have gone through one more step.

The importers drop a final softmax or sigmoid, since the class does not depend on it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, softmax

Array = NDArray[Any]

ENDINGS: dict[str, Callable[[Array], Array]] = {
    "none": lambda logits: logits,
    "softmax": lambda logits: softmax(logits, axis=1),
    "log_softmax": lambda logits: log_softmax(logits, axis=1),
    "sigmoid": expit,
}


def nearest_ending(logits: Array, outputs: Array) -> str:
    """The ending that brings `logits` closest to `outputs`. Both have a row for each sample."""
    return min(ENDINGS, key=lambda name: np.abs(ENDINGS[name](logits) - outputs).mean())


def errors(logits: Array, outputs: Array) -> Array:
    """For each sample, the largest difference as a share of its largest logit, or of 1 if more."""
    if logits.shape != outputs.shape:
        return np.full(len(logits), np.inf)
    ended = ENDINGS[nearest_ending(logits, outputs)](logits)
    return np.abs(ended - outputs).max(axis=1) / np.abs(logits).max(axis=1, initial=1)
