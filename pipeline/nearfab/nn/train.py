"""Trains a recipe: the epochs, the choice of the weights to keep, and resuming."""

import json
import logging
import math
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset
from nearfab.core.errors import GateFailed
from nearfab.core.progress import Advance, task
from nearfab.core.recipe import Recipe, Weighted
from nearfab.core.settings.train import Method
from nearfab.nn.augmentation import Trial
from nearfab.nn.backends import backend
from nearfab.nn.build import plain_model
from nearfab.nn.feed import Feeder
from nearfab.nn.forecast import epoch_seconds, in_words
from nearfab.nn.learner import Learner
from nearfab.nn.optimize import mean_loss
from nearfab.nn.predict import Predictor, predictor
from nearfab.nn.schedule import fine_tuning, plan_method, rate_curve, usual_epochs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Epoch:
    loss: float
    accuracy: float
    """On augmented images, with dropout, as the weights were changing."""
    validation_loss: float
    validation_accuracy: float
    companions: dict[str, float]
    """Each companion's validation accuracy, by the layer that it reads."""
    gradients: dict[str, float]
    """The root mean square of each kernel's gradient."""
    seconds: float


@dataclass(frozen=True)
class Trained:
    model: keras.Model
    """Raw pixels in, logits out."""
    method: Method
    """The settings that were used, all filled in."""
    trials: list[Trial]
    """The augmentations that were considered."""
    history: list[Epoch]
    kept_epoch: int
    """Counted from one."""
    device: str


def train(
    recipe: Recipe,
    dataset: Dataset,
    settings: Method | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
    forecast: bool = True,
) -> Trained:
    """Train `recipe`. A call with the same arguments resumes from the `checkpoint` file."""
    weighted = [step for step in recipe.steps(len(dataset.classes)) if isinstance(step, Weighted)]
    normalised = all(step.batch_norm != "none" for step in weighted[:-1])
    asked = (settings or Method()).over(recipe.train)
    if recipe.pretrained:
        asked = fine_tuning(asked, len(dataset.train))
    method, trials = plan_method(asked, dataset.train, normalised)
    assert method.epochs
    trainer = backend.Trainer(recipe, dataset, method, seed)
    feeder = Feeder(dataset.train, method, seed, dataset.outliers)
    predict = predictor(trainer.model)
    state = _State(trainer)
    if checkpoint and checkpoint.exists():
        state.load(checkpoint)
        log.info("Resuming training after epoch %d of %d.", len(state.history), method.epochs)
    if forecast and (left := method.epochs - len(state.history)):
        seconds = left * epoch_seconds(trainer, feeder, len(dataset.validation))
        log.info("Training for %d epochs will take %s.", left, in_words(seconds))
    with task("Training", method.epochs) as advance:
        advance(len(state.history))
        noted: Advance = advance
        for number in range(len(state.history), method.epochs):
            epoch, right = _run_epoch(number, trainer, feeder, predict, dataset, noted)
            state.record(epoch, right, dataset.validation.labels)
            noted = partial(advance, note=f"validation {epoch.validation_accuracy:.2%}")
            if checkpoint:
                state.save(checkpoint)
    trainer.model.set_weights(state.kept)
    model = plain_model(recipe, dataset, trainer.model)
    return Trained(model, method, trials, state.history, state.kept_epoch, backend.device_name())


def train_briefly(recipe: Recipe, dataset: Dataset, seed: int) -> NDArray[np.bool_]:
    """Which validation images `recipe` gets right after a quarter of the usual epochs."""
    method = Method(epochs=max(usual_epochs(len(dataset.train)) // 4, 1))
    model = train(recipe, dataset, method, seed, forecast=False).model
    (logits,) = predictor(model)(dataset.validation.images)
    return logits.argmax(axis=1) == dataset.validation.labels


def _run_epoch(
    number: int,
    trainer: Learner,
    feeder: Feeder,
    predict: Predictor,
    data: Dataset,
    advance: Advance,
) -> tuple[Epoch, NDArray[np.bool_]]:
    """The epoch's record, and which validation images the model now gets right."""
    method = trainer.method
    assert method.epochs and method.learning_rate and method.alpha is not None
    started = time.perf_counter()
    rates = method.learning_rate * rate_curve(method.epochs * feeder.steps)[number * feeder.steps :]
    alpha = method.alpha * (1 - number / method.epochs if method.alpha_decay else 1)
    sums = np.zeros(2 + len(trainer.kernels))
    for images, labels in feeder.chunks(number):
        sums += trainer.steps(images, labels, rates[: len(labels)], alpha)
        rates = rates[len(labels) :]
        _require_finite(sums, number, method)
        advance(len(labels) / feeder.steps)
    loss, accuracy, *squares = (sums / feeder.steps).tolist()
    outputs = predict(data.validation.images)
    _require_finite(outputs[0], number, method)
    right, *others = (logits.argmax(axis=1) == data.validation.labels for logits in outputs)
    epoch = Epoch(
        loss=loss,
        accuracy=accuracy,
        validation_loss=float(mean_loss(method, data.validation.labels, outputs[0])),
        validation_accuracy=float(right.mean()),
        companions={
            step.name: float(its.mean())
            for step, its in zip(trainer.companions, others, strict=True)
        },
        gradients=dict(zip(trainer.kernels, map(math.sqrt, squares), strict=True)),
        seconds=time.perf_counter() - started,
    )
    return epoch, right


def _require_finite(values: NDArray[np.floating], number: int, method: Method) -> None:
    if not np.isfinite(values).all():
        raise GateFailed(
            f"The loss became NaN or infinite in epoch {number + 1}. Lower train.learning_rate "
            f'(it was {method.learning_rate:g}), or give hidden layers batch_norm = "before".'
        )


class _State:
    """What has happened so far, beside the trainer's own variables."""

    def __init__(self, trainer: Learner) -> None:
        self._trainer = trainer
        self.history: list[Epoch] = []
        self.kept: list[np.ndarray] = []
        self.kept_epoch = 0
        self._peak = np.zeros(1, bool)
        """Which validation images the most accurate epoch got right."""

    def record(self, epoch: Epoch, right: NDArray[np.bool_], labels: NDArray[np.int64]) -> None:
        """Keep this epoch's weights unless an earlier one was better by more than noise.

        On a small validation set, the very highest score is usually an early epoch's luck.
        """
        self.history.append(epoch)
        gains = (right.astype(int) - self._peak) / np.bincount(labels)[labels]
        if gains.sum() >= 0:
            self._peak = right
        if gains.sum() >= -2 * np.linalg.norm(gains):
            self.kept, self.kept_epoch = self._trainer.model.get_weights(), len(self.history)

    def save(self, path: Path) -> None:
        notes = json.dumps([self.kept_epoch, [asdict(epoch) for epoch in self.history]])
        arrays = [variable.numpy() for variable in self._trainer.variables]
        unfinished = path.with_suffix(".partial")
        with unfinished.open("wb") as file:
            np.savez(file, notes, self._peak, *arrays, *self.kept)
        unfinished.replace(path)

    def load(self, path: Path) -> None:
        with np.load(path) as file:
            notes, self._peak, *arrays = file.values()
        self.kept_epoch, history = json.loads(str(notes))
        self.history = [Epoch(**epoch) for epoch in history]
        variables = self._trainer.variables
        for variable, array in zip(variables, arrays, strict=False):
            variable.assign(array)
        self.kept = arrays[len(variables) :]
