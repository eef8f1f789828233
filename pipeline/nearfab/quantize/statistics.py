"""What quantization did to each layer, for the report."""

from dataclasses import replace
from typing import Any

import numpy as np

from nearfab.core.dataset import Images
from nearfab.core.integer import IntegerConv, lower, unit_bits
from nearfab.quantize import calibration, fidelity
from nearfab.quantize.compress import Attempt
from nearfab.quantize.sensitivity import Sensitivity, predicted_drift


def attempt_statistics(attempt: Attempt) -> dict[str, Any]:
    return {
        "trained": attempt.trained,
        "weight_bytes": attempt.cost.weight_bytes,
        "frames_per_second": attempt.cost.rate,
        "drift": attempt.drift,
        "objection": attempt.objection,
    }


def layer_statistics(
    attempt: Attempt, measured: Sensitivity, images: Images
) -> list[dict[str, Any]]:
    network, plan = attempt.network, attempt.cost.plan
    walks = (calibration.walk(each, images) for each in (network, attempt.rounded.original))
    planned = {layer.name: layer for layer in plan.layers} if plan else {}
    rows = []
    for step, (layer, maps), (_, ideal) in zip(lower(network).layers, *walks, strict=True):
        name = layer.name
        row: dict[str, Any] = {"name": name}
        row["error"] = fidelity.relative_error(ideal[name], maps[name])
        own = {tensor: bits for tensor, bits in attempt.widths.items() if tensor.layer == name}
        row["drift"] = fidelity.shown(predicted_drift(measured, own))
        if isinstance(step, IntegerConv):
            weights = step.layer.weights
            row["units"], row["weights"] = step.layer.units, weights.size
            row["weight_bits"] = step.weight_span.signed_bits
            row["weight_bytes"] = int(unit_bits(weights).sum()) * weights[..., 0].size / 8
            row["sparsity"] = float(np.mean(weights == 0))
        if grid := layer.output:
            steps = calibration.apply(replace(layer, output=None), maps) * 2.0**-grid.exponent
            row["activation_bits"] = grid.bits
            row["saturation"] = float(np.mean((steps >= grid.high + 1) | (steps < grid.low)))
        if name in planned:
            costs = ("cycles", "multipliers", "luts", "dsps", "brams")
            row |= {cost: getattr(planned[name], cost) for cost in costs}
        rows.append(row)
    return rows
