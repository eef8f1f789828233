"""frozen.onnx to quantized.onnx."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput, DoesNotFit, GateFailed
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.runner.stage import Job, Stage

if TYPE_CHECKING:
    from nearfab.core.network import Network
    from nearfab.quantize.calibration_set import CalibrationSet
    from nearfab.quantize.target import Target
    from nearfab.quantize.widths import Widths
    from nearfab.runner.run import Run

OUTPUT = "quantized.onnx"
_EXPECTED = "validation.npy"
_FIGURE_IMAGES = 256
_FEW_ERRORS = 20
"""With fewer errors than this to begin with, counting them cannot show a small loss."""
_DRIFT_TOLERANCE, _LEAST_DRIFT_LIMIT = 3.0, 0.1
"""Drift is only a forecast of loss, so the gate lets it reach a multiple of the allowed loss."""


@dataclass(frozen=True)
class _Judge:
    """The accuracy gate, which `build` consults too."""

    calibration_set: CalibrationSet
    max_loss: float
    min_accuracy: float

    @property
    def float_accuracy(self) -> float:
        from nearfab.stages.gates import accuracy

        return accuracy(self.calibration_set.logits, self.calibration_set.dataset.validation.labels)

    def objection(self, network: Network) -> str:
        from nearfab.core import reference
        from nearfab.stages.gates import accuracy, compare

        split, before = self.calibration_set.dataset.validation, self.float_accuracy
        logits = reference.logits(network, split.images)
        change = compare(self.calibration_set.logits, logits, split.labels)
        after = accuracy(logits, split.labels)
        if change.exceeds(self.max_loss / 100):
            return (
                f"Validation accuracy falls from {before:.2%} to {after:.2%}, by more than the "
                f"{self.max_loss:g} point allowed."
            )
        if after < self.min_accuracy:
            return f"Validation accuracy is {after:.2%}, short of {self.min_accuracy:.2%}."
        limit = max(self.max_loss * _DRIFT_TOLERANCE, _LEAST_DRIFT_LIMIT)
        if (1 - before) * len(split) < _FEW_ERRORS and (
            drift := self.calibration_set.drift(network)
        ) > limit:
            return (
                f"The validation split has too few errors to show a loss, but the logits drift by "
                f"{drift:.2f} point, and the limit is {limit:.2g}."
            )
        return ""


def check(run: Run) -> None:
    """Refuses a recipe that cannot reach the goals, before it is trained."""
    if run.model_kind != "recipe":
        return
    from nearfab.core.settings.quantize import MIN_BITS
    from nearfab.quantize import pruning_policy
    from nearfab.quantize.widths import tensors

    network = run.recipe.network(run.dataset.shape, len(run.dataset.classes))
    fixed, target = _fixed_widths(run, network), _target(run)
    if not target.frames_per_second and math.isinf(target.weight_bytes):
        return
    smallest = pruning_policy.smallest(network, run.settings.quantize, fixed)
    limit = target.forecast(smallest, dict.fromkeys(tensors(network), MIN_BITS) | fixed)
    if missed := target.missed(limit):
        raise DoesNotFit(
            f"The recipe cannot reach {missed}: at its narrowest and most pruned it gives {limit}. "
            "Ask for less, or leave --model out to have a network estimated."
        )


def build(job: Job) -> None:
    import numpy as np

    from nearfab.core import reference
    from nearfab.core.onnx import write_onnx
    from nearfab.quantize.compress import Compression
    from nearfab.quantize.statistics import attempt_figures, layer_figures

    run, settings = job.run, job.run.settings.quantize
    judge = _judge(run)
    calibration_set, headroom = (
        judge.calibration_set,
        100 * (judge.float_accuracy - judge.min_accuracy),
    )
    if headroom < 0:
        raise GateFailed(
            f"The frozen model gets {judge.float_accuracy:.2%} of the validation images, short of "
            f"quantize.min_accuracy, {judge.min_accuracy:.2%}. Ask for that, train for longer or "
            "use a larger network."
        )
    fixed, allowed = _fixed_widths(run, calibration_set.network), min(settings.max_loss, headroom)
    compression = Compression(
        calibration_set, settings, fixed, _target(run), allowed, judge.objection
    )
    best = compression.run()
    write_onnx(best.network, job.out / OUTPUT)
    np.save(job.work / _EXPECTED, reference.logits(best.network, run.dataset.validation.images))

    probes = calibration_set.probes[:_FIGURE_IMAGES]
    job.figures |= {"method": "training" if best.trained else "post-training", "drift": best.drift}
    job.detail |= {
        "layers": layer_figures(best, compression.search.sensitivity, probes),
        "attempts": [
            attempt_figures(each) | {"kept": each is best} for each in compression.attempts
        ],
        "advice": compression.advice(),
    }


def gate(job: Job) -> None:
    import numpy as np

    from nearfab.core import reference
    from nearfab.core.onnx import read_onnx
    from nearfab.stages.gates import accuracy, mismatches

    run, network = job.run, read_onnx(job.out / OUTPUT)
    validation, target = run.dataset.validation, _target(run)
    logits, cost = reference.logits(network, validation.images), target.cost(network)
    job.score(reference.logits(network, run.dataset.test.images))
    bits = 8 * cost.weight_bytes / network.weight_count
    job.figures |= {"validation_accuracy": accuracy(logits, validation.labels), "weight_bits": bits}
    job.sections["network"] = {
        "weights": network.weight_count,
        "macs": network.macs,
        "weight_bytes": cost.weight_bytes,
    }
    job.summary = f"{bits:.1f} bits a weight, {cost.weight_bytes:,} bytes; {job.figures['method']}"

    if wrong := mismatches(logits, np.load(job.work / _EXPECTED)):
        raise GateFailed(
            f"{OUTPUT} differs from the network that was written to it, on {wrong:,} of "
            f"{len(validation):,} validation images. Run the stage again."
        )
    if objection := _judge(run).objection(network):
        raise GateFailed(f"{objection} {job.detail['advice']}")
    if missed := target.missed(cost):
        raise GateFailed(f"The result, {cost}, misses {missed}. {job.detail['advice']}")


def _judge(run: Run) -> _Judge:
    from nearfab.core.onnx import read_onnx
    from nearfab.nn.schedule import with_defaults
    from nearfab.quantize.calibration_set import CalibrationSet

    method = run.settings.train if run.is_imported else run.settings.train.over(run.recipe.train)
    network, settings = read_onnx(run.path("frozen.onnx")), run.settings.quantize
    calibration_set = CalibrationSet(
        network, run.dataset, with_defaults(method, run.dataset.train), run.seed
    )
    return _Judge(calibration_set, settings.max_loss, settings.min_accuracy or 0.0)


def _rate(run: Run) -> float:
    """A network that was estimated for a rate must still reach it with its real widths."""
    estimated = run.settings.estimate.frames_per_second if run.model_kind == "estimate" else None
    return run.settings.firmware.frames_per_second or estimated or 0.0


def _limits(run: Run) -> FirmwareSettings:
    return run.settings.firmware.model_copy(update={"frames_per_second": None, "plan": None})


def _target(run: Run) -> Target:
    from nearfab.quantize.target import Target

    chip = None if run.board.hls_only else run.board.chip
    return Target(
        chip, _limits(run), _rate(run), run.settings.quantize.max_weight_bytes or math.inf
    )


def _recipe_widths(run: Run) -> tuple[dict[str, int], dict[str, int]]:
    if run.is_imported:
        return {}, {}
    recipe = run.recipe
    return recipe.weight_bits, recipe.activation_bits


def _fixed_widths(run: Run, network: Network) -> Widths:
    """A setting for one layer comes first, then one for all layers, then the recipe."""
    from nearfab.quantize.pruning import can_lose_channels
    from nearfab.quantize.widths import Tensor, tensors

    settings, every = run.settings.quantize, tensors(network)
    weighted = [tensor.layer for tensor in every if tensor.kind == "weight"]
    rounded = [tensor.layer for tensor in every if tensor.kind == "activation"]
    prunable = [conv.name for conv in network.convs if can_lose_channels(network, conv)]
    applies = {
        "weight_bits": weighted,
        "activation_bits": rounded,
        "sparsity": weighted,
        "prune_channels": prunable,
    }
    for setting, names in applies.items():
        for name in settings.by_layer(setting, []).keys() - names:
            raise BadInput(
                f"quantize.layers.{name}.{setting} fits no layer. Those that can take it are: "
                f"{', '.join(names) or 'none'}."
            )
    weights, activations = _recipe_widths(run)
    weights |= settings.by_layer("weight_bits", weighted)
    activations |= settings.by_layer("activation_bits", rounded)
    fixed = {Tensor(name, "weight"): bits for name, bits in weights.items()}
    fixed |= {Tensor(name, "activation"): bits for name, bits in activations.items()}
    return {tensor: bits for tensor, bits in fixed.items() if tensor in every}


STAGE = Stage(
    name="quantize",
    outputs=(OUTPUT,),
    depends=lambda run: [
        run.settings.quantize,
        run.settings.train,
        _limits(run),
        _rate(run),
        _recipe_widths(run),
        None if run.board.hls_only else run.board.chip,
        run.seed,
        run.digest("dataset"),
        run.digest("frozen.onnx"),
    ],
    build=build,
    gate=gate,
    check=check,
    tools=("tensorflow-model-optimization",),
)
