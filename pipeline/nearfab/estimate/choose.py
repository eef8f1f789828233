"""From a dataset and a budget to ranked candidates."""

from dataclasses import dataclass, replace

import numpy as np

from nearfab.core.chip import Chip
from nearfab.core.dataset import Dataset, Split
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.neighbours import draw, nearest_labels, reduction
from nearfab.core.network import Shape, format_shape
from nearfab.core.recipe import Recipe
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.estimate.budget import Budget, Candidate, budget_of, costed
from nearfab.estimate.paper import paper_layers, paper_recipe
from nearfab.estimate.pilots import Pilot
from nearfab.estimate.pretrained import Offer, Start, consider, start_budget, start_candidates
from nearfab.estimate.scaled import Task, scaled_candidates
from nearfab.estimate.survey import Survey, false_labels_at_peaks, survey


@dataclass(frozen=True)
class Estimate:
    candidates: list[Candidate]
    """The best first. All of them fit the chip."""
    chosen: Candidate
    survey: Survey
    sample: Split
    """The training images that were analysed."""
    start: Start | None = None
    """What was found of a pretrained backbone, if one was tried."""

    @property
    def recipe(self) -> Recipe:
        return self.chosen.recipe

    def floor(self, split: Split) -> tuple[float, int]:
        """The accuracy of the nearest image in the sample, and on how many of `split`'s images."""
        queries = draw(split, np.random.default_rng(0))
        right = nearest_labels(self.sample, queries.images) == queries.labels
        return float(right.mean()), len(queries)


def estimate(
    dataset: Dataset,
    chip: Chip,
    settings: EstimateSettings | None = None,
    seed: int = 0,
    goals: Budget | None = None,
    pilot: Pilot | None = None,
    offer: Offer | None = None,
) -> Estimate:
    """Choose an architecture from the training images, and any `pilot`. Raises DoesNotFit.

    Without an `offer` of a backbone, the network is one to train from scratch.
    """
    settings = settings or EstimateSettings()
    random = np.random.default_rng(seed)
    sample = draw(dataset.train, random)
    found = survey(sample, random)
    found = replace(found, false_labels_at_peaks=false_labels_at_peaks(dataset.train, random))
    shape, classes, budget = dataset.shape, len(dataset.classes), budget_of(settings, chip)
    start = consider(offer, dataset.train, classes, start_budget(budget, goals)) if offer else None
    if start and start.chosen:
        candidates = start_candidates(start)
    elif start and offer and offer.is_required:
        raise DoesNotFit(
            f"No cut of {start.backbone.source} keeps the budget at "
            f"{start.budget.frames_per_second:g} frames/s on {format_shape(shape)} images. Use a "
            "smaller backbone, another data.size, a lower estimate.frames_per_second or a larger "
            "board."
        )
    elif settings.strategy == "paper":
        found = replace(found, levels=tuple(paper_layers(sample.images, seed=seed)))
        candidates = _paper_candidates(found, shape, classes, budget)
    else:
        task = Task(found, shape, classes, len(dataset.train))
        candidates = scaled_candidates(task, budget, goals, pilot)
    if settings.candidate > len(candidates):
        raise BadInput(
            f"estimate.candidate is {settings.candidate}, but the last is {len(candidates)}."
        )
    return Estimate(candidates, candidates[settings.candidate - 1], found, sample, start)


def _paper_candidates(found: Survey, shape: Shape, classes: int, budget: Budget) -> list[Candidate]:
    """The paper's networks of three layers, two and one, less those that break the budget."""
    layers = [(level.units, level.mask) for level in found.levels]
    depths = range(len(layers), 0, -1)
    every = [
        replace(
            costed(paper_recipe(layers[:depth], reduction(shape)), shape, classes, budget),
            reason=f"the paper's method to a depth of {depth}",
        )
        for depth in depths
    ]
    if kept := [candidate for candidate in every if budget.allows(candidate)]:
        return kept
    network = every[0].network
    raise DoesNotFit(
        f"The paper's method gives {network.weight_count:,} weights and {network.macs:,} MACs, too "
        "many for the board or the budget: use a larger one, or the default strategy."
    )
