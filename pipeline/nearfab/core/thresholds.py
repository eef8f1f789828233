"""Fits a `Certainty` to labelled images and their logits (docs/answers.md)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.stats import binom

from nearfab.core.certainty import Certainty, log_softmax, margins, structure
from nearfab.core.dataset import Images, Split

_CONFIDENCE = 0.99
"""That new images like the validation split's keep the share that was asked for."""
_FRAME_TEST_SHARE = 0.4
"""Of the right answers that may be lost, the most that the test of the frame may take."""
_MOST_LOST_OF_A_CLASS = 0.25
_RARE = 0.002
_LOGIT_SHARES = (0.5, 0.75, 0.25, 1, 0)
"""How the rest is shared between the least logit and the least margin. The first is the default."""


@dataclass(frozen=True)
class Scored:
    images: Images
    logits: NDArray[np.float64]


def calibrate(
    validation: Scored,
    labels: NDArray[np.int64],
    train: Split,
    keep: float,
    unknown: Scored | None = None,
) -> Certainty:
    """The test of the frame needs no model, so it can learn from `train` as well."""
    right = validation.logits.argmax(axis=1) == labels
    structures = np.concatenate([structure(train.images), structure(validation.images)])
    frames = _frame_test(structures, np.concatenate([train.labels, labels]), keep)
    rule = replace(frames, temperature=_temperature(validation.logits, labels))
    kept = Scored(validation.images[right], validation.logits[right])
    if not len(kept.logits) or keep == 1:
        return rule
    allowed = allowed_losses(len(kept.logits), keep)
    if allowed is None:
        return replace(rule, least_margin=_finite(margins(kept.logits).min() / 2))
    rules = [_tightest(rule, kept, allowed, share) for share in _LOGIT_SHARES]
    if unknown is None:
        return rules[0]
    return min(rules, key=lambda rule: rule.answers(unknown.images, unknown.logits).sure.sum())


def allowed_losses(right: int, keep: float) -> int | None:
    """The most of `right` answers that thresholds may fail. None if there are too few to tell.

    A threshold at the next value up is a one-sided tolerance limit (Wilks, 1941).
    """
    few_enough = binom.cdf(np.arange(right), right, 1 - keep) <= 1 - _CONFIDENCE
    return int(few_enough.sum()) - 1 if few_enough.any() else None


def calibration_error(probabilities: NDArray[Any], right: NDArray[np.bool_]) -> float:
    """The mean gap between stated and true accuracy, over ten bins of equal size."""
    bins = np.array_split(np.argsort(probabilities), 10)
    return float(sum(abs((probabilities[at] - right[at]).sum()) for at in bins) / len(right))


def _frame_test(structures: NDArray[np.int64], labels: NDArray[np.int64], keep: float) -> Certainty:
    """The strictest that the data passes."""
    spare = _FRAME_TEST_SHARE * (1 - keep)
    low, lowish, high = (int(end) for end in np.quantile(structures, [_RARE, spare / 2, 1 - _RARE]))
    for rule in (
        # Pictures. The limit lies well clear of them, to allow for other light.
        Certainty(least_structure=max(low // 4, 1)),
        # Data whose neighbours are unalike, as in some signals.
        Certainty(least_structure=2 * low, most_structure=min(high // 4, -1)),
        # Some of each, as in very small pictures.
        Certainty(least_structure=min(lowish, -1), refused_structure=0),
        # Data with blank frames in it.
        Certainty(least_structure=min(2 * low, -1)),
    ):
        lost = ~rule.admits(structures)
        by_class = np.bincount(labels, lost) / np.bincount(labels).clip(1)
        if lost.mean() <= spare and by_class.max() <= _MOST_LOST_OF_A_CLASS:
            return rule
    return Certainty()


def _temperature(logits: NDArray[np.float64], labels: NDArray[np.int64]) -> float:
    """Temperature scaling (Guo et al., 2017), with Platt's allowance for mistakes not yet seen."""
    if logits.shape[1] < 2:
        return 1.0
    unseen, rows = 1 / (len(labels) + 2), np.arange(len(labels))
    scale = float(logits.std(axis=1).mean()) or 1.0

    def loss(temperature: float) -> float:
        logs = log_softmax(logits / temperature)
        return -float((1 - unseen) * logs[rows, labels].mean() + unseen * logs.mean())

    best = minimize_scalar(lambda power: loss(scale * 2**power), bounds=(-10, 10), method="bounded")
    return float(f"{scale * 2**best.x:.4g}")


def _tightest(rule: Certainty, right: Scored, allowed: int, logit_share: float) -> Certainty:
    """Raises both thresholds together, for as long as no more than `allowed` answers fail."""
    tops, leads = right.logits.max(axis=1), margins(right.logits)
    sorted_tops, sorted_leads = np.sort(tops), np.sort(leads)
    passes_frame_test = rule.answers(right.images, right.logits).sure
    for rank in reversed(range(2 * allowed + 1)):
        top = sorted_tops[min(int(rank * logit_share), allowed)]
        lead = sorted_leads[min(int(rank * (1 - logit_share)), allowed)]
        if np.sum(~passes_frame_test | (tops < top) | (leads < lead)) <= allowed:
            return replace(rule, least_logit=float(top), least_margin=_finite(lead))
    return replace(rule, least_margin=_finite(sorted_leads[0]))


def _finite(margin: float) -> float | None:
    return float(margin) if np.isfinite(margin) else None
