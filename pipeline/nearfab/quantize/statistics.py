"""What quantization did to each layer, for the report."""

from dataclasses import replace
from typing import Any

import numpy as np

from nearfab.core import reference
from nearfab.core.dataset import Images
from nearfab.core.integer import IntegerConv, lower, unit_bits
from nearfab.quantize import calibration
from nearfab.quantize.compress import Attempt
from nearfab.quantize.sensitivity import Sensitivity, predicted_drift


def attempt_figures(attempt: Attempt) -> dict[str, Any]:
    return {
        "trained": attempt.trained,
        "weight_bytes": attempt.cost.weight_bytes,
        "frames_per_second": attempt.cost.rate,
        "drift": attempt.drift,
        "objection": attempt.objection,
    }


def layer_figures(attempt: Attempt, measured: Sensitivity, images: Images) -> list[dict[str, Any]]:
    network, original, plan = attempt.network, attempt.original, attempt.cost.plan
    maps, ideal = reference.maps(network, images), reference.maps(original, images)
    planned = {layer.name: layer for layer in plan.layers} if plan else {}
    rows = []
    for step in lower(network).layers:
        layer, name = step.layer, step.layer.name
        noise, signal = (float(np.square(v).sum()) for v in (maps[name] - ideal[name], ideal[name]))
        row: dict[str, Any] = {"name": name, "error": (noise / (signal or 1)) ** 0.5}
        own = {tensor: bits for tensor, bits in attempt.widths.items() if tensor.layer == name}
        row["drift"] = predicted_drift(measured, own)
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
