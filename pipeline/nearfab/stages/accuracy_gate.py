"""The gates that float and imported models must pass."""

from __future__ import annotations

import json
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.settings.train import TrainSettings
from nearfab.runner.run import Run
from nearfab.runner.stage import Job
from nearfab.stages.trained_model import network_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from nearfab.core.dataset import Images

_MANY_CLASSES = 20
_HINT_IMAGES = 1_000
_HINT_GAIN = {False: 0.02, True: 0.1}
"""How much better another scaling must do, by whether the user stated one."""
_ORDER_IMAGES = 10
"""Of each class. Training images make up for what validation lacks."""


def record_scores(job: Job, test: NDArray[Any], validation: NDArray[Any]) -> None:
    import numpy as np

    from nearfab.core.metrics import accuracy

    dataset = job.run.dataset
    job.score(test)
    job.figures["validation_accuracy"] = accuracy(validation, dataset.validation.labels)
    if len(dataset.classes) >= _MANY_CLASSES:
        top = np.argsort(-test, axis=1, kind="stable")[:, :5]
        job.figures["top5_accuracy"] = float((top == dataset.test.labels[:, None]).any(1).mean())


def judge_training(job: Job, logits_of: Callable[[Images], NDArray[Any]]) -> None:
    """Records the scores of a model that nearfab trained, and fails one that has a fault."""
    from nearfab.nn.faults import Examination
    from nearfab.stages.advice import advice_for

    dataset, examination = job.run.dataset, Examination(job.run.dataset)
    validation = logits_of(dataset.validation.images)
    record_scores(job, logits_of(dataset.test.images), validation)
    answers = validation.argmax(axis=1)
    if job.run.settings.train.min_accuracy is None:
        faults = examination.faults(answers, lambda images: logits_of(images).argmax(axis=1))
    else:
        faults = list(filter(None, [examination.near_chance(answers, by_a_hair=False)]))
    if faults:
        found = " ".join(fault.message for fault in faults)
        raise GateFailed(f"{found} {advice_for(job, faults[0].kind, examination)}")
    if short := _shortfall(job):
        raise GateFailed(f"{short} {advice_for(job, 'minimum', examination)}")


def judge(job: Job, test: NDArray[Any], validation: NDArray[Any], advice: str) -> None:
    """Records a finished model's scores, and fails one that is about as good as guessing."""
    from nearfab.nn.faults import Examination

    run = job.run
    record_scores(job, test, validation)
    if run.is_imported:
        _check_class_order(run, validation)
    by_a_hair = run.settings.train.min_accuracy is None
    if fault := Examination(run.dataset).near_chance(validation.argmax(axis=1), by_a_hair):
        raise GateFailed(f"{fault.message} {advice}")
    if short := _shortfall(job):
        raise GateFailed(f"{short} {advice}")


def _shortfall(job: Job) -> str:
    reached, least = job.figures["validation_accuracy"], job.run.settings.train.min_accuracy
    if least is None or reached >= least:
        return ""
    return f"Validation accuracy is {reached:.2%}; train.min_accuracy is {least:.2%}."


def _check_class_order(run: Run, logits: NDArray[Any]) -> None:
    """Given a user's model's validation logits, fails if its outputs are in another order."""
    import numpy as np

    from nearfab.core import reference
    from nearfab.nn.class_order import output_classes

    dataset, labels = run.dataset, run.dataset.validation.labels
    lacking = (_ORDER_IMAGES - np.bincount(labels, minlength=len(dataset.classes))).clip(0)
    extra = np.concatenate(
        [np.flatnonzero(dataset.train.labels == label)[:n] for label, n in enumerate(lacking)]
    )
    # Where every answer is right, no other order can do better.
    if len(extra) and (lacking.max() == _ORDER_IMAGES or (logits.argmax(axis=1) != labels).any()):
        network = network_of(run)
        logits = np.concatenate([logits, reference.logits(network, dataset.train.images[extra])])
        labels = np.concatenate([labels, dataset.train.labels[extra]])
    order, answers = output_classes(logits, labels), logits.argmax(axis=1)
    if (order != np.arange(len(order))).any():
        names = json.dumps([dataset.classes[label] for label in order], ensure_ascii=False)
        raise GateFailed(
            f"The model's outputs are in another order than the classes: it gets "
            f"{np.mean(answers == labels):.1%} of {len(labels):,} images right as they are, and "
            f"{np.mean(order[answers] == labels):.1%} in its own order. "
            f"Add --set {shlex.quote(f'data.classes={names}')}"
        )


def check_scaling(run: Run, logits: NDArray[Any]) -> None:
    """Given a user's model's validation logits, fails if a usual scaling does clearly better."""
    from nearfab.core import reference
    from nearfab.core.metrics import accuracy
    from nearfab.nn.class_order import output_classes
    from nearfab.nn.scaling import usual_scalings
    from nearfab.stages.gates import check_images, compare

    split, stated = run.dataset.validation, run.settings.train.scaling
    _, some = check_images(split, _HINT_IMAGES)
    images, labels, logits = split.images[some], split.labels[some], logits[some]

    def in_order(logits: NDArray[Any]) -> NDArray[Any]:
        """So that a wrong order of classes, which is checked next, hides no wrong scaling."""
        return logits[:, output_classes(logits, labels).argsort()]

    logits, trials = in_order(logits), []
    for usual in usual_scalings(run.dataset.train.images):
        with suppress(BadInput):  # A quantized model cannot take every scaling exactly.
            network = network_of(run, TrainSettings(**usual))
            trials.append((usual, in_order(reference.logits(network, images))))
    usual, better = max(trials, key=lambda trial: accuracy(trial[1], labels), default=({}, logits))
    if compare(better, logits, labels).exceeds(_HINT_GAIN[stated is not None]):
        flags = (shlex.quote(f"train.{name}={value}") for name, value in usual.items())
        raise GateFailed(
            f"Validation accuracy is {accuracy(logits, labels):.1%} with train.scaling "
            f"{f'= {stated!r}' if stated else 'unset'}, but {accuracy(better, labels):.1%} "
            "with another usual scaling. If the model was trained on that one, "
            f"add --set {' --set '.join(flags)}"
        )
