"""Trains, and trains again where the result calls for it.

A fault that the defaults may have caused always gets another try. `tune_rounds` then acts on the
diagnosis: grow until it fits, shrink, regularise.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset, Images
from nearfab.core.metrics import uneven
from nearfab.core.recipe import Recipe
from nearfab.core.settings.train import Method, TrainSettings
from nearfab.nn.augmentation import NONE, moves_in_use
from nearfab.nn.diagnose import Diagnosis, diagnose
from nearfab.nn.faults import Examination, Fault, clearly_better
from nearfab.nn.predict import predictor
from nearfab.nn.train import Trained, train
from nearfab.nn.variants import regularised, widened

log = logging.getLogger(__name__)

_GROWTH, _SHRINKAGE = 1.5, 0.75
_DIAGNOSIS_IMAGES = 5_000
_FEW_IMAGES, _LEARNT = 5_000, 0.93
"""A network learns nearly all of so few images, unless augmentation contradicts their labels."""
_SUITS = {"grow": ("underfits",), "shrink": ("fits", "overfits"), "regularise": ("overfits",)}


@dataclass(frozen=True)
class Round:
    move: str
    recipe: Recipe
    trained: Trained
    diagnosis: Diagnosis
    right: NDArray[np.bool_]
    """Which validation images it gets right."""
    faults: list[Fault]
    doubts: list[str]


def tune(
    recipe: Recipe,
    dataset: Dataset,
    settings: TrainSettings,
    seed: int,
    work: Path,
    fits: Callable[[Recipe], bool],
) -> tuple[Round, list[Round]]:
    """The round to keep, and all of them. Usually that is one plain training.

    A recipe grows only into one that `fits`. Checkpoints go in `work`.
    """
    rounds: list[Round] = []
    examination = Examination(dataset)

    def attempt(move: str, recipe: Recipe, method: Method) -> Round:
        trained = train(recipe, dataset, method, seed, work / f"round{len(rounds)}.npz")
        rounds.append(Round(move, recipe, trained, *_examine(trained, dataset, examination)))
        return rounds[-1]

    best = attempt("start", recipe, settings)
    for move, symptom, changes in _remedies(best, settings.over(recipe.train), dataset):
        log.info("%s Training again %s.", symptom, move)
        latest = attempt(move, recipe, best.trained.method.model_copy(update=changes))
        better = clearly_better(latest.right, best.right, dataset.validation.labels)
        only_gains = (latest.right >= best.right).all() and (latest.right > best.right).any()
        if (better or only_gains) and len(latest.faults) <= len(best.faults):
            best = latest
        log.info("That is %s.", "better, and is kept" if best is latest else "no better")
        if not best.faults:
            break
    bar, most_rounds = best.right, len(rounds) + settings.tune_rounds
    for move, verdicts in _SUITS.items():
        while len(rounds) < most_rounds and best.diagnosis.verdict in verdicts:
            changed, method = best.recipe, best.trained.method
            if move == "regularise":
                changed, method = regularised(changed, method)
            else:
                changed = widened(changed, _GROWTH if move == "grow" else _SHRINKAGE, dataset.shape)
            if changed == best.recipe or (move == "grow" and not fits(changed)):
                break
            latest = attempt(move, changed, method)
            # Shrinking is held to the best accuracy yet, or small losses would add up.
            gains = latest.right.astype(int) - (bar if move == "shrink" else best.right)
            noise = float(np.linalg.norm(gains))
            kept = gains.sum() >= -noise if move == "shrink" else gains.sum() > 0
            outcome = "kept" if kept else "dropped"
            log.info("Tuning: %s gives %.2f%%; %s.", move, 100 * latest.right.mean(), outcome)
            if not kept:
                break
            best, bar = latest, max(bar, latest.right, key=np.sum)
    return best, rounds


def _remedies(
    first: Round, asked: Method, dataset: Dataset
) -> Iterator[tuple[str, str, dict[str, object]]]:
    """What to try, why, and its settings. Those that the user or the recipe set stay."""
    lost = [fault.message for fault in first.faults if fault.kind == "class"]
    if lost and asked.balance is None and uneven(dataset.train.labels):
        yield "with all classes drawn alike", lost[0], {"balance": 1.0}

    # Neighbours miss the harm of a move where they cannot tell the classes apart themselves.
    symptoms = [*(fault.message for fault in first.faults), *first.doubts]
    if first.diagnosis.train_accuracy < _LEARNT and len(dataset.train) <= _FEW_IMAGES:
        symptoms.append(f"Only {first.diagnosis.train_accuracy:.1%} of the images were learnt.")
    moves = [name for name in moves_in_use(first.trained.method) if getattr(asked, name) is None]
    if symptoms and moves:
        yield "without augmentation", symptoms[0], {name: getattr(NONE, name) for name in moves}


def _examine(
    trained: Trained, dataset: Dataset, examination: Examination
) -> tuple[Diagnosis, NDArray[np.bool_], list[Fault], list[str]]:
    predict, seen, unseen = predictor(trained.model), dataset.train, dataset.validation

    def classify(images: Images) -> NDArray[np.intp]:
        return predict(images)[0].argmax(axis=1)

    some = np.random.default_rng(0).permutation(len(seen))[:_DIAGNOSIS_IMAGES]
    learnt, answers = classify(seen.images[some]) == seen.labels[some], classify(unseen.images)
    right = answers == unseen.labels
    diagnosis = diagnose(float(learnt.mean()), float(right.mean()), len(unseen))
    faults = examination.faults(answers, classify)
    return diagnosis, right, faults, list(examination.doubts(answers))
