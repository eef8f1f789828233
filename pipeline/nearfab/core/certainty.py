"""The one rule for "sure", and the probability of an answer (docs/answers.md).

Deployment bundles carry this module, so it needs nothing but NumPy.
"""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput

CERTAINTY_FILE = "certainty.json"
NOT_SURE = "not sure"
FAR_PIXELS = 4
FAR_WEIGHT, NEAR_WEIGHT = 3, 4
_BATCH_PIXELS = 1 << 22


class Answers(NamedTuple):
    """Each has one entry for each image."""

    classes: NDArray[np.intp]
    probabilities: NDArray[np.float64]
    sure: NDArray[np.bool_]


class IntegerThresholds(NamedTuple):
    margin: int
    logit: int
    least_structure: int
    most_structure: int
    refused_structure: int


@dataclass(frozen=True, kw_only=True)
class Certainty:
    """An answer is sure if it meets every limit. None is no limit; the defaults are uncalibrated.

    Logits and margins are real values.
    """

    temperature: float = 1
    """Divides the logits before the softmax."""
    least_margin: float | None = None
    """By how much the largest logit must lead the second."""
    least_logit: float | None = None
    least_structure: int | None = None
    most_structure: int | None = None
    refused_structure: int | None = None
    """0, a blank frame's, where that lies between the limits."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
                raise ValueError(f"{name} must be a number, not {value!r}")
        if not self.temperature or self.temperature < 0:
            raise ValueError("temperature must be above 0")

    def answers(self, images: NDArray[Any], logits: NDArray[Any]) -> Answers:
        """`images` are the raw pixels that gave `logits`."""
        logits = np.asarray(logits, np.float64)
        is_familiar = self.admits(structure(images))
        sure = is_familiar & _within(margins(logits), self.least_margin)
        sure &= _within(logits.max(axis=1), self.least_logit)
        # The logits of a frame that is unlike the data say nothing.
        chances = np.exp(log_softmax(logits / self.temperature).max(axis=1))
        chances[~is_familiar] = 1 / max(logits.shape[1], 2)
        return Answers(logits.argmax(axis=1), chances, sure)

    def admits(self, structures: NDArray[np.int64]) -> NDArray[np.bool_]:
        within = _within(structures, self.least_structure, self.most_structure)
        return within & (structures != self.refused_structure)

    def in_integers(self, logit_exponent: int, logit_bits: int, pixels: int) -> IntegerThresholds:
        """The same rule for a device's logits. Each limit is clipped to what can occur."""
        top, span = 2 ** (logit_bits - 1), most_structure(pixels)

        def steps(limit: float | None, low: int, high: int) -> int:
            wanted = low if limit is None else math.ceil(math.ldexp(limit, -logit_exponent))
            return min(max(wanted, low), high)

        return IntegerThresholds(
            steps(self.least_margin, 0, 2 * top - 1),
            steps(self.least_logit, -top, top - 1),
            -span if self.least_structure is None else self.least_structure,
            span if self.most_structure is None else self.most_structure,
            span if self.refused_structure is None else self.refused_structure,
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            return cls(**json.loads(Path(path).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(f"Cannot read {path}: {error}") from None


def structure(images: NDArray[Any]) -> NDArray[np.int64]:
    """Above 0 for a picture of something, 0 for a blank frame, and below 0 for noise.

    In a picture, pixels that are some way apart differ by more than neighbours do. In noise of
    any strength they differ alike. It reads the middle channel, as one line in raster order.
    """
    images = np.asarray(images)
    channel = images if images.ndim == 3 else images[..., images.shape[3] // 2]
    pixels = math.prod(channel.shape[1:])
    found, step = np.zeros(len(images), np.int64), max(_BATCH_PIXELS // pixels, 1)
    for start in range(0, len(images), step):
        lines = channel[start : start + step].reshape(-1, pixels).astype(np.int16)
        far, near = (_rises(lines, apart) for apart in (FAR_PIXELS, 1))
        found[start : start + step] = FAR_WEIGHT * far - NEAR_WEIGHT * near
    return found


def most_structure(pixels: int) -> int:
    """Every frame's structure is nearer to 0 than this."""
    return NEAR_WEIGHT * 255 * pixels


def margins(logits: NDArray[Any]) -> NDArray[np.float64]:
    """A lone logit has no rival."""
    if logits.shape[1] < 2:
        return np.full(len(logits), np.inf)
    second, best = np.partition(logits, -2, axis=1)[:, -2:].T
    return best - second


def log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _rises(lines: NDArray[np.int16], apart: int) -> NDArray[np.int64]:
    """Falls add up to nearly the same, so hardware need not take absolute values."""
    return np.maximum(lines[:, apart:] - lines[:, :-apart], 0).sum(axis=1, dtype=np.int64)


def _within(
    values: NDArray[Any], least: float | None, most: float | None = None
) -> NDArray[np.bool_]:
    low, high = -np.inf if least is None else least, np.inf if most is None else most
    return (low <= values) & (values <= high)
