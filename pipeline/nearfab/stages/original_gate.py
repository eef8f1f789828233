"""Holds nearfab's reading of a trained model to the model, as its own library runs it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import GateFailed
from nearfab.stages.trained_model import trained_model

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nearfab.core.dataset import Dataset, Images, Split
    from nearfab.core.network import Network
    from nearfab.nn.imported import TrainedModel
    from nearfab.nn.scaling import Scaling
    from nearfab.runner.stage import Job

    Logits = Callable[[Images], NDArray[Any]]

log = logging.getLogger(__name__)

TOLERANCE = 2e-4
"""As a share of an image's largest logit. Float rounding stays about a hundred times below it."""
_INT8_ERROR = 0.3
"""As a share of the outputs' deviation. It leaves room for the original's own rounding noise."""
_INT8_AGREEMENT = 0.9
_INT8_LOSS = 0.01
_INT8_NOISE = 2.0
"""Another 8-bit form rounds the maps as often as the original, and the weights a second time."""
_CHANGED_ANSWERS = 0.05
"""At one point of drift. Most changes cancel in the accuracy, so they grow as its square root."""
_QONNX_ERROR = 0.1
_QONNX_AGREEMENT = 0.95
_QONNX_IMAGES = 48
"""qonnx's executor is slow."""
_COMPARED_IMAGES = 1_000
_COMPARED_VALUES = 1 << 22
"""Fewer images are compared when they are large."""
_BUG = "If train.scaling is right, please report it as a bug."


def compared_split(dataset: Dataset, most: int = _COMPARED_IMAGES) -> Split:
    """Validation images, and training images where those are few."""
    import numpy as np

    from nearfab.core.dataset import Split

    count = min(most, _COMPARED_VALUES // math.prod(dataset.shape) + 1)
    held, train = dataset.validation, dataset.train
    more = max(count - len(held), 0)
    return Split(
        np.concatenate([held.images[:count], train.images[:more]]),
        np.concatenate([held.labels[:count], train.labels[:more]]),
    )


def check_float(job: Job, model: TrainedModel, scaling: Scaling, logits_of: Logits) -> None:
    import numpy as np

    from nearfab.nn.imported import difference
    from nearfab.stages.gates import extreme_images

    dataset = job.run.dataset
    images = np.concatenate([compared_split(dataset).images, extreme_images(dataset.shape)])
    logits = logits_of(images)
    outputs = model.outputs(scaling(images), logits)
    assert outputs is not None
    error = float(difference(logits, outputs).max())
    if not error <= TOLERANCE:
        raise GateFailed(
            f"The frozen network differs from {model.path.name} by {error:.2g} of the largest "
            f"logit, and {TOLERANCE:g} is allowed. Freeze again; if it still differs, report it "
            "as a bug."
        )
    job.figures["largest_difference"] = error
    _note_ending(job, logits, outputs)


def relative_error(logits: NDArray[Any], outputs: NDArray[Any]) -> float:
    """The root mean square of the difference, as a share of the outputs' standard deviation."""
    import numpy as np

    from nearfab.core.endings import ENDINGS, nearest_ending
    from nearfab.nn.imported import comparable

    logits = comparable(logits, outputs)
    if logits.shape != outputs.shape:
        return math.inf
    ended = ENDINGS[nearest_ending(logits, outputs)](logits)
    return float(np.sqrt(np.mean((ended - outputs) ** 2)) / (outputs.std() or 1))


def check_quantized(job: Job, model: TrainedModel, scaling: Scaling, logits_of: Logits) -> None:
    """For an int8 or a QONNX model, which nearfab follows closely but not to the last bit."""

    from nearfab.stages.gates import compare

    dataset, name = job.run.dataset, model.path.name
    split = compared_split(dataset, _QONNX_IMAGES if model.is_qonnx else _COMPARED_IMAGES)
    logits = logits_of(split.images)
    outputs = model.outputs(scaling(split.images), logits)
    if outputs is None:
        return
    error, allowed = (
        relative_error(logits, outputs),
        _QONNX_ERROR if model.is_qonnx else _INT8_ERROR,
    )
    figures = job.figures["original"] = {"images": len(split), "relative_error": error}
    if not error <= allowed:
        raise GateFailed(
            f"The network's outputs differ from those of {name} by {error:.0%} of their deviation, "
            f"and {allowed:.0%} is allowed. {_BUG}"
        )
    _note_ending(job, logits, outputs)
    if not dataset.classes:
        return
    scores = _scores(logits, outputs)
    agreement = figures["agreement"] = float(_agrees(logits, scores).mean())
    least = _QONNX_AGREEMENT if model.is_qonnx else _INT8_AGREEMENT
    comparison = compare(scores, logits, split.labels)
    if agreement < least or comparison.exceeds(_INT8_LOSS):
        raise GateFailed(
            f"The network gives the answer of {name} on {agreement:.1%} of {len(split):,} images "
            f"({least:.0%} is needed), and loses {comparison.lost - comparison.gained} right "
            f"answers to it. {_BUG}"
        )


def check_end_to_end(job: Job, network: Network, advice: str) -> None:
    """Holds a network that was quantized anew to the int8 file that it came from.

    The original's own rounding sets it apart from any other form of the model. The frozen network,
    which has the same weights and rounds nothing, shows how far.
    """
    import numpy as np

    from nearfab.core import reference
    from nearfab.core.onnx import read_onnx
    from nearfab.stages.gates import Comparison, compare

    run, settings, model = job.run, job.run.settings.quantize, trained_model(job.run)
    split, name = compared_split(run.dataset), model.path.name
    logits = reference.logits(network, split.images)
    frozen = reference.logits(read_onnx(run.path("frozen.onnx")), split.images)
    outputs = model.outputs(model.scaling(run.settings.train, run.dataset)(split.images), frozen)
    assert outputs is not None
    error, own = relative_error(logits, outputs), relative_error(frozen, outputs)
    figures = job.figures["original"] = {"images": len(split), "relative_error": error}
    if not run.dataset.classes:
        allowed = math.hypot(_INT8_NOISE * own, math.sqrt(settings.drift_limit / 100))
        if not error <= allowed:
            raise GateFailed(
                f"The outputs differ from those of {name} by {error:.1%} of their deviation. Its "
                f"own rounding accounts for {own:.1%}, and {allowed:.1%} is allowed. {advice}"
            )
        return
    scores = _scores(frozen, outputs)
    agrees, agreed = _agrees(logits, scores), _agrees(frozen, scores)
    figures["agreement"] = float(agrees.mean())
    answers = Comparison(len(split), int(np.sum(agreed & ~agrees)), int(np.sum(agrees & ~agreed)))
    right = compare(scores, logits, split.labels)
    changed = _CHANGED_ANSWERS * math.sqrt(settings.drift_limit)
    if answers.exceeds(changed) or right.exceeds(_INT8_LOSS + settings.max_loss / 100):
        raise GateFailed(
            f"The network gives the answer of {name} on {agrees.mean():.1%} of {len(split):,} "
            f"images, where the frozen one does on {agreed.mean():.1%}, and loses "
            f"{max(right.lost - right.gained, 0)} right answers to it. {advice}"
        )


def _agrees(logits: NDArray[Any], scores: NDArray[Any]) -> NDArray[Any]:
    """The original's scores are coarse, so several may tie for the largest."""
    return scores[range(len(scores)), logits.argmax(axis=1)] == scores.max(axis=1)


def _note_ending(job: Job, logits: NDArray[Any], outputs: NDArray[Any]) -> None:
    """Where the outputs are values and not classes, a dropped softmax or sigmoid matters."""
    from nearfab.core.endings import nearest_ending

    if not job.run.dataset.classes and (ending := nearest_ending(logits, outputs)) != "none":
        job.figures["dropped_ending"] = ending
        log.warning(
            "The core gives the values ahead of the model's last %s: apply it to them.", ending
        )


def _scores(logits: NDArray[Any], outputs: NDArray[Any]) -> NDArray[Any]:
    """The original's outputs, with one for each class also where it has a lone score."""
    import numpy as np

    from nearfab.core.endings import ENDINGS, nearest_ending

    if outputs.shape[1] > 1:
        return outputs
    even = ENDINGS[nearest_ending(logits[:, 1:], outputs)](np.zeros_like(outputs))
    return np.concatenate([even, outputs], axis=1)
