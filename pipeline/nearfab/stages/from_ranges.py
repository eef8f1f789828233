"""The quantize stage for an int8 model that came with no data, and cannot keep its integers."""

from __future__ import annotations

from dataclasses import replace

from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.runner.run import Run
from nearfab.runner.stage import Job
from nearfab.stages import quantize
from nearfab.stages.original_gate import check_end_to_end
from nearfab.stages.trained_model import network_of

_WAY_OUT = "Give a few dozen of the model's inputs with --data; they need no labels."


def check(run: Run) -> None:
    settings = run.settings.quantize
    pruned = (settings.by_layer(name, ["any"]).values() for name in ("sparsity", "prune_channels"))
    if any(map(any, pruned)) or settings.method == "training":
        raise BadInput(f"Pruning and training need data. {_WAY_OUT}")
    if settings.min_accuracy:
        raise BadInput(quantize.NEEDS_LABELS)


def build(job: Job) -> None:
    from nearfab.core.onnx import write_onnx
    from nearfab.core.onnx.ranges import split_ranges
    from nearfab.quantize.from_ranges import requantize

    run, target = job.run, quantize.target_of(job.run)
    network, ranges = split_ranges(network_of(run, quantizers="ranges"))
    fixed = quantize.fixed_widths(run, network)
    result = requantize(network, ranges, run.dataset.train.images, fixed, target)
    if missed := target.missed(cost := target.cost(result)):
        raise DoesNotFit(
            f"The result, {cost}, misses {missed}, and narrowing it takes data. {_WAY_OUT}"
        )
    write_onnx(result, job.out / quantize.OUTPUT)
    job.figures["method"] = "from the ranges in the file"


def gate(job: Job) -> None:
    from nearfab.core import reference
    from nearfab.core.integer import lower
    from nearfab.core.onnx import read_onnx

    network = read_onnx(job.out / quantize.OUTPUT)
    job.score(reference.logits(network, job.run.dataset.test.images))
    quantize.record_size(job, network, lower(network).weight_bytes)
    check_end_to_end(job, network, f"Widen any layers whose bits are fixed. Or: {_WAY_OUT}")


STAGE = replace(quantize.STAGE, check=check, build=build, gate=gate)
