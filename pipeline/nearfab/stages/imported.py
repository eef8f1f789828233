"""Models that the user brings, and the steps that take them in."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput
from nearfab.runner.run import ARCHITECTURE, Run
from nearfab.runner.stage import Job, Stage
from nearfab.stages.accuracy_gate import check_scaling, judge

if TYPE_CHECKING:
    from nearfab.core.network import Network, Shape


def signature(run: Run) -> tuple[Shape | None, int | None]:
    """A trained model's images and number of logits, as far as it says without seeing the data."""
    try:
        network = read_model(run, None)
    except BadInput:  # If more than the shape is amiss, the next reading will say so.
        return None, None
    is_flat = sum(size > 1 for size in network.input_shape) < 2
    return None if is_flat else network.input_shape, network.classes


def read_model(run: Run, shape: Shape | None) -> Network:
    """The model that the user trained, float or quantized, as a function of raw pixels."""
    from nearfab.nn.imported import read_scaled

    assert run.model_file
    return read_scaled(run.model_file, run.settings.train, shape)


def _copy_recipe(job: Job) -> None:
    assert job.run.model_file
    shutil.copyfile(job.run.model_file, job.out / ARCHITECTURE)


def _take_qonnx(job: Job) -> None:
    from nearfab.core.onnx import write_onnx

    write_onnx(read_model(job.run, job.run.dataset.shape), job.out / "quantized.onnx")


def _score_qonnx(job: Job) -> None:
    from nearfab.core import integer, reference
    from nearfab.core.onnx import read_onnx

    dataset = job.run.dataset
    network = read_onnx(job.out / "quantized.onnx", dataset.shape)
    if network.classes != len(dataset.classes):
        raise BadInput(
            f"The model has {network.classes} outputs, but the data has {len(dataset.classes)} "
            "classes. List a class for each output in data.classes."
        )
    test, validation = (
        reference.logits(network, s.images) for s in (dataset.test, dataset.validation)
    )
    check_scaling(job.run, validation)
    judge(job, test, validation, "Check train.scaling, and the order of data.classes.")
    size = integer.lower(network).weight_bytes
    job.sections["network"] = {
        "weights": network.weight_count,
        "macs": network.macs,
        "weight_bytes": size,
    }
    job.summary = f"taken as quantized; {size:,} bytes of weights"


RECIPE = Stage(
    name="recipe",
    outputs=(ARCHITECTURE,),
    depends=lambda run: run.model_file,
    build=_copy_recipe,
    gate=lambda job: None,
    prepares=True,
)
"""Stands in for estimate, so that every trained run has an architecture.toml to edit."""

QONNX = Stage(
    name="quantize",
    outputs=("quantized.onnx",),
    depends=lambda run: [run.digest("model"), run.settings.train, run.digest("dataset")],
    build=_take_qonnx,
    gate=_score_qonnx,
    gate_settings=("train.min_accuracy",),
)
