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


def quantized_form(run: Run) -> Quantizers | None:
    """How the model goes to hardware by what its file says. None leaves it to the quantizer.

    Without labels, nothing could show that quantizing an int8 model anew does no harm, so it keeps
    its integers where those fit the board and no `quantize` setting asks for something else.
    """
    if run.model_kind == "qonnx":
        return "round"
    if not run.is_imported or run.dataset.classes:
        return None
    model = trained_model(run)
    if not (model.is_int8 and model.input_range):
        return None
    keeps = not run.settings.quantize.model_dump(exclude_defaults=True)
    if keeps and (run.board.hls_only or _fits(run, network_of(run, quantizers="round"))):
        return "round"
    return None if "source" in run.settings.data.model_fields_set else "ranges"


def _fits(run: Run, network: Network) -> bool:
    from nearfab.accelerator.planner import find_plan

    try:
        find_plan(network, run.board.chip, run.settings.firmware)
    except BadInput:
        return False
    return True


def network_of(
    run: Run, settings: TrainSettings | None = None, quantizers: Quantizers = "ignore"
) -> Network:
    """The model as a function of the run's pixels, with a logit for each class if there are any."""
    from nearfab.nn.imported import with_two_logits

    model, dataset, classes = trained_model(run), run.dataset, len(run.dataset.classes)
    scaling = model.scaling(settings or run.settings.train, dataset)
    network = model.network(scaling, dataset.shape, quantizers, keeps_sigmoid=not classes)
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
