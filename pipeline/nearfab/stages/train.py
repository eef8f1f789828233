"""A recipe and the dataset to model.keras."""

from __future__ import annotations

import logging
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import BadInput, GateFailed
from nearfab.stages.stage import Job, Stage

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nearfab.core.recipe import Recipe
    from nearfab.stages.run import Run

log = logging.getLogger(__name__)

OUTPUT, TUNED = "model.keras", "tuned.toml"
MOST_WEIGHTS = 250_000_000
_MANY_CLASSES = 20
_SIGNIFICANCE = 0.01


def check(run: Run) -> None:
    if run.model_kind == "recipe":
        weights = run.recipe.network(run.dataset.shape, len(run.dataset.classes)).weight_count
        if weights > MOST_WEIGHTS:
            raise BadInput(
                f"The recipe has {weights:,} weights on these images, past the limit of "
                f"{MOST_WEIGHTS:,}. Pool more ahead of its dense layers, or use fewer units."
            )


def build(job: Job) -> None:
    from nearfab.core.settings.train import Method
    from nearfab.nn.tune import tune

    run, settings = job.run, job.run.settings.train
    best, rounds = tune(run.recipe, run.dataset, settings, run.seed, job.work, partial(fits, run))
    trained = best.trained
    trained.model.save(job.out / OUTPUT)
    method = trained.method.model_dump(include=set(Method.model_fields))
    if settings.tune_rounds:
        best.recipe.model_copy(update={"train": Method(**method)}).save(job.out / TUNED)
        job.detail["rounds"] = [
            {"move": each.move, "kept": each is best, **asdict(each.diagnosis)} for each in rounds
        ]
    network = best.recipe.network(run.dataset.shape, len(run.dataset.classes))
    job.sections["network"] = {"weights": network.weight_count, "macs": network.macs}
    job.figures |= {"device": trained.device, "epochs": len(trained.history)}
    job.figures["diagnosis"] = best.diagnosis.verdict
    job.detail |= {
        "history": [asdict(epoch) for epoch in trained.history],
        "kept_epoch": trained.kept_epoch,
        "method": method,
        "diagnosis": asdict(best.diagnosis),
    }
    job.summary = f"{len(trained.history)} epochs on {trained.device}; {best.diagnosis.verdict}"
    log.info("%s", best.diagnosis.advice)


def gate(job: Job) -> None:
    from nearfab.nn.load import load_keras
    from nearfab.nn.predict import predictor

    dataset = job.run.dataset
    predict = predictor(load_keras(job.out / OUTPUT))
    (test,), (validation,) = predict(dataset.test.images), predict(dataset.validation.images)
    advice = "Check the labels, raise train.epochs, or use a larger network."
    judge(job, test, validation, advice)


def judge(job: Job, test: NDArray[Any], validation: NDArray[Any], advice: str) -> None:
    """Records a float model's scores, and fails one that is no better than guessing."""
    import numpy as np

    from nearfab.stages.gates import accuracy, binomial_tail

    dataset, least = job.run.dataset, job.run.settings.train.min_accuracy
    labels, classes = dataset.validation.labels, len(dataset.classes)
    job.score(test)
    reached = job.figures["validation_accuracy"] = accuracy(validation, labels)
    if classes >= _MANY_CLASSES:
        top = np.argsort(-test, axis=1, kind="stable")[:, :5]
        job.figures["top5_accuracy"] = float((top == dataset.test.labels[:, None]).any(1).mean())
    # The same answers in a random order would score this, however unbalanced the classes are.
    answers = np.bincount(validation.argmax(axis=1), minlength=classes)
    chance = float(answers[labels].mean()) / len(labels)
    significant = binomial_tail(round(reached * len(labels)), len(labels), chance) < _SIGNIFICANCE
    # A handful of images cannot be significant, so halving the errors of guessing passes too.
    if not significant and 1 - reached > (1 - chance) / 2:
        raise GateFailed(
            f"Accuracy is {reached:.1%} on {len(labels):,} validation images, and guessing gives "
            f"{chance:.1%}. {advice}"
        )
    if least is not None and reached < least:
        raise GateFailed(
            f"Validation accuracy is {reached:.2%}; train.min_accuracy is {least:.2%}. {advice}"
        )


def fits(run: Run, recipe: Recipe) -> bool:
    """Whether the recipe's narrowest form can be built for the run's board."""
    from nearfab.stages.given import check_network

    try:
        check_network(run, recipe.network(run.dataset.shape, len(run.dataset.classes)))
    except BadInput:
        return False
    return True


def nearest_recipe(run: Run) -> str:
    """A sentence for when the run's recipe cannot be built."""
    from nearfab.nn.variants import nearest_that_fits

    change = nearest_that_fits(run.recipe, run.dataset.shape, partial(fits, run))
    return f"The recipe fits {change}." if change else "Leave --model out to have one estimated."


STAGE = Stage(
    name="train",
    outputs=(OUTPUT, TUNED),
    depends=lambda run: [
        run.settings.train,
        run.seed,
        run.digest("dataset"),
        run.recipe.model_dump(exclude=_NOT_TRAINED),
        run.board if run.settings.train.tune_rounds else None,
    ],
    build=build,
    gate=gate,
    check=check,
    tools=("keras", "tensorflow"),
)
_NOT_TRAINED: Any = {"description": True, "layers": {"__all__": {"weight_bits", "activation_bits"}}}
