"""model.keras, or a model that the user trained, to frozen.onnx."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from nearfab.core.settings.train import TrainSettings
from nearfab.runner.stage import Job, Stage
from nearfab.stages import imported, train
from nearfab.stages.accuracy_gate import record_scores
from nearfab.stages.original_gate import check_float

if TYPE_CHECKING:
    from nearfab.runner.run import Run

OUTPUT = "frozen.onnx"


def build(job: Job) -> None:
    from nearfab.core.onnx import write_onnx
    from nearfab.nn.imported import read_scaled

    run = job.run
    if run.is_imported:
        network = imported.float_network(run)
    else:
        network = read_scaled(run.path(train.OUTPUT), _settings(run), run.dataset.shape)
    write_onnx(network, job.out / OUTPUT)
    job.sections["network"] = {"weights": network.weight_count, "macs": network.macs}
    job.summary = f"{network.weight_count:,} weights, {network.macs:,} MACs"


def gate(job: Job) -> None:
    from nearfab.core.onnx.execute import onnx_outputs
    from nearfab.nn.imported import TrainedModel

    run, logits_of = job.run, partial(onnx_outputs, job.out / OUTPUT)
    if run.is_imported:
        imported.check(job, logits_of)
    else:
        model, dataset = TrainedModel(run.path(train.OUTPUT)), run.dataset
        check_float(job, model, model.scaling(_settings(run)), logits_of)
        record_scores(job, logits_of(dataset.test.images), logits_of(dataset.validation.images))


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
