"""Training defaults that follow the data, and the learning rate's curve."""

import math

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Split
from nearfab.core.duplicates import distinct_count
from nearfab.core.settings.train import Method
from nearfab.nn.augmentation import Trial, choose_augmentation

_RATES = {"muon": (0.2, 0.12), "adamw": (0.1, 0.1), "sgd": (0.05, 0.05)}
"""With plenty of images, and with few."""
_DECAYS = {"muon": (0.006, 0.02), "adamw": (0.006, 0.02), "sgd": (5e-4, 5e-4)}
_UNNORMALISED_RATES = {"muon": 0.05, "adamw": 0.04, "sgd": 0.02}
"""Larger steps kill units that no batch norm follows."""
_FINE_TUNING_RATES = {"muon": 0.1, "adamw": 0.1, "sgd": 0.002}
_WARM_UP = 0.05


def with_defaults(method: Method, train: Split, normalised: bool = True) -> Method:
    """`method` with every setting filled in. `normalised`: each hidden layer has a batch norm."""
    return plan_method(method, train, normalised)[0]


def plan_method(method: Method, train: Split, normalised: bool) -> tuple[Method, list[Trial]]:
    """The same, with the evidence for the augmentation."""
    images = len(train)
    optimizer = method.optimizer or "muon"
    # The fewer the images, the more of the variety has to be made up. Near-duplicates add none.
    scarcity = float(np.interp(math.log(distinct_count(train)), np.log([5_000, 40_000]), [1, 0]))

    def between(plenty: float, few: float) -> float:
        return round(plenty + (few - plenty) * scarcity, 4)

    method, trials = choose_augmentation(method, train, scarcity)
    defaults = Method(
        epochs=usual_epochs(images),
        batch_size=32 if images < 1_000 else 64 if images < 100_000 else 128,
        optimizer=optimizer,
        learning_rate=between(*_RATES[optimizer]) if normalised else _UNNORMALISED_RATES[optimizer],
        weight_decay=between(*_DECAYS[optimizer]),
        loss="softmax",
        label_smoothing=0.0,
        balance=0.5,
        fine_tune=1,
        colour_noise=0.0,
        deep_supervision=False,
        alpha=0.1,
        alpha_decay=True,
        gamma=0.0,
    )
    return method.over(defaults), trials


def fine_tuning(method: Method, images: int) -> Method:
    """`method` over the defaults that differ for a pretrained start."""
    defaults = Method(
        epochs=min(max(round(270 / math.sqrt(images)), 3), 30),
        batch_size=32,
        learning_rate=_FINE_TUNING_RATES[method.optimizer or "muon"],
        label_smoothing=0.1,
    )
    return method.over(defaults)


def usual_epochs(images: int) -> int:
    return min(max(round(3_500 / math.sqrt(images)), 3), 200)


def rate_curve(steps: int) -> NDArray[np.float32]:
    """Each step's share of the peak learning rate: a short rise, then a straight fall to zero."""
    progress = (np.arange(steps) + 0.5) / steps
    return np.interp(progress, [0, _WARM_UP, 1], [0, 1, 0]).astype(np.float32)
