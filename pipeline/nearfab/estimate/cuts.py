"""False labels at each depth of a pretrained backbone, and how deep the board can go."""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from nearfab.core.dataset import Split
from nearfab.core.errors import BadInput
from nearfab.core.neighbours import squared_distances
from nearfab.core.network import Network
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


@dataclass(frozen=True)
class Cut:
    layer: str
    stem_stride: int
    recipe: Recipe
    network: Network
    false: Array
    """For each image of the sample, the share of its neighbours that belong to another class."""
    fits: bool
    """Whether it keeps the budget."""

    @property
    def false_labels(self) -> float:
        return float(self.false.mean())


def probed_false_labels(features: Array, labels: Array) -> Array:
    """With distances between the images' class scores, each from a probe that has not seen it.

    Most of a backbone's features have nothing to do with the task, and would drown the rest.
    """
    classes, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    neighbours = int(np.clip(np.median(counts) // 4, 1, _NEIGHBOURS))
    distances = squared_distances(fit_probe(features, labels, len(classes)).left_out)
    nearest = np.argpartition(distances, neighbours - 1)[:, :neighbours]
    return (labels[nearest] != labels[:, None]).mean(axis=1)


def study_cuts(backbone: Backbone, sample: Split, classes: int, budget: Budget) -> list[Cut]:
    """Every cut, at each stride of the first conv at which the shallowest keeps the budget."""
    side = math.sqrt(math.prod(sample.images.shape[1:3]))
    # A little slack, since sizes are rounded to the images' proportions.
    strides = (2, 1) if 2 * side <= 1.05 * _NATIVE_SIDE else (2,)
    return [cut for stride in strides for cut in _cuts(backbone, sample, classes, budget, stride)]


def _cuts(
    backbone: Backbone, sample: Split, classes: int, budget: Budget, stride: int
) -> list[Cut]:
    shape, layers = sample.images.shape[1:], backbone.cuts
    recipes = [backbone.recipe(layer, stride) for layer in layers]
    try:
        networks = [recipe.network(shape, classes) for recipe in recipes]
    except BadInput:  # The images are too small for its windows, or far too large.
        return []

    @cache
    def is_too_deep(at: int) -> bool:
        if networks[at].macs > budget.macs or networks[at].weight_count > budget.weights:
            return True
        return not budget.allows(costed_cut(recipes[at], networks[at], budget))

    last = len(layers) - 1
    fitting = bisect.bisect(range(last), False, key=is_too_deep) if is_too_deep(last) else last + 1
    if not fitting:
        return []
    means = network_outputs(backbone.features(layers, shape, stride), sample.images)
    ends = np.cumsum([network.convs[-1].weights.shape[2] for network in networks])
    false = [probed_false_labels(each, sample.labels) for each in np.split(means, ends[:-1], 1)]
    return [
        Cut(layers[at], stride, recipes[at], networks[at], false[at], at < fitting)
        for at in range(len(layers))
    ]


def costed_cut(recipe: Recipe, network: Network, budget: Budget) -> Candidate:
    """A shared engine is tried first, since a streaming core for so many layers plans slowly."""
    firmware, shape = budget.firmware or FirmwareSettings(), network.input_shape
    if firmware.style != "auto":
        return costed(recipe, shape, network.classes, budget)
    for style in "shared", "streaming":
        limits = replace(budget, firmware=firmware.model_copy(update={"style": style}))
        if budget.allows(found := costed(recipe, shape, network.classes, limits)):
            break
    return found
