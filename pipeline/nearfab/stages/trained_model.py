"""The model that the user gave, read for a run's data."""

from __future__ import annotations

import logging
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput

if TYPE_CHECKING:
    from nearfab.core.network import Network
    from nearfab.core.onnx.tracer import Quantizers
    from nearfab.core.settings.train import TrainSettings
    from nearfab.nn.imported import TrainedModel
    from nearfab.runner.run import Run

log = logging.getLogger(__name__)


def trained_model(run: Run) -> TrainedModel:
    assert run.model_file
    status = run.model_file.stat()
    return _opened(run.model_file, (run.model_stamp, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=1)
def _opened(path: Path, version: object) -> TrainedModel:
    """A run reads its model about ten times, and Keras takes seconds to build one."""
    from nearfab.nn.imported import TrainedModel

    return TrainedModel(path)


def keeps_integers(run: Run) -> bool:
    """Whether an int8 model goes to hardware as it is, instead of being quantized anew.

    Without labels nothing could show that a new quantization does no harm. Any `quantize` setting
    asks for one all the same.
    """
    if not run.is_imported or run.dataset.classes or run.settings.quantize.model_fields_set:
        return False
    model = trained_model(run)
    return model.is_int8 and model.input_range is not None


def network_of(
    run: Run, settings: TrainSettings | None = None, quantizers: Quantizers = "ignore"
) -> Network:
    """The model as a function of the run's pixels, with a logit for each class if there are any."""
    from nearfab.nn.imported import with_two_logits

    model, dataset, classes = trained_model(run), run.dataset, len(run.dataset.classes)
    scaling = model.scaling(settings or run.settings.train, dataset)
    network = model.network(scaling, dataset.shape, quantizers)
    if (network.classes, classes) == (1, 2):
        _say_once(
            f"{model.path.name} has one output, which is taken as a yes-or-no score: above 0, or "
            f"above 0.5 after a sigmoid, means {dataset.classes[1]!r}. For its value alone, give "
            "samples without labels."
        )
        return with_two_logits(network)
    if classes not in (0, network.classes):
        raise BadInput(
            f"The model has {network.classes} output{'s' * (network.classes > 1)}, but the data "
            f"has {classes} classes. List a class for each output in data.classes. If the outputs "
            "are not classes, give samples without labels."
        )
    return network


@lru_cache(maxsize=1)
def _say_once(message: str) -> None:
    log.warning("%s", message)
