"""What each tensor's width costs in accuracy, for all tensors in one backward pass.

A small error in a map moves the logits by its product with their gradient. So each tensor is
rounded alone, and its real error is weighed by the gradient of a direction in the logits.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from nearfab.core import reference
from nearfab.core.network import LINEAR, Conv, Layer, Network
from nearfab.core.progress import task
from nearfab.core.reference import Maps
from nearfab.core.settings.quantize import MAX_BITS, MIN_BITS
from nearfab.quantize import calibration, gradients
from nearfab.quantize.calibration_set import CalibrationSet
from nearfab.quantize.channels import scale_group, takes_any_gains
from nearfab.quantize.rounding import round_weights, trial_steps, weight_format
from nearfab.quantize.tables import told_apart
from nearfab.quantize.widths import Tensor, Widths, tensors

Sensitivity = dict[Tensor, dict[int, float]]
"""The drift that each width of a tensor causes while all others stay float."""

_Trial = Callable[[dict[str, Maps], Maps], float]
"""From a batch's maps and the gradient at a tensor: the summed drift of one way to round it."""

_WEIGHT_BITS, _ACTIVATION_BITS = (3, 5), (3, 5, 8)
"""The widths that are measured. Each further bit quarters the squared error, and so the drift,
except that a wide map spends some of its bits on a longer range."""
_DIRECTIONS = 512
_BATCH_VALUES = 1 << 22
_SAMPLED_WEIGHTS, _SAMPLED_UNITS = 1 << 15, 32
"""In a large layer, some of the units stand for all."""


def predicted_drift(sensitivity: Sensitivity, widths: Widths) -> float:
    """Rounding errors are independent, so their effects add."""
    return sum(sensitivity[tensor][bits] for tensor, bits in widths.items())


def measure(network: Network, calibration_set: CalibrationSet, narrow: bool) -> Sensitivity:
    trials: dict[Tensor, dict[int, _Trial]] = {tensor: {} for tensor in tensors(network)}
    with task("Measuring sensitivity", len(network.layers)) as advance:
        for layer, maps in calibration.walk(network, calibration_set.images):
            if isinstance(layer, Conv):
                free = takes_any_gains(network, layer)
                trials[Tensor(layer.name, "weight")] = _weight_trials(layer, maps, free, narrow)
            if (tensor := Tensor(layer.name, "activation")) in trials:
                trials[tensor] = _activation_trials(network, layer, maps)
            advance()

    count = calibration.affordable_images(network, _DIRECTIONS)
    drifts = {tensor: dict.fromkeys(each, 0.0) for tensor, each in trials.items()}
    for maps, directions in _batches(network, calibration_set, count):
        for layer, at_output, at_total in gradients.backward(network, maps, directions):
            for tensor, gradient in (
                (Tensor(layer.name, "weight"), at_total),
                (Tensor(layer.name, "activation"), at_output),
            ):
                for bits, trial in trials.get(tensor, {}).items():
                    drifts[tensor][bits] += trial(maps, gradient) / count
    return {tensor: _curve(each) for tensor, each in drifts.items()}


def _batches(
    network: Network, calibration_set: CalibrationSet, count: int
) -> Iterator[tuple[dict[str, Maps], Maps]]:
    rng = np.random.default_rng(calibration_set.seed)
    chosen, directions = calibration_set.fidelity.directions(
        calibration_set.probe_logits, count, rng
    )
    size = max(_BATCH_VALUES // sum(map(math.prod, network.shapes.values())), 1)
    for start in range(0, count, size):
        maps: dict[str, Maps] = {}
        for _, live in calibration.walk(network, calibration_set.probes[chosen[start:][:size]]):
            maps |= live
        yield maps, directions[start:][:size]


def _weight_trials(
    conv: Conv, maps: dict[str, Maps], free: bool, narrow: bool
) -> dict[int, _Trial]:
    count = max(_SAMPLED_WEIGHTS * conv.units // conv.weights.size, _SAMPLED_UNITS)
    units: slice = slice(None, None, max(conv.units // count, 1) if conv.groups == 1 else 1)
    sample = replace(conv, weights=conv.weights[..., units], bias=conv.bias[units])
    patches = calibration.patches(conv, maps[conv.inputs[0]])

    def trial(bits: int) -> _Trial:
        grid = weight_format(bits, narrow)
        steps = trial_steps(sample, grid, powers_of_two=not free)
        rounded = round_weights(sample, grid, steps, patches, patches).applied_to(sample)
        error = replace(
            sample,
            weights=rounded.weights - sample.weights,
            bias=rounded.bias - sample.bias,
            activation=LINEAR,
        )
        share = sample.units / conv.units
        return lambda maps, at: _drift(calibration.apply(error, maps), at[..., units]) / share

    return {bits: trial(bits) for bits in _WEIGHT_BITS}


def _activation_trials(network: Network, layer: Layer, maps: dict[str, Maps]) -> dict[int, _Trial]:
    name, free = layer.name, scale_group(network, layer) is not None
    values = told_apart(network, layer, calibration.some_values(maps[name]))

    def trial(bits: int) -> _Trial:
        fits = {
            gain: calibration.fit_format(values * gain, bits, signed=bool(values.min() < 0))
            for gain in ((1.0, math.sqrt(2)) if free else (1.0,))
        }
        gain = min(fits, key=lambda gain: fits[gain][1] / gain**2)
        grid = replace(fits[gain][0], rounding="even")

        def drift(maps: dict[str, Maps], gradient: Maps) -> float:
            scaled = maps[name] * gain
            return _drift(reference.round_to(grid, scaled) - scaled, gradient) / gain**2

        return drift

    return {bits: trial(bits) for bits in _ACTIVATION_BITS}


def _drift(error: Maps, gradient: Maps) -> float:
    """Channels err independently, so each is squared alone, which gives a steadier estimate."""
    return float(np.square(np.einsum("nrck,nrck->nk", error, gradient)).sum())


def _curve(measured: dict[int, float]) -> dict[int, float]:
    """The drift at every width, from that at a few."""
    knots: dict[int, float] = {}
    for bits in sorted(measured, reverse=True):
        # One lucky rounding must not make a narrower width look as good as a wider one.
        least = (drift * 2.5 ** (wider - bits) for wider, drift in knots.items())
        knots[bits] = max(measured[bits], 1e-11, *least)
    narrowest, widest = min(knots), max(knots)
    knots[MIN_BITS] = knots[narrowest] * 4.5 ** (narrowest - MIN_BITS)
    knots[MAX_BITS] = knots[widest] / 4 ** (MAX_BITS - widest)
    every, known = range(MIN_BITS, MAX_BITS + 1), sorted(knots)
    curve = np.exp(np.interp(every, known, np.log([knots[bits] for bits in known])))
    return dict(zip(every, curve.tolist(), strict=True))
