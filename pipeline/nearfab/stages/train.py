"""A recipe and the dataset to model.keras."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import BadInput
from nearfab.runner.stage import Job, Stage
from nearfab.stages.accuracy_gate import judge_training
from nearfab.stages.hardware_gate import fits
from nearfab.stages.unknown import unknown_images

if TYPE_CHECKING:
    from nearfab.runner.run import Run

log = logging.getLogger(__name__)

OUTPUT, TUNED = "model.keras", "tuned.toml"
MOST_WEIGHTS = 250_000_000


def check(run: Run) -> None:
    if run.model_kind == "recipe":
        weights = run.recipe.network(run.dataset.shape, len(run.dataset.classes)).weight_count
        if weights > MOST_WEIGHTS:
            raise BadInput(
                f"The recipe has {weights:,} weights on these images, past the limit of "
                f"{MOST_WEIGHTS:,}. Pool more ahead of its dense layers, or use fewer units."
            )


def build(job: Job) -> None:
    from nearfab.core.pretrained import load_backbone
    from nearfab.core.settings.train import Method
    from nearfab.nn.tune import tune

    run, settings = job.run, job.run.settings.train
    unknown = unknown_images(run)
    dataset = replace(run.dataset, outliers=unknown.learned) if unknown else run.dataset
    best, rounds = tune(run.recipe, dataset, settings, run.seed, job.work, partial(fits, run))
    trained = best.trained
    trained.model.save(job.out / OUTPUT)
    method = trained.method.model_dump(include=set(Method.model_fields))
    if settings.tune_rounds:
        best.recipe.model_copy(update={"train": Method(**method)}).save(job.out / TUNED)
    if len(rounds) > 1 or settings.tune_rounds:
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
        "augmentation": [asdict(trial) for trial in rounds[0].trained.trials],
        "diagnosis": asdict(best.diagnosis),
    }
    if start := best.recipe.pretrained:
        job.figures["pretrained"] = load_backbone(start.source, start.sha256).credit
    job.summary = f"{len(trained.history)} epochs on {trained.device}; {best.diagnosis.verdict}"


def gate(job: Job) -> None:
    from nearfab.nn.load import load_keras
    from nearfab.nn.predict import predictor

    predict = predictor(load_keras(job.out / OUTPUT))
    judge_training(job, lambda images: predict(images)[0])
    log.info("%s", job.detail["diagnosis"]["advice"])


STAGE = Stage(
    name="train",
    outputs=(OUTPUT, TUNED),
    depends=lambda run: [
        run.settings.train,
        run.seed,
        run.digest("dataset"),
        run.recipe.model_dump(exclude=_NOT_TRAINED),
        run.board if run.settings.train.tune_rounds else None,
        *filter(None, [run.settings.answer.unknown]),
    ],
    build=build,
    gate=gate,
    gate_settings=("train.min_accuracy",),
    check=check,
    tools=("keras", "tensorflow"),
)
_NOT_TRAINED: Any = {"description": True, "layers": {"__all__": {"weight_bits", "activation_bits"}}}
