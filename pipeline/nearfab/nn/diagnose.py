"""Whether a trained network underfits or overfits, and what to change."""

import math
from dataclasses import dataclass
from typing import Literal

_NOTABLE = 0.02
"""Errors and gaps below this are not worth a change of network."""


@dataclass(frozen=True)
class Diagnosis:
    verdict: Literal["underfits", "overfits", "fits"]
    train_accuracy: float
    """Of the finished model, on training images as they are."""
    validation_accuracy: float
    advice: str


def diagnose(train_accuracy: float, validation_accuracy: float, images: int) -> Diagnosis:
    """Names the larger cause of the errors on `images` validation images."""
    missed, gap = 1 - train_accuracy, train_accuracy - validation_accuracy
    noise = 2 * math.sqrt(validation_accuracy * (1 - validation_accuracy) / images)
    seen = f"{train_accuracy:.1%} on training images, {validation_accuracy:.1%} on validation"
    if gap > max(_NOTABLE, noise, missed):
        advice = (
            f"The network overfits ({seen}). Add images, raise train.weight_decay, or add dropout."
        )
        return Diagnosis("overfits", train_accuracy, validation_accuracy, advice)
    if missed > _NOTABLE:
        advice = (
            f"The network underfits ({seen}). Give it more units or layers, or raise train.epochs."
        )
        return Diagnosis("underfits", train_accuracy, validation_accuracy, advice)
    advice = f"The network fits ({seen}). A smaller one may do as well, and run faster."
    return Diagnosis("fits", train_accuracy, validation_accuracy, advice)
