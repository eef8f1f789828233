"""What each tensor's width costs in accuracy, measured one tensor at a time."""

import math
from dataclasses import replace

import numpy as np

from nearfab.core import reference
from nearfab.core.network import Network
from nearfab.core.progress import task
from nearfab.core.reference import Maps
from nearfab.core.settings.quantize import MAX_BITS, MIN_BITS
from nearfab.quantize import calibration
from nearfab.quantize.calibration_set import CalibrationSet
from nearfab.quantize.channels import readers
from nearfab.quantize.fidelity import drift
from nearfab.quantize.posttraining import weight_format
from nearfab.quantize.rounding import round_weights, trial_steps
from nearfab.quantize.widths import Tensor, Widths, tensors

Sensitivity = dict[Tensor, dict[int, float]]
"""The drift that each width of a tensor causes while all others stay float."""

_NARROW, _WIDE = 3, 5
"""The widths that are measured. Each further bit quarters the squared error, and so the drift."""
_PROBE_MACS = 2e10


def predicted_drift(sensitivity: Sensitivity, widths: Widths) -> float:
    """Rounding errors are independent, so their effects add."""
    return sum(sensitivity[tensor][bits] for tensor, bits in widths.items())


def measure(network: Network, calibration_set: CalibrationSet, narrow: bool) -> Sensitivity:
    every = tensors(network)
    probes = calibration_set.probes[: max(int(_PROBE_MACS / (network.macs * len(every))), 64)]
    fitted, maps = reference.maps(network, calibration_set.images), reference.maps(network, probes)
    last = network.layers[-1].name
    layers = {layer.name: layer for layer in network.layers}
    convs = {conv.name: conv for conv in network.convs}

    def rounded_weights(name: str, bits: int) -> Maps:
        conv, grid = convs[name], weight_format(bits, narrow)
        patches = calibration.patches(conv, fitted[conv.inputs[0]])
        steps = trial_steps(conv, grid, powers_of_two=not readers(network, conv))
        rounded = round_weights(conv, grid, steps, patches, patches)
        return calibration.apply(rounded.applied_to(conv), maps)

    def rounded_outputs(name: str, bits: int) -> Maps:
        values = calibration.some_values(fitted[name])
        free = name in convs and readers(network, layers[name])
        fits = {
            gain: calibration.fit_format(values * gain, bits, signed=bool(values.min() < 0))
            for gain in ((1.0, math.sqrt(2)) if free else (1.0,))
        }
        gain = min(fits, key=lambda gain: fits[gain][1] / gain**2)
        return reference.round_to(replace(fits[gain][0], rounding="even"), maps[name] * gain) / gain

    def drift_at(tensor: Tensor, bits: int) -> float:
        rounded = rounded_weights if tensor.kind == "weight" else rounded_outputs
        changed = {tensor.layer: rounded(tensor.layer, bits)}
        for layer in network.layers:
            if not changed.keys().isdisjoint(layer.inputs):
                changed[layer.name] = calibration.apply(layer, maps | changed)
        before, after = (each[last].reshape(len(probes), -1) for each in (maps, maps | changed))
        return drift(
            before.astype(np.float64), after.astype(np.float64), calibration_set.temperature
        )

    found = {}
    with task("Measuring sensitivity", len(every)) as advance:
        for tensor in every:
            found[tensor] = _curve(drift_at(tensor, _NARROW), drift_at(tensor, _WIDE))
            advance()
    return found


def _curve(at_narrow: float, at_wide: float) -> dict[int, float]:
    at_wide = max(at_wide, 1e-9)
    # One lucky rounding must not make a narrower width look as good as a wider one.
    at_narrow = max(at_narrow, at_wide * 2.5 ** (_WIDE - _NARROW))
    bits = range(MIN_BITS, MAX_BITS + 1)
    knots = {
        MIN_BITS: at_narrow * 4.5 ** (_NARROW - MIN_BITS),
        _NARROW: at_narrow,
        _WIDE: at_wide,
        MAX_BITS: at_wide / 4 ** (MAX_BITS - _WIDE),
    }
    curve = np.exp(np.interp(bits, list(knots), np.log(list(knots.values()))))
    return dict(zip(bits, curve.tolist(), strict=True))
