"""The gate that every float or imported model must pass."""

from __future__ import annotations

import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.settings.train import TrainSettings
from nearfab.runner.run import Run
from nearfab.runner.stage import Job

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MANY_CLASSES = 20
_SIGNIFICANCE = 0.01
_HINT_IMAGES = 1_000
_HINT_GAIN = {False: 0.02, True: 0.1}
"""How much better another scaling must do, by whether the user stated one."""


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


def check_scaling(run: Run, logits: NDArray[Any]) -> None:
    """Given a user's model's validation logits, fails if a usual scaling does clearly better."""
    from nearfab.core import reference
    from nearfab.nn.imported import read_scaled
    from nearfab.nn.scaling import usual_scalings
    from nearfab.stages.gates import accuracy, check_images, compare

    assert run.model_file
    split, stated = run.dataset.validation, run.settings.train.scaling
    _, some = check_images(split, _HINT_IMAGES)
    images, labels, logits = split.images[some], split.labels[some], logits[some]
    trials = []
    for usual in usual_scalings(run.dataset.train.images):
        with suppress(BadInput):  # A quantized model cannot take every scaling exactly.
            network = read_scaled(run.model_file, TrainSettings(**usual), run.dataset.shape)
            trials.append((usual, reference.logits(network, images)))
    usual, better = max(trials, key=lambda trial: accuracy(trial[1], labels), default=({}, logits))
    if compare(better, logits, labels).exceeds(_HINT_GAIN[stated is not None]):
        flags = (shlex.quote(f"train.{name}={value}") for name, value in usual.items())
        raise GateFailed(
            f"Validation accuracy is {accuracy(logits, labels):.1%} with train.scaling = "
            f"{stated or 'raw'!r}, but {accuracy(better, labels):.1%} with another usual scaling. "
            f"If the model was trained on that one, add --set {' --set '.join(flags)}"
        )
