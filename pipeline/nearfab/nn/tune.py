"""Acts on the diagnosis for a bounded number of rounds: grow until it fits, shrink, regularise."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset
from nearfab.core.recipe import Recipe
from nearfab.core.settings.train import Method, TrainSettings
from nearfab.nn.diagnose import Diagnosis, diagnose
from nearfab.nn.predict import predictor
from nearfab.nn.train import Trained, train
from nearfab.nn.variants import regularised, widened

log = logging.getLogger(__name__)

_GROWTH, _SHRINKAGE = 1.5, 0.75
_DIAGNOSIS_IMAGES = 5_000
_SUITS = {"grow": ("underfits",), "shrink": ("fits", "overfits"), "regularise": ("overfits",)}


@dataclass(frozen=True)
class Round:
    move: str
    recipe: Recipe
    trained: Trained
    diagnosis: Diagnosis
    right: NDArray[np.bool_]
    """Which validation images it gets right."""


def tune(
    recipe: Recipe,
    dataset: Dataset,
    settings: TrainSettings,
    seed: int,
    work: Path,
    fits: Callable[[Recipe], bool],
) -> tuple[Round, list[Round]]:
    """The round to keep, and all of them. With no `tune_rounds` that is one plain training.

    A recipe grows only into one that `fits`. Checkpoints go in `work`.
    """
    rounds: list[Round] = []

    def attempt(move: str, recipe: Recipe, method: Method) -> Round:
        trained = train(recipe, dataset, method, seed, work / f"round{len(rounds)}.npz")
        rounds.append(Round(move, recipe, trained, *_examine(trained, dataset)))
        return rounds[-1]

    best = attempt("start", recipe, settings)
    bar = best.right
    for move, verdicts in _SUITS.items():
        while len(rounds) <= settings.tune_rounds and best.diagnosis.verdict in verdicts:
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


def _examine(trained: Trained, dataset: Dataset) -> tuple[Diagnosis, NDArray[np.bool_]]:
    predict, seen, unseen = predictor(trained.model), dataset.train, dataset.validation
    some = np.random.default_rng(0).permutation(len(seen))[:_DIAGNOSIS_IMAGES]
    learnt = predict(seen.images[some])[0].argmax(axis=1) == seen.labels[some]
    right = predict(unseen.images)[0].argmax(axis=1) == unseen.labels
    return diagnose(float(learnt.mean()), float(right.mean()), len(unseen)), right
