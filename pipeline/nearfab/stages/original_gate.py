"""Holds nearfab's reading of a trained model to the model, as its own library runs it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import GateFailed

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nearfab.core.dataset import Dataset, Images, Split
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
    import numpy as np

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
    # The original's outputs are coarse, so several may tie for the largest.
    agreement = figures["agreement"] = float(
        np.mean(scores[np.arange(len(scores)), logits.argmax(axis=1)] == scores.max(axis=1))
    )
    least = _QONNX_AGREEMENT if model.is_qonnx else _INT8_AGREEMENT
    comparison = compare(scores, logits, split.labels)
    if agreement < least or comparison.exceeds(_INT8_LOSS):
        raise GateFailed(
            f"The network gives the answer of {name} on {agreement:.1%} of {len(split):,} images "
            f"({least:.0%} is needed), and loses {comparison.lost - comparison.gained} right "
            f"answers to it. {_BUG}"
        )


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
