"""How far a network's logits have moved, in points of accuracy that the move is likely to cost.

Counting errors cannot tell close models apart, least of all when both get every validation image
right. If a model's probabilities are calibrated, small noise on its logits costs half of the
Kullback-Leibler divergence in accuracy, and that can be measured on a few hundred images.
Outputs with no classes have no accuracy: their points are those of the variance left unexplained.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import log_softmax, softmax

Logits = NDArray[np.floating]

_LEAST_DOUBT = 0.01
"""A model that is never wrong in validation is still taken to be wrong this often in use."""
_LARGEST_FORECAST = 10.0
"""Forecasts assume small noise. Past this many points they only say that the loss is large."""


def fit_temperature(logits: Logits, errors: float) -> float:
    """The divisor of the logits under which the model doubts in a share `errors` of the images."""
    doubt = np.clip(errors, _LEAST_DOUBT, 0.9 * (1 - 1 / logits.shape[1]))
    spread = float(logits.std(axis=1).mean()) or 1.0

    def excess(log_temperature: float) -> float:
        scores = log_softmax(logits / (spread * np.exp(log_temperature)), axis=1)
        return float(1 - np.exp(scores.max(axis=1)).mean() - doubt)

    # Logits that tie stay in doubt at any temperature.
    return spread * float(np.exp(brentq(excess, -6, 6, xtol=1e-3) if excess(-6) < 0 else 0))


@dataclass(frozen=True)
class ClassFidelity:
    temperature: float

    def drift(self, original: Logits, logits: Logits) -> float:
        before, after = (log_softmax(z / self.temperature, axis=1) for z in (original, logits))
        divergence = (np.exp(before) * (before - after)).sum(axis=1)
        # The divergence has no bound, but an image can lose only the probability that has moved.
        moved = np.abs(np.exp(before) - np.exp(after)).sum(axis=1) / 2
        return max(100 * float(np.minimum(divergence / 2, moved).mean()), 0.0)

    def directions(
        self, logits: Logits, count: int, rng: np.random.Generator
    ) -> tuple[NDArray[np.intp], Logits]:
        """Images, and a random direction in the logits of each.

        The mean square of a small change along them is its drift. Images are drawn as often as the
        model doubts them, since those that it is sure of add almost nothing.
        """
        chances = softmax(logits / self.temperature, axis=1)
        doubt = 1 - np.square(chances).sum(axis=1) + 1e-12
        chosen = np.searchsorted(doubt.cumsum(), (np.arange(count) + 0.5) / count * doubt.sum())
        # The covariance of these is the divergence's curvature, diag(p) - p p'.
        noise = np.sqrt(chances[chosen]) * rng.normal(size=(count, logits.shape[1]))
        noise -= chances[chosen] * noise.sum(axis=1, keepdims=True)
        noise /= np.linalg.norm(noise, axis=1, keepdims=True).clip(min=1e-30)
        return chosen, noise * np.sqrt(100 / 4 * doubt.mean()) / self.temperature


@dataclass(frozen=True)
class ValueFidelity:
    variance: float
    """Of an output from image to image, in the mean."""

    @staticmethod
    def of(outputs: Logits) -> "ValueFidelity":
        least = 1e-6 * float(np.square(outputs).mean()) or 1.0
        return ValueFidelity(max(float(outputs.var(axis=0).mean()), least))

    def drift(self, original: Logits, logits: Logits) -> float:
        return 100 * min(float(np.square(logits - original).mean()) / self.variance, 1.0)

    def directions(
        self, logits: Logits, count: int, rng: np.random.Generator
    ) -> tuple[NDArray[np.intp], Logits]:
        signs = rng.choice([-1.0, 1.0], (count, logits.shape[1]))
        length = np.sqrt(100 / (self.variance * logits.shape[1]))
        return np.arange(count) % len(logits), signs * length


Fidelity = ClassFidelity | ValueFidelity


def relative_error(original: Logits, logits: Logits) -> float:
    """Root mean square."""
    return float(np.linalg.norm(logits - original) / (np.linalg.norm(original) or 1))


def shown(forecast: float) -> float | None:
    """A forecast of loss, or None where it is too large to mean anything."""
    return forecast if forecast <= _LARGEST_FORECAST else None


def in_words(forecast: float) -> str:
    if shown(forecast) is None:
        return f"more than {_LARGEST_FORECAST:g} points"
    return f"about {forecast:.1f} points"
