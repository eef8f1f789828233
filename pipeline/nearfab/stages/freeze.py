"""model.keras, or a float model that the user trained, to frozen.onnx."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.settings.train import TrainSettings
from nearfab.runner.stage import Job, Stage
from nearfab.stages import train
from nearfab.stages.accuracy_gate import check_scaling, judge

if TYPE_CHECKING:
    from nearfab.runner.run import Run

OUTPUT = "frozen.onnx"
TOLERANCE = 2e-4
"""As a share of an image's largest logit. Float rounding stays about a hundred times below it."""
_COMPARED_IMAGES = 1_000
_COMPARED_VALUES = 1 << 22
"""Fewer images are compared when they are large."""


def build(job: Job) -> None:
    from nearfab.core.onnx import write_onnx
    from nearfab.nn.imported import read_scaled

    run, classes = job.run, len(job.run.dataset.classes)
    network = read_scaled(_source(run), _settings(run), run.dataset.shape)
    if network.classes != classes:
        raise BadInput(
            f"The model has {network.classes} outputs, but the data has {classes} classes. "
            "List a class for each output in data.classes."
        )
    write_onnx(network, job.out / OUTPUT)
    job.sections["network"] = {"weights": network.weight_count, "macs": network.macs}
    job.summary = f"{network.weight_count:,} weights, {network.macs:,} MACs"


def gate(job: Job) -> None:
    from nearfab.nn.imported import difference, onnx_outputs
    from nearfab.nn.scaling import Scaling
    from nearfab.stages.gates import check_images

    run, frozen = job.run, job.out / OUTPUT
    count = min(_COMPARED_IMAGES, _COMPARED_VALUES // math.prod(run.dataset.shape) + 1)
    images, _ = check_images(run.dataset.validation, count)
    inputs = Scaling.of(_settings(run))(images)
    error = difference(_source(run), inputs, onnx_outputs(frozen, images))
    if not error <= TOLERANCE:
        raise GateFailed(
            f"{OUTPUT} differs from {_source(run).name} by {error:.2g} of the largest logit, and "
            f"{TOLERANCE:g} is allowed. Freeze again; if it still differs, report it as a bug."
        )
    job.figures["largest_difference"] = error
    test, validation = run.dataset.test, run.dataset.validation
    logits = onnx_outputs(frozen, validation.images)
    if run.is_imported:
        check_scaling(run, logits)
    advice = "Check train.scaling, and that data.classes has the order of the model's outputs."
    judge(job, onnx_outputs(frozen, test.images), logits, advice)


def _source(run: Run) -> Path:
    return run.model_file if run.model_file and run.is_imported else run.path(train.OUTPUT)


def _settings(run: Run) -> TrainSettings:
    """A model that nearfab trained takes raw pixels, whatever scaling is set."""
    return run.settings.train if run.is_imported else TrainSettings()


def _depends(run: Run) -> object:
    source = run.digest("model" if run.is_imported else train.OUTPUT)
    return [source, _settings(run), run.digest("dataset")]


STAGE = Stage(
    name="freeze",
    outputs=(OUTPUT,),
    depends=_depends,
    build=build,
    gate=gate,
    gate_settings=("train.min_accuracy",),
    tools=("keras", "onnx", "onnxruntime"),
)
