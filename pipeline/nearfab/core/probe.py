"""A linear classifier on fixed features, by ridge regression, and how it does on unseen images."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from nearfab.core.neighbours import Array

_RIDGE = 0.5
"""In units of an image's squared length. Accuracy is nearly flat from a fifth of this to twice."""
_LEAST_DEVIATION = 0.2
"""As a share of the usual one. A nearly constant feature would get a weight too large to round."""
_SHARPNESS = np.geomspace(1, 30, 16)


@dataclass(frozen=True)
class Probe:
    kernel: Array
    bias: Array
    """features @ kernel + bias are logits."""
    left_out: Array
    """Each image's logits, had the classifier been fitted without it."""


def fit_probe(features: Array, labels: Array, classes: int) -> Probe:
    """Time grows with the cube of the images, so give it a sample."""
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    scale = np.hypot(deviation, _LEAST_DEVIATION * deviation.mean()) * np.sqrt(len(mean)) + 1e-12
    scaled = ((features - mean) / scale).astype(np.float32)
    targets = (labels[:, None] == np.arange(classes)).astype(np.float32)
    # The added one stands for a constant feature, whose weight is the bias.
    inverse = np.linalg.inv(scaled @ scaled.T + 1 + _RIDGE * np.eye(len(labels), dtype=np.float32))
    duals = inverse @ targets
    left_out = targets - duals / inverse.diagonal()[:, None]
    sharpness = max(_SHARPNESS, key=lambda by: np.sum(log_softmax(by * left_out, axis=1) * targets))
    kernel = sharpness * (scaled.T @ duals) / scale[:, None]
    return Probe(kernel, sharpness * duals.sum(axis=0) - mean @ kernel, sharpness * left_out)
