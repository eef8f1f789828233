"""How long training will take, from a few steps that are timed and then undone."""

import time

import numpy as np

from nearfab.nn.feed import Feeder
from nearfab.nn.learner import Learner

_TIMED_SECONDS = 0.1
_INFERENCE_SHARE = 1 / 3
"""Of the work of a step: the backward pass is about twice the forward one."""


def epoch_seconds(trainer: Learner, feeder: Feeder, validation_images: int) -> float:
    before = [np.array(variable.numpy()) for variable in trainer.variables]
    images, labels = next(feeder.chunks(0))

    def timed(steps: int) -> float:
        started = time.perf_counter()
        trainer.steps(images[:steps], labels[:steps], np.zeros(steps, np.float32), 0)
        return (time.perf_counter() - started) / steps

    timed(1)  # The first step compiles.
    step = timed(1)
    if (steps := min(int(_TIMED_SECONDS / step), len(labels))) > 1:
        step = timed(steps)
    for variable, value in zip(trainer.variables, before, strict=True):
        variable.assign(value)
    return step * (feeder.steps + _INFERENCE_SHARE * validation_images / feeder.batch_size)


def in_words(seconds: float) -> str:
    if seconds < 10:
        return "a few seconds"
    if seconds < 95:
        return f"about {round(seconds, -1):.0f} seconds"
    if seconds < 95 * 60:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:,.0f} hours"
