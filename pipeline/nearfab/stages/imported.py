"""Models that the user brings, and the steps that take them in."""

from __future__ import annotations

import shutil
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from nearfab.runner.run import ARCHITECTURE, Run
from nearfab.runner.stage import Job, Stage
from nearfab.stages.accuracy_gate import check_scaling, judge
from nearfab.stages.original_gate import (
    check_float,
    check_quantized,
    compared_split,
    relative_error,
)
from nearfab.stages.trained_model import network_of, quantized_form, trained_model

if TYPE_CHECKING:
    from nearfab.core.network import Network, Shape
    from nearfab.stages.original_gate import Logits

_METHOD = "taken as quantized"
_CLIPPING_IMAGES = 64
_ROUNDING_NOISE = 0.1
"""A relative error that the original's own rounding explains."""
_CLIPPING_GAIN = 0.7
"""Limits cost hardware and hinder the quantizer, so they must cut the error to this share."""


def read_model(run: Run, shape: Shape) -> Network:
    """The model that the user trained, as the hardware will be asked to take it."""
    model = trained_model(run)
    scaling = model.scaling(run.settings.train, run.dataset)
    return model.network(scaling, shape, "round" if quantized_form(run) == "round" else "ignore")


def float_network(run: Run) -> Network:
    """For an int8 model, with the limits of its tensors only if it leans on them."""
    from nearfab.core import reference

    model, plain = trained_model(run), network_of(run)
    if not model.is_int8:
        return plain
    images = compared_split(run.dataset, _CLIPPING_IMAGES).images
    logits = reference.logits(plain, images)
    outputs = model.outputs(model.scaling(run.settings.train, run.dataset)(images), logits)
    assert outputs is not None
    if (error := relative_error(logits, outputs)) < _ROUNDING_NOISE:
        return plain
    clipped = network_of(run, quantizers="clip")
    gains = relative_error(reference.logits(clipped, images), outputs) < _CLIPPING_GAIN * error
    return clipped if gains else plain


def check(job: Job, logits_of: Logits) -> None:
    """The gate for a network that stands for the user's model."""
    run, dataset, model = job.run, job.run.dataset, trained_model(job.run)
    scaling = model.scaling(run.settings.train, dataset)
    if not (model.is_int8 or model.is_qonnx):
        check_float(job, model, scaling, logits_of)
    validation = logits_of(dataset.validation.images)
    if dataset.classes:  # First, since rounding noise rules a model that is fed the wrong scale.
        check_scaling(run, validation)
    if model.is_int8 or model.is_qonnx:
        check_quantized(job, model, scaling, logits_of)
    test = logits_of(dataset.test.images)
    if dataset.classes:
        judge(job, test, validation, "Check train.scaling.")
    else:
        job.score(test)


def _copy_recipe(job: Job) -> None:
    assert job.run.model_file
    shutil.copyfile(job.run.model_file, job.out / ARCHITECTURE)


def _take_quantized(job: Job) -> None:
    from nearfab.core.onnx import write_onnx

    write_onnx(network_of(job.run, quantizers="round"), job.out / "quantized.onnx")
    job.figures["method"] = _METHOD


def _check_quantized(job: Job) -> None:
    from nearfab.core import integer, reference
    from nearfab.core.onnx import read_onnx

    network = read_onnx(job.out / "quantized.onnx", job.run.dataset.shape)
    check(job, partial(reference.logits, network))
    size = integer.lower(network).weight_bytes
    job.sections["network"] = {
        "weights": network.weight_count,
        "macs": network.macs,
        "weight_bytes": size,
    }
    job.summary = f"{_METHOD}; {size:,} bytes of weights"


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
    build=_take_quantized,
    gate=_check_quantized,
    gate_settings=("train.min_accuracy",),
)


def quantize_stage(run: Run, usual: Stage) -> Stage:
    """The stage that gives quantized.onnx. For an int8 model, only the data can settle which."""
    if run.model_kind == "qonnx":
        return QONNX

    @cache  # Choosing takes a plan.
    def chosen() -> Stage:
        from nearfab.stages import from_ranges

        return {"round": QONNX, "ranges": from_ranges.STAGE}.get(quantized_form(run) or "", usual)

    return replace(
        usual,
        check=lambda run: chosen().check(run),
        build=lambda job: chosen().build(job),
        gate=lambda job: chosen().gate(job),
    )
