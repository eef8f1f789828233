"""What each channel of a float network can reach, whatever the image."""

from typing import assert_never

import numpy as np

from nearfab.core.network import (
    INPUT,
    PIXELS,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    Table,
    window_of,
)
from nearfab.core.onnx.ranges import Ranges
from nearfab.quantize.channels import Reals, by_weight

Bounds = dict[str, Reals]
"""For each map, the lowest and the highest value by channel."""

_TABLE_POINTS = 1025


def bounds(network: Network, limits: Ranges | None = None) -> Bounds:
    """Maps that have `limits` are taken to saturate there."""
    channels, limits = network.input_shape[2], limits or {}
    found: Bounds = {INPUT: np.repeat([[0.0], [PIXELS.high]], channels, axis=1)}
    for layer in network.layers:
        inputs = [found[name] for name in layer.inputs]
        if any(window_of(layer).pads):
            inputs = [np.stack([low.clip(max=0), high.clip(min=0)]) for low, high in inputs]
        ends = layer.activation(_total(layer, inputs))
        found[layer.name] = ends.clip(*limits.get(layer.name, (None, None)))
    return found


def _total(layer: Layer, inputs: list[Reals]) -> Reals:
    match layer:
        case Conv():
            low, high = (by_weight(layer, end) for end in inputs[0])
            up = layer.weights.clip(min=0).sum(axis=(0, 1), dtype=np.float64)
            down = layer.weights.clip(max=0).sum(axis=(0, 1), dtype=np.float64)
            return np.sum([up * low + down * high, up * high + down * low], axis=1) + layer.bias
        case Pool() | Add():
            return np.sum(inputs, axis=0)
        case Concat():
            return np.concatenate(inputs, axis=1)
        case Product():
            return _ends(np.concatenate(inputs[0][:, None] * inputs[1]))
        case Table():
            # A wide range would step over what the function does near zero.
            near = np.linspace(-8, 8, _TABLE_POINTS)[:, None] * layer.input_gains
            low, high = inputs[0]
            points = [np.linspace(low, high, _TABLE_POINTS), near.clip(low, high)]
            return _ends(layer.total(np.concatenate(points)))
    assert_never(layer)


def _ends(values: Reals) -> Reals:
    return np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])
