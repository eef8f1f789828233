"""The default strategy: false neighbours shape the network, and false labels size it."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean

from nearfab.core.errors import DoesNotFit
from nearfab.core.network import Shape
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.estimate.budget import Budget, Candidate, Chooser, costed, usual_rate
from nearfab.estimate.pilots import Pilot, corrected
from nearfab.estimate.skeletons import Block, global_pool
from nearfab.estimate.space import Space, design_space
from nearfab.estimate.survey import Survey

NOISE = 0.0005
"""Accuracy that may be given up: about what two trainings of a very accurate network differ by."""
_DECAY = 0.4
_OTHER_BLOCKS: tuple[Block, ...] = ("strided", "separable", "residual")
_WEIGHTS_FOR_AN_IMAGE, _WEIGHTS_FOR_NONE = 20, 20_000


@dataclass(frozen=True)
class Task:
    survey: Survey
    shape: Shape
    classes: int
    images: int
    """For training."""


def scaled_candidates(
    task: Task, budget: Budget, goals: Budget | None = None, pilot: Pilot | None = None
) -> list[Candidate]:
    """The choice, and then smaller and larger designs.

    Without a budget, the choice gets smaller if it would miss the `goals` of later stages, or if
    a `pilot` shows that its size is wasted.
    """
    space = cache(partial(design_space, task.shape, task.classes, task.survey))
    pool = global_pool(task.shape, task.survey, task.images)
    # On an easy task, filling a shared engine would trade speed for very little accuracy.
    streaming = replace(budget, firmware=FirmwareSettings(style="streaming"))
    budgets = [budget] if budget.is_given or task.survey.is_hard else [streaming, budget]
    # A tight budget may still hold a network with another head.
    *preferred, last = itertools.product(dict.fromkeys([pool, None]), budgets)
    for head, limits in preferred:
        with suppress(DoesNotFit):
            return _ranked(partial(space, head), task, limits, goals, pilot)
    return _ranked(partial(space, last[0]), task, last[1], goals, pilot)


def _ranked(
    spaces: Callable[[Block], Space],
    task: Task,
    budget: Budget,
    goals: Budget | None,
    pilot: Pilot | None,
) -> list[Candidate]:
    survey, shape, classes, images = task.survey, task.shape, task.classes, task.images
    given, space = budget.is_given, spaces("plain")
    paced = not budget.frames_per_second and budget.macs == math.inf
    rate = usual_rate(shape, budget.chip) if paced else budget.frames_per_second
    learnable = max(_WEIGHTS_FOR_NONE + _WEIGHTS_FOR_AN_IMAGE * images, 2 * space.weights.min())
    budget = replace(budget, weights=min(budget.weights, learnable))
    chooser = Chooser(space, shape, classes, budget)

    law = _ErrorLaw(survey.difficulty, classes)
    least = _least_capacity(survey)
    # No budget is filled past the point where more is useless.
    limit = max(law.capacity(NOISE / 2), 16 * least if given else least)
    best = chooser.largest(limit, rate)
    if best is None and paced:
        best = chooser.largest(least, rate := 0)
    if best is None:
        raise chooser.refusal()
    # Only on a hard task is what other blocks add worth the planner's time.
    for block in _OTHER_BLOCKS if survey.is_hard and best.capacity < limit else ():
        rival = Chooser(spaces(block), shape, classes, budget)
        if (larger := rival.largest(limit, rate, best)) and larger is not best:
            space, chooser, best = spaces(block), rival, larger
    if given:
        chosen = replace(best, reason="the most accurate design that keeps the budget")
    else:
        enough = max(law.capacity(law.excess(best.capacity) + NOISE), least)
        chosen = (enough < best.capacity and chooser.cheapest(enough, rate)) or best
        chosen = replace(chosen, reason="the cheapest design within noise of the best that fits")
        if pilot:
            chosen = corrected(chosen, partial(chooser.cheapest, rate=rate), pilot)
        if goals:
            goals = replace(goals, weights=min(goals.weights, budget.weights))
            chosen = _within(goals, chosen, space, task)

    found = {chosen.recipe: chosen}
    for factor in (1 / 2, 1 / 4) if given and best.capacity < limit else (1 / 2, 1.5, 1 / 4, 3):
        # A larger design may be slower than the usual rate, but not than one that was asked for.
        least_rate = budget.frames_per_second if factor > 1 else rate
        if other := chooser.cheapest(chosen.capacity * factor, least_rate):
            reason = f"{other.capacity / chosen.capacity:.2g} times the capacity of the first"
            found.setdefault(other.recipe, replace(other, reason=reason))
    return list(found.values())


def _within(goals: Budget, chosen: Candidate, space: Space, task: Task) -> Candidate:
    """If no design meets the goals, quantize may still get there by pruning, or will say so."""
    if goals.allows(costed(chosen.recipe, task.shape, task.classes, goals)):
        return chosen
    chooser = Chooser(space, task.shape, task.classes, replace(goals, macs=chosen.network.macs))
    smaller = chooser.largest(chosen.capacity, goals.frames_per_second)
    reason = "the most accurate design that meets the goals of quantize and firmware"
    return replace(smaller, reason=reason, pilots=chosen.pilots) if smaller else chosen


class _ErrorLaw:
    """The error that more capacity could still remove: a power law, fitted to trained networks."""

    def __init__(self, difficulty: float, classes: int) -> None:
        self._error = 0.66 * difficulty**2
        self._at_capacity = 45_000 * max(classes / 10, 1)

    def excess(self, capacity: float) -> float:
        return self._error * (capacity / self._at_capacity) ** -_DECAY

    def capacity(self, excess: float) -> float:
        return self._at_capacity * (self._error / excess) ** (1 / _DECAY)


def _least_capacity(survey: Survey) -> float:
    """However easy the labels, every level needs its units. Capacity goes with their square."""
    return 160 * max(fmean(level.units for level in survey.levels), 6) ** 2
