"""The networks that the default strategy chooses from: each skeleton, with many sets of widths."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np

from nearfab.core.network import Shape
from nearfab.core.recipe import Add, AnyStep, Conv, Dense, Recipe
from nearfab.estimate.capacity import Designs
from nearfab.estimate.rule import Array
from nearfab.estimate.skeletons import Block, PoolKind, Skeleton, skeletons
from nearfab.estimate.survey import Survey

WIDTHS = np.array([2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256])
"""Numbers with many divisors, because a layer's folding has to divide its channels."""


@dataclass(frozen=True)
class Space:
    """Every design, as arrays that share an index."""

    skeletons: list[Skeleton]
    skeleton: Array
    widths: Array
    """By level, and padded with zeros."""
    macs: Array
    weights: Array
    capacity: Array
    """About the geometric mean of MACs and weights; less for a badly proportioned design."""

    def recipe(self, index: int) -> Recipe:
        skeleton = self.skeletons[self.skeleton[index]]
        widths = self.widths[index, list(skeleton.levels)].tolist()
        layers: list[AnyStep] = []
        at = 0
        for step in skeleton.steps:
            if not isinstance(step, Conv):
                layers.append(step)
                continue
            conv = step.model_copy(update={"units": widths[at]})
            if skeleton.block == "separable" and at:
                channels = {"units": widths[at - 1], "groups": widths[at - 1]}
                layers += [conv.model_copy(update=channels), Conv(units=widths[at], kernel=(1, 1))]
            elif at in skeleton.skips:
                skip = f"add{skeleton.skips.index(at)}" if at - 1 in skeleton.skips else f"conv{at}"
                layers += [conv.model_copy(update={"activation": "linear"}), Add(skip=skip)]
            else:
                layers.append(conv)
            at += 1
        return Recipe(layers=(*layers, Dense()))


def design_space(
    shape: Shape, classes: int, survey: Survey, pool: PoolKind | None = None, block: Block = "plain"
) -> Space:
    """It is empty if these images leave no room for that kind of block."""
    layouts = list(dict.fromkeys(skeletons(shape, survey, pool, block)))
    if not layouts:
        return Space([], *[np.zeros(0, int)] * 5)
    parts = []
    for number, skeleton in enumerate(layouts):
        widths = _width_choices(skeleton.levels[-1] + 1)
        padded = np.pad(widths, [(0, 0), (0, len(survey.levels) + 1 - widths.shape[1])])
        designs = Designs(skeleton, widths, shape, classes, survey)
        rated = designs.macs, designs.weights, designs.capacity()
        parts.append((np.full(len(widths), number), padded, *rated))
    return Space(layouts, *map(np.concatenate, zip(*parts, strict=True)))


@cache
def _width_choices(levels: int) -> Array:
    """Geometric rises. The first level and the last can each be out of line."""
    choices = []
    for first, growth, start, end in itertools.product(
        WIDTHS[:-5], (1, 1.25, 1.5, 1.75, 2), (1, 1.4), (0.7, 1, 1.3)
    ):
        wanted = first * growth ** np.arange(levels, dtype=float)
        wanted[1:] *= start
        wanted[-1] *= end
        choices.append(WIDTHS[np.abs(np.log(wanted[:, None] / WIDTHS)).argmin(axis=1)])
    return np.unique(np.maximum.accumulate(choices, axis=1), axis=0)
