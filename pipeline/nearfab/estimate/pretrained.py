"""Whether to start from a pretrained backbone, at what image size, and where to cut it."""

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
from nearfab.estimate.cuts import Cut, costed_cut, probed_false_labels, study_cuts
from nearfab.estimate.rule import Array

CAMERA_RATE = 12
"""Frames/s to plan for, which leaves 10 if routing has to slow the clock."""
_BITS = 8
"""A backbone's depthwise and linear layers seldom survive fewer."""
_MOST_IMAGES, _LEAST_SIDE, _MOST_VALUES = 10_000, 48, 1 << 26
_EASY = 0.15
"""Of chance's false labels. Below it, a small network has little left to get wrong."""
_CLEARLY_FEWER, _SURE = 0.85, 2.0
"""A backbone is tens of times slower, so it must cut false labels to this share, beyond noise."""
_WORTHWHILE = 0.01
"""A larger image or a deeper cut must lower false labels by this much."""
_ALTERNATIVES = 3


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
    untrained: float
    """False labels without it."""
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
    cuts = study_cuts(backbone, sample, classes, budget)
    best, chosen = _best(cuts), None
    if best and (offer.is_required or _is_clearly_better(best.false, untrained)):
        enough = best.false_labels + _WORTHWHILE
        good = (cut for cut in cuts if cut.fits and cut.false_labels <= enough)
        chosen = min(good, key=lambda cut: cut.network.macs)
    return Start(backbone, cuts, float(untrained.mean()), chosen, budget)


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
    found: dict[tuple[int, int], Cut] = {}
    for sample in samples:
        if not (cut := _best(study_cuts(backbone, sample, classes, budget))):
            break
        found[sample.images.shape[1:3]] = cut
        # Larger images would force still shallower cuts.
        if cut.false_labels > min(each.false_labels for each in found.values()) + _WORTHWHILE:
            break
    best = _best(found.values())
    if not best or not (offer.is_required or _is_clearly_better(best.false, untrained)):
        return []
    enough = best.false_labels + _WORTHWHILE
    chosen = next(size for size, cut in found.items() if cut.false_labels <= enough)
    return [
        SizeTrial(size=list(size), false_labels=cut.false_labels, chosen=size == chosen)
        for size, cut in found.items()
    ]


def start_candidates(start: Start) -> list[Candidate]:
    """The chosen cut, and then the best that have at most 2/3 of the work of the one before."""
    assert start.chosen
    reasons = {id(start.chosen): "the cheapest cut at which false labels have stopped falling"}
    cuts = [start.chosen]
    while len(cuts) <= _ALTERNATIVES:
        most = cuts[-1].network.macs * 2 / 3
        if not (cheaper := _best(cut for cut in start.cuts if cut.network.macs <= most)):
            break
        cuts.append(cheaper)
    costs = (costed_cut(_with_method(cut), cut.network, start.budget) for cut in cuts)
    return [
        replace(found, reason=reasons.get(id(cut), f"{cut.false_labels:.1%} false labels"))
        for cut, found in zip(cuts, costs, strict=True)
        if found.plan
    ]


def _with_method(cut: Cut) -> Recipe:
    return cut.recipe.model_copy(update={"train": Method(fine_tune=0.5)})


def _best(cuts: Iterable[Cut]) -> Cut | None:
    return min((cut for cut in cuts if cut.fits), key=lambda cut: cut.false_labels, default=None)


def _backbone(offer: Offer, untrained: Array, labels: Array) -> Backbone | None:
    chance = 1 - np.square(np.bincount(labels) / len(labels)).sum()
    return offer.load() if offer.is_required or untrained.mean() > _EASY * chance else None


def _untrained_false_labels(sample: Split) -> Array:
    """By whichever does best of the pixels, their textures, and the peaks of those."""
    small = reduced(sample, np.arange(len(sample))).images
    means, peaks = texture(sample.images)
    views = small.reshape(len(small), -1), np.hstack([means, peaks, *texture(small)])
    false = [probed_false_labels(view.astype(np.float32), sample.labels) for view in views]
    false += [weighted_false_labels(view, sample.labels, 1) for view in (views[0], peaks)]
    return min(false, key=np.mean)


def _is_clearly_better(false: Array, untrained: Array) -> bool:
    gain = untrained - false
    is_sure = gain.mean() > _SURE * gain.std() / math.sqrt(len(gain))
    return bool(is_sure and false.mean() < _CLEARLY_FEWER * untrained.mean())
