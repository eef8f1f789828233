"""False labels at each depth of a pretrained backbone, and the best cut that the board can run."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from nearfab.accelerator.planner import most_weight_bits
from nearfab.core.dataset import Split
from nearfab.core.errors import BadInput
from nearfab.core.neighbours import squared_distances
from nearfab.core.network import Network, Shape
from nearfab.core.onnx.execute import network_outputs
from nearfab.core.pretrained import Backbone
from nearfab.core.probe import fit_probe
from nearfab.core.recipe import Recipe
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.estimate.budget import Budget, Candidate, costed
from nearfab.estimate.rule import Array

_NEIGHBOURS = 10
_NATIVE_SIDE = 224
"""Backbones were trained at about this size. Larger maps gain nothing."""
_WORTHWHILE = 0.01
"""A larger image or a deeper cut must lower false labels by this much."""
_WEIGHT_PRICE = 20
"""In MACs. Most of a backbone's weights are read from outside the chip for every frame."""


@dataclass(frozen=True, eq=False)
class Cut:
    layer: str
    stem_stride: int
    recipe: Recipe
    network: Network
    false: Array
    """For each image of the sample, the share of its neighbours that belong to another class."""

    @property
    def false_labels(self) -> float:
        return float(self.false.mean())

    @property
    def work(self) -> int:
        return self.network.macs + _WEIGHT_PRICE * self.network.weight_count

    def costed(self, budget: Budget) -> Candidate:
        return costed_cut(self.recipe, self.network.input_shape, self.network.classes, budget)


def probed_false_labels(features: Array, labels: Array) -> Array:
    """With distances between the images' class scores, each from a probe that has not seen it.

    Most of a backbone's features have nothing to do with the task, and would drown the rest.
    """
    classes, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    neighbours = int(np.clip(np.median(counts) // 4, 1, _NEIGHBOURS))
    distances = squared_distances(fit_probe(features, labels, len(classes)).left_out)
    nearest = np.argpartition(distances, neighbours - 1)[:, :neighbours]
    return (labels[nearest] != labels[:, None]).mean(axis=1)


def stem_strides(shape: Shape) -> tuple[int, ...]:
    """The first conv's own stride, and none where that leaves the maps no larger than usual."""
    # A little slack, since sizes are rounded to the images' proportions.
    return (2, 1) if 2 * math.sqrt(shape[0] * shape[1]) <= 1.05 * _NATIVE_SIDE else (2,)


def study_cuts(backbone: Backbone, sample: Split, classes: int, stride: int) -> list[Cut]:
    """Every cut, the shallowest first. There are none if the images do not suit the backbone."""
    shape, layers = sample.images.shape[1:], backbone.cuts
    recipes = [backbone.recipe(layer, stride) for layer in layers]
    try:
        networks = [recipe.network(shape, classes) for recipe in recipes]
    except BadInput:  # They are too small for its windows, or far too large.
        return []
    means = network_outputs(backbone.features(layers, shape, stride), sample.images)
    ends = np.cumsum([network.convs[-1].weights.shape[2] for network in networks])
    false = [probed_false_labels(each, sample.labels) for each in np.split(means, ends[:-1], 1)]
    return [
        Cut(layers[at], stride, recipes[at], networks[at], false[at]) for at in range(len(layers))
    ]


def ladder(cuts: Iterable[Cut]) -> list[Cut]:
    """By rising work, the cuts that have fewer false labels than all cheaper ones."""
    rungs: list[Cut] = []
    for cut in sorted(cuts, key=lambda cut: cut.work):
        if not rungs or cut.false_labels < rungs[-1].false_labels:
            rungs.append(cut)
    return rungs


def affordable(cuts: list[Cut], budget: Budget) -> list[Cut]:
    """Those that keep the budget. Planning is slow, so only a few on the ladder are planned."""
    cuts = [
        cut
        for cut in cuts
        if cut.network.macs <= budget.macs and cut.network.weight_count <= budget.weights
    ]
    rungs = ladder(cuts)
    count = bisect.bisect(rungs, False, key=lambda cut: not budget.allows(cut.costed(budget)))
    return [cut for cut in cuts if count == len(rungs) or cut.work < rungs[count].work]


def choose_cut(cuts: list[Cut], budget: Budget) -> Cut | None:
    """Of `affordable` cuts, the cheapest at which false labels have stopped falling."""
    rungs = ladder(cuts)
    good = (cut for cut in rungs if cut.false_labels <= rungs[-1].false_labels + _WORTHWHILE)
    return next((cut for cut in good if budget.allows(cut.costed(budget))), None)


@lru_cache(maxsize=16)
def costed_cut(recipe: Recipe, shape: Shape, classes: int, budget: Budget) -> Candidate:
    """A shared engine is tried first, since a streaming core for so many layers plans slowly."""
    firmware = budget.firmware or FirmwareSettings()
    if firmware.style != "auto":
        return costed(recipe, shape, classes, budget)

    def on(style: str) -> Candidate:
        limits = replace(budget, firmware=firmware.model_copy(update={"style": style}))
        return costed(recipe, shape, classes, limits)

    shared = on("shared")
    may_stream = shared.network.weight_count * budget.weight_bits < most_weight_bits(budget.chip)
    return on("streaming") if may_stream and not budget.allows(shared) else shared
