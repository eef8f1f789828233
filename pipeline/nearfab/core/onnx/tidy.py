"""Brings a quantized network that others described down to the layers that hardware needs."""

from dataclasses import replace

import numpy as np

from nearfab.core.integer import (
    IntegerBorderAverage,
    IntegerLayer,
    IntegerPool,
    IntegerTable,
    lower,
    unit_exponents,
)
from nearfab.core.network import Conv, Layer, Network
from nearfab.core.onnx.fold import fold


def tidy(network: Network) -> Network:
    """Folds, and drops each format that can neither round nor clip. Refuses what is not exact."""
    while True:
        network = _with_short_biases(fold(network))
        steps = lower(network).layers
        if not any(map(_has_idle_format, steps)):
            return network
        layers = (replace(s.layer, output=None) if _has_idle_format(s) else s.layer for s in steps)
        network = replace(network, layers=tuple(layers))


def _with_short_biases(network: Network) -> Network:
    """A float bias has far more bits than can change how its layer rounds, and each costs logic."""
    rounded = {c.name for c in network.convs if c.output and c.activation.slope in (0, 1)}
    unbiased = (
        replace(layer, bias=layer.bias * 0)
        if isinstance(layer, Conv) and layer.name in rounded
        else layer
        for layer in network.layers
    )
    grids = lower(replace(network, layers=tuple(unbiased))).grids

    def shortened(conv: Layer) -> Layer:
        if not (isinstance(conv, Conv) and conv.output and conv.name in rounded):
            return conv
        products = unit_exponents(conv.weights).min() + grids[conv.inputs[0]].exponent
        step = 2.0 ** int(min(products, conv.output.exponent - 1))
        bias = conv.bias.astype(np.float64)
        whole = np.floor(bias / step) * step
        # Half a step stands for any remainder: it is enough to break a tie.
        return replace(conv, bias=whole + (whole != bias) * step / 2)

    return replace(network, layers=tuple(map(shortened, network.layers)))


def _has_idle_format(step: IntegerLayer) -> bool:
    if isinstance(step, IntegerBorderAverage | IntegerTable):
        return False
    output, tail, activation = step.layer.output, step.tail, step.layer.activation
    divides = isinstance(step, IntegerPool) and step.multiplier > 1
    if output is None or tail.shift > 0 or divides or activation.ceiling is not None:
        return False
    low = tail.total.low * tail.negative_gain if activation.slope else 0
    high = tail.total.high * tail.positive_gain
    return output.low <= low << -tail.shift and high << -tail.shift <= output.high
