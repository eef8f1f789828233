"""How far a network's logits have moved, in points of accuracy that the move is likely to cost.

Counting errors cannot tell close models apart, least of all when both get every validation image
right. If a model's probabilities are calibrated, small noise on its logits costs half of the
Kullback-Leibler divergence in accuracy, and that can be measured on a few hundred images.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import log_softmax

Logits = NDArray[np.floating]

_LEAST_DOUBT = 0.01
"""A model that is never wrong in validation is still taken to be wrong this often in use."""


def fit_temperature(logits: Logits, labels: NDArray[np.int64]) -> float:
    """The divisor of the logits under which the model doubts as often as it errs."""
    errors = np.mean(logits.argmax(axis=1) != labels)
    doubt = np.clip(errors, _LEAST_DOUBT, 0.9 * (1 - 1 / logits.shape[1]))
    spread = float(logits.std(axis=1).mean()) or 1.0

    def excess(log_temperature: float) -> float:
        scores = log_softmax(logits / (spread * np.exp(log_temperature)), axis=1)
        return float(1 - np.exp(scores.max(axis=1)).mean() - doubt)

    # Logits that tie stay in doubt at any temperature.
    return spread * float(np.exp(brentq(excess, -6, 6, xtol=1e-3) if excess(-6) < 0 else 0))


def drift(original: Logits, logits: Logits, temperature: float) -> float:
    before, after = (log_softmax(each / temperature, axis=1) for each in (original, logits))
    divergence = (np.exp(before) * (before - after)).sum(axis=1).mean()
    return max(100 * float(divergence) / 2, 0.0)
