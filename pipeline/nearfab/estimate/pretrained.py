"""Whether to start from a pretrained backbone, at what image size, and where to cut it."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from nearfab.core.dataset import Split
from nearfab.core.duplicates import without_duplicates
from nearfab.core.neighbours import class_by_class, reduced, weighted_false_labels
from nearfab.core.pretrained import Backbone
from nearfab.core.recipe import Recipe
from nearfab.core.settings.train import Method
from nearfab.core.sizes import SAMPLE, SizeTrial
from nearfab.core.texture import texture
from nearfab.estimate.budget import Budget, Candidate
from nearfab.estimate.cuts import (
    Cut,
    affordable,
    choose_cut,
    ladder,
    probed_false_labels,
    stem_strides,
    study_cuts,
)
from nearfab.estimate.rule import Array

CAMERA_RATE = 11
"""Frames/s to plan for, which leaves 10 if routing has to slow the clock."""
_BITS = 8
"""A backbone's depthwise and linear layers seldom survive fewer."""
_MOST_IMAGES, _LEAST_SIDE, _MOST_VALUES = 10_000, 48, 1 << 26
_EASY = 0.15
"""Of chance's false labels. Below it, a small network has little left to get wrong."""
_CLEARLY_FEWER, _SURE = 0.85, 2.0
"""A backbone is tens of times slower, so it must cut false labels to this share, beyond noise."""
_SHARE_FOR_DIFFICULTY, _LEAST_SHARE = 1.75, 0.2
_CANDIDATES = 3


@dataclass(frozen=True)
class Offer:
    """A backbone that the estimate may use."""

    load: Callable[[], Backbone | None]
    """It may download, so it is called only where the backbone could help."""
    is_required: bool = False


@dataclass(frozen=True)
class Start:
    """The evidence for or against a backbone."""

    backbone: Backbone
    cuts: list[Cut]
    affordable: list[Cut]
    untrained: float
    """False labels without it."""
    chance: float
    chosen: Cut | None
    budget: Budget


def start_budget(budget: Budget, goals: Budget | None) -> Budget:
    """The tighter of the user's limits and later stages' goals, at a camera's rate by default."""
    later = goals or budget
    return replace(
        budget,
        weight_bits=_BITS,
        activation_bits=_BITS,
        frames_per_second=max(budget.frames_per_second, later.frames_per_second) or CAMERA_RATE,
        weights=min(
            budget.weights, later.weights * later.weight_bits / _BITS if goals else math.inf
        ),
        firmware=later.firmware,
    )


def consider(offer: Offer, train: Split, classes: int, budget: Budget) -> Start | None:
    """None if the images are not the kind that a backbone helps with, or if there is none."""
    if not (offer.is_required or may_help(train.images.shape[1:], len(train))):
        return None
    count = min(SAMPLE, max(_MOST_VALUES // train.images[0].size, 50))
    rows = np.sort(class_by_class(train.labels, np.random.default_rng(0))[:count])
    sample = without_duplicates(Split(train.images[rows], train.labels[rows]))
    untrained = _untrained_false_labels(sample)
    if not (backbone := _backbone(offer, untrained, sample.labels)):
        return None
    strides = stem_strides(sample.images.shape[1:])
    cuts = [cut for stride in strides for cut in study_cuts(backbone, sample, classes, stride)]
    kept = affordable(cuts, budget)
    chosen = _worth_using(choose_cut(kept, budget), untrained, offer)
    return Start(
        backbone, cuts, kept, float(untrained.mean()), _chance(sample.labels), chosen, budget
    )


def may_help(shape: tuple[int, ...], images: int) -> bool:
    """Thumbnails show a backbone too little, and many images teach a small network enough."""
    height, width, channels = shape
    is_large = height * width >= _LEAST_SIDE**2 and 3 * min(height, width) >= 2 * _LEAST_SIDE
    return is_large and channels in (1, 3) and images <= _MOST_IMAGES


def choose_size(
    offer: Offer, usual: Split, samples: Iterable[Split], classes: int, budget: Budget
) -> list[SizeTrial]:
    """The evidence for each size that the board can run, or none if the backbone does not help.

    `samples` are the images of `usual` at each size, the smallest first.
    """
    untrained = _untrained_false_labels(usual)
    if not (backbone := _backbone(offer, untrained, usual.labels)):
        return []
    cuts: list[Cut] = []
    for sample in samples:
        # A stride does no better than half the size, so it is tried only where that is not.
        strides = stem_strides(sample.images.shape[1:])
        for stride in strides[-1:] if cuts else strides:
            cuts += study_cuts(backbone, sample, classes, stride)
    kept = affordable(cuts, budget)
    if not (chosen := _worth_using(choose_cut(kept, budget), untrained, offer)):
        return []
    return [
        SizeTrial(
            size=list(shape[:2]),
            false_labels=min(cut.false_labels for cut in its),
            chosen=shape == chosen.network.input_shape,
        )
        for shape, its in itertools.groupby(kept, lambda cut: cut.network.input_shape)
    ]


def start_candidates(start: Start) -> list[Candidate]:
    """The chosen cut, and then the best ones that each take at most half the work."""
    assert start.chosen
    reasons = {start.chosen: "the cheapest cut at which false labels have stopped falling"}
    for cut in reversed(ladder(start.affordable)):
        if len(reasons) < _CANDIDATES and 2 * cut.work <= min(each.work for each in reasons):
            reasons[cut] = f"a faster cut, with {cut.false_labels:.1%} false labels"
    return [
        replace(found, recipe=_with_fine_tuning(cut, start.chance), reason=reason)
        for cut, reason in reasons.items()
        if start.budget.allows(found := cut.costed(start.budget))
    ]


def fine_tuned_share(cut: Cut, chance: float) -> float:
    """Features that already part the classes are mostly kept, lest few images spoil them."""
    difficulty = cut.false_labels / chance if chance else 0
    return round(min(max(_SHARE_FOR_DIFFICULTY * difficulty, _LEAST_SHARE), 1), 1)


def _with_fine_tuning(cut: Cut, chance: float) -> Recipe:
    return cut.recipe.model_copy(update={"train": Method(fine_tune=fine_tuned_share(cut, chance))})


def _chance(labels: Array) -> float:
    return float(1 - np.square(np.bincount(labels) / len(labels)).sum())


def _backbone(offer: Offer, untrained: Array, labels: Array) -> Backbone | None:
    is_hard = untrained.mean() > _EASY * _chance(labels)
    return offer.load() if offer.is_required or is_hard else None


def _untrained_false_labels(sample: Split) -> Array:
    """By whichever does best of the pixels, their textures, and the peaks of those."""
    small = reduced(sample, np.arange(len(sample))).images
    means, peaks = texture(sample.images)
    views = small.reshape(len(small), -1), np.hstack([means, peaks, *texture(small)])
    false = [probed_false_labels(view.astype(np.float32), sample.labels) for view in views]
    false += [weighted_false_labels(view, sample.labels, 1) for view in (views[0], peaks)]
    return min(false, key=np.mean)


def _worth_using(cut: Cut | None, untrained: Array, offer: Offer) -> Cut | None:
    if cut is None or offer.is_required:
        return cut
    gain = untrained - cut.false
    is_sure = gain.mean() > _SURE * gain.std() / math.sqrt(len(gain))
    return cut if is_sure and cut.false_labels < _CLEARLY_FEWER * untrained.mean() else None
