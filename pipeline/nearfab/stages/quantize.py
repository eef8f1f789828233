"""frozen.onnx to quantized.onnx."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput, DoesNotFit, GateFailed
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.runner.stage import Job, Stage
from nearfab.stages.original_gate import check_end_to_end
from nearfab.stages.trained_model import trained_model

if TYPE_CHECKING:
    from nearfab.core.dataset import Split
    from nearfab.core.network import Network
    from nearfab.core.settings.quantize import QuantizeSettings
    from nearfab.core.settings.train import Method
    from nearfab.quantize.calibration_set import CalibrationSet
    from nearfab.quantize.fidelity import Logits
    from nearfab.quantize.target import Target
    from nearfab.quantize.widths import Widths
    from nearfab.runner.run import Run

OUTPUT = "quantized.onnx"
NEEDS_LABELS = "quantize.min_accuracy needs labelled data: add labels, or leave it unset."
_EXPECTED = "validation.npy"
_STATISTICS_IMAGES = 256
_FEW_ERRORS = 20
"""With fewer errors than this to begin with, counting them cannot show a small loss."""


@dataclass(frozen=True)
class _Judge:
    """The accuracy gate, which `build` consults too."""

    calibration_set: CalibrationSet
    settings: QuantizeSettings

    @property
    def min_accuracy(self) -> float:
        return self.settings.min_accuracy or 0.0

    @property
    def float_accuracy(self) -> float:
        from nearfab.core.metrics import accuracy

        return accuracy(self.calibration_set.logits, self._validation.labels)

    @property
    def allowed(self) -> float:
        """The points that may be lost."""
        if not self.calibration_set.has_labels:
            return self.settings.max_loss
        if self.float_accuracy < self.min_accuracy:
            raise GateFailed(
                f"The frozen model gets {self.float_accuracy:.2%} of the validation images, short "
                f"of quantize.min_accuracy, {self.min_accuracy:.2%}. Ask for that, train for "
                "longer or use a larger network."
            )
        return min(self.settings.max_loss, 100 * (self.float_accuracy - self.min_accuracy))

    def objection(self, network: Network) -> str:
        from nearfab.quantize.calibration import logits

        return self.objection_to(network, logits(network, self._validation.images))

    def objection_to(self, network: Network, logits: Logits) -> str:
        """Empty if `network`, which gives these validation logits, passes."""
        if self.calibration_set.has_labels:
            return self._lost_accuracy(network, logits)
        from nearfab.quantize.fidelity import relative_error

        error = relative_error(self.calibration_set.logits, logits)
        if error > (limit := math.sqrt(self.settings.drift_limit / 100)):
            return (
                f"The outputs differ from the frozen model's by {error:.1%} of their root mean "
                f"square, and the limit is {limit:.1%}. Labelled data would judge a classifier by "
                "its answers."
            )
        return ""

    @property
    def _validation(self) -> Split:
        return self.calibration_set.dataset.validation

    def _lost_accuracy(self, network: Network, logits: Logits) -> str:
        from nearfab.core.metrics import accuracy
        from nearfab.stages.gates import compare

        split, before = self._validation, self.float_accuracy
        change = compare(self.calibration_set.logits, logits, split.labels)
        after = accuracy(logits, split.labels)
        if change.exceeds(self.settings.max_loss / 100):
            return (
                f"Validation accuracy falls from {before:.2%} to {after:.2%}, by more than the "
                f"{self.settings.max_loss:g} point allowed."
            )
        if after < self.min_accuracy:
            return f"Validation accuracy is {after:.2%}, short of {self.min_accuracy:.2%}."
        limit = self.settings.drift_limit_at(error_rate=1 - before)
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
    fixed, target = fixed_widths(run, network), target_of(run)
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
    from nearfab.quantize.statistics import attempt_statistics, layer_statistics

    run, settings = job.run, job.run.settings.quantize
    judge = _judge(run)
    calibration_set, allowed = judge.calibration_set, judge.allowed
    fixed = fixed_widths(run, calibration_set.network)
    compression = Compression(
        calibration_set, settings, fixed, target_of(run), allowed, judge.objection
    )
    best = compression.run()
    write_onnx(best.network, job.out / OUTPUT)
    np.save(job.work / _EXPECTED, reference.logits(best.network, run.dataset.validation.images))

    probes = calibration_set.probes[:_STATISTICS_IMAGES]
    job.figures |= {"method": "training" if best.trained else "post-training", "drift": best.drift}
    job.detail |= {
        "layers": layer_statistics(best, compression.search.sensitivity, probes),
        "attempts": [
            attempt_statistics(each) | {"kept": each is best} for each in compression.attempts
        ],
        "advice": compression.advice(),
    }


def gate(job: Job) -> None:
    import numpy as np

    from nearfab.core import reference
    from nearfab.core.metrics import accuracy
    from nearfab.core.onnx import read_onnx
    from nearfab.quantize.fidelity import relative_error
    from nearfab.stages.gates import mismatches

    run, network = job.run, read_onnx(job.out / OUTPUT)
    validation, target, judge = run.dataset.validation, target_of(run), _judge(run)
    logits, cost = reference.logits(network, validation.images), target.cost(network)
    job.score(reference.logits(network, run.dataset.test.images))
    record_size(job, network, cost.weight_bytes)
    if judge.calibration_set.has_labels:
        job.figures["validation_accuracy"] = accuracy(logits, validation.labels)
    else:
        wanted = judge.calibration_set.logits
        job.figures["relative_error"] = relative_error(wanted, logits)
        if network.classes > 1:
            job.figures["agreement"] = accuracy(logits, wanted.argmax(axis=1))

    if wrong := mismatches(logits, np.load(job.work / _EXPECTED)):
        raise GateFailed(
            f"{OUTPUT} differs from the network that was written to it, on {wrong:,} of "
            f"{len(validation):,} validation images. Run the stage again."
        )
    if objection := judge.objection_to(network, logits):
        raise GateFailed(f"{objection} {job.detail['advice']}")
    if missed := target.missed(cost):
        raise GateFailed(f"The result, {cost}, misses {missed}. {job.detail['advice']}")
    # Freeze holds a float model to its original all but exactly, but not an int8 one.
    if run.model_file and run.model_kind in ("onnx", "tflite") and trained_model(run).is_int8:
        check_end_to_end(job, network, job.detail["advice"])


def record_size(job: Job, network: Network, weight_bytes: int) -> None:
    bits = job.figures["weight_bits"] = 8 * weight_bytes / network.weight_count
    job.sections["network"] = {
        "weights": network.weight_count,
        "macs": network.macs,
        "weight_bytes": weight_bytes,
    }
    job.summary = f"{bits:.1f} bits a weight, {weight_bytes:,} bytes; {job.figures['method']}"


def _judge(run: Run) -> _Judge:
    from nearfab.core.onnx import read_onnx
    from nearfab.quantize.calibration_set import CalibrationSet

    network, settings = read_onnx(run.path("frozen.onnx")), run.settings.quantize
    if settings.min_accuracy and not run.dataset.classes:
        raise BadInput(NEEDS_LABELS)
    calibration_set = CalibrationSet(network, run.dataset, _augmentation(run), run.seed)
    return _Judge(calibration_set, settings)


def _augmentation(run: Run) -> Method:
    """That which the model was trained with, or else what suits the data."""
    from nearfab.core.settings.train import Method
    from nearfab.nn.schedule import with_defaults

    if not run.is_imported and (record := run.record("train")) and "method" in record.detail:
        return Method(**record.detail["method"])
    method = run.settings.train if run.is_imported else run.settings.train.over(run.recipe.train)
    return with_defaults(method, run.dataset.train) if run.dataset.classes else method


def _rate(run: Run) -> float:
    """A network that was estimated for a rate must still reach it with its real widths."""
    estimated = run.settings.estimate.frames_per_second if run.model_kind == "estimate" else None
    return run.settings.firmware.frames_per_second or estimated or 0.0


def _limits(run: Run) -> FirmwareSettings:
    """The settings that shape a plan. A rate that is asked for comes before latency."""
    firmware = run.settings.firmware
    unread = dict.fromkeys(("frames_per_second", "plan", "c_images", "rtl_images"))
    goal = "rate" if firmware.frames_per_second else firmware.goal
    return firmware.model_copy(update=unread | {"goal": goal})


def target_of(run: Run) -> Target:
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


def fixed_widths(run: Run, network: Network) -> Widths:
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
