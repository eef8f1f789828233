"""What a model's answers on the validation images show to be wrong with it. No Keras is needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from nearfab.core.dataset import Dataset, Images
from nearfab.core.neighbours import draw, nearest_labels, reduced, sample_rows

Array = NDArray[Any]
Classify = Callable[[Images], Array]
"""From images to the number of each one's class."""

_LUCK = 0.01
_LEAST_KAPPA = 0.15
"""The share of guessing's errors that must go: 57.5% right of two classes, and 20% of ten."""
_UNDER_FLOOR = 0.02
_RARE = 0.2
"""A class with less than this share of the average class's images."""
_LEAST_OVERLAP = 0.2
_TRAINING_IMAGES = 100
_LEAST_CONFUSED = 4


@dataclass(frozen=True)
class Fault:
    kind: Literal["chance", "floor", "class"]
    message: str


class Examination:
    """Holds what does not depend on the model, so that several models can be examined."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._labels = dataset, dataset.validation.labels

    def faults(self, answers: Array, classify: Classify) -> list[Fault]:
        """Why a model that nearfab trained should not pass. `answers` are for validation."""
        if chance := self.near_chance(answers):
            # On uneven classes, always naming the largest is best put as a class never found.
            return [*self._lost_classes(answers, classify, only_rare=True), chance]
        return [*self._lost_classes(answers, classify), *self._under_floor(answers)]

    def near_chance(self, answers: Array, by_a_hair: bool = True) -> Fault | None:
        """The fault of being no better than guessing or, if `by_a_hair`, only just better."""
        return self._near_chance(answers, slice(None), by_a_hair)

    @property
    def neighbours_know(self) -> bool:
        """Whether nearest neighbours beat guessing, which shows that the labels make sense."""
        rows, answers = self._neighbours
        return not self._near_chance(answers, rows, True)

    def doubts(self, answers: Array) -> Iterator[str]:
        """Signs, too weak to fail a model, that its augmentation changed labels."""
        rows, neighbours = self._neighbours
        if np.sum(neighbours == self._labels[rows]) >= np.sum((answers == self._labels)[rows]) + 2:
            yield "Nearest neighbours do better than the network."
        if self._confuses_a_pair(answers):
            yield "Two classes are often taken for each other."

    def _confuses_a_pair(self, answers: Array) -> bool:
        """Whether a third of two classes' images are taken for each other."""
        classes, wrong = len(self._dataset.classes), answers != self._labels
        pairs = np.sort(np.column_stack([answers, self._labels])[wrong], axis=1)
        pairs, mistakes = np.unique(pairs, axis=0, return_counts=True)
        images = np.bincount(self._labels, minlength=classes)[pairs].sum(axis=1)
        return bool(((mistakes >= _LEAST_CONFUSED) & (3 * mistakes >= images)).any())

    def _near_chance(self, answers: Array, rows: Array | slice, by_a_hair: bool) -> Fault | None:
        labels, groups = self._labels[rows], self._dataset.validation_groups
        right, count = answers == labels, len(labels)
        reached = float(right.mean())
        # The same answers in a random order would score this, however uneven the classes are.
        named = np.bincount(answers, minlength=len(self._dataset.classes))
        chance = float(named[labels].mean()) / count
        trials = count if groups is None else _independent_trials(right, groups[rows])
        lucky = binom.sf(round(reached * trials) - 1, trials, chance) >= _LUCK
        hair = reached < min(chance + _LEAST_KAPPA * (1 - chance), 2 * chance)
        # A handful of images cannot be significant, so halving the errors of guessing passes too.
        if (lucky or (hair and by_a_hair)) and 1 - reached > (1 - chance) / 2:
            return Fault(
                "chance",
                f"Accuracy is {reached:.1%} on {count:,} validation images, and guessing gives "
                f"{chance:.1%}.",
            )
        return None

    @cached_property
    def _neighbours(self) -> tuple[Array, Array]:
        """Some validation rows, and the class of the training image that is nearest to each."""
        random, validation = np.random.default_rng(0), self._dataset.validation
        known, rows = draw(self._dataset.train, random), sample_rows(validation, random)
        return rows, nearest_labels(known, reduced(validation, rows).images)

    def _under_floor(self, answers: Array) -> Iterator[Fault]:
        rows, neighbours = self._neighbours
        labels = self._labels[rows]
        floor, right = neighbours == labels, answers[rows] == labels
        lost, gained = int((floor & ~right).sum()), int((right & ~floor).sum())
        real = binom.sf(lost - 1, lost + gained, 0.5) < 0.05
        # Giving up some of a large class in order to find a rare one is no fault.
        traded = clearly_better(right, floor, labels)
        if floor.mean() - right.mean() > _UNDER_FLOOR and real and not traded:
            yield Fault(
                "floor",
                f"Accuracy is {right.mean():.1%} on {len(rows):,} validation images, but taking "
                f"the class of the nearest training image gives {floor.mean():.1%}.",
            )

    def _lost_classes(
        self, answers: Array, classify: Classify, only_rare: bool = False
    ) -> Iterator[Fault]:
        data, labels = self._dataset, self._labels
        held, named, hits, trained = (
            np.bincount(each, minlength=len(data.classes))
            for each in (labels, answers, labels[answers == labels], data.train.labels)
        )
        rare = trained < _RARE * trained[trained > 0].mean()
        # Of the images that have a class or are given it, the share for which both hold.
        either = held + named - hits
        overlap = hits / np.maximum(either, 1)
        false_alarms = (named - hits) / np.maximum(len(labels) - held, 1)
        by_luck = binom.sf(hits - 1, held, false_alarms) >= _LUCK
        suspect = (trained > 0) & by_luck & (overlap <= _LEAST_OVERLAP) & (rare | (not only_rare))

        def is_lost(label: int) -> bool:
            """A few misses are no proof, where there are many classes or all of them are hard."""
            if rare[label] and held[label] and not hits[label]:
                return True
            others = overlap[(held > 0) & (np.arange(len(held)) != label)]
            usual = min(float(np.median(others)), 0.75) if len(others) else 0.0
            if binom.cdf(hits[label], either[label], usual) * np.count_nonzero(held) < 0.05:
                return True
            own = np.flatnonzero(data.train.labels == label)[:_TRAINING_IMAGES]
            return not hits[label] and label not in classify(data.train.images[own])

        if lost := [label for label in np.flatnonzero(suspect).tolist() if is_lost(label)]:
            first, *rest = lost
            found = f"found only by luck, in {hits[first]:,}" if hits[first] else ""
            seen = f"its {held[first]:,} validation" if held[first] else "its training"
            message = (
                f"The class {data.classes[first]!r} is {found or 'never found: in none'} of {seen} "
                f"images. It has {trained[first]:,} of the {len(data.train):,} training images."
            )
            if rest:
                names = ", ".join(repr(data.classes[label]) for label in rest[:5])
                more = f" and {len(rest) - 5:,} more" if rest[5:] else ""
                message += f" The same goes for {names}{more}."
            yield Fault("class", message)


def clearly_better(right: Array, before: Array, labels: Array) -> bool:
    """Whether class-balanced accuracy rose by more than noise: a paired test at 5%."""
    gains = (right.astype(int) - before) / np.bincount(labels)[labels]
    return bool(gains.sum() > 1.64 * np.linalg.norm(gains))


def _independent_trials(right: Array, groups: Array) -> int:
    """Copies of one photo are right or wrong together, so they count as about one image."""
    _, group = np.unique(groups, return_inverse=True)
    deviations = right - right.mean()
    together, apart = np.square(np.bincount(group, deviations)).sum(), deviations @ deviations
    return round(len(right) * apart / together) if together > apart else len(right)
