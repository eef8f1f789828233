"""A quantized stand-in for a float network, so that it can be costed before it is trained."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nearfab.accelerator.shared.spec import USUAL_LOOKUP_SLOTS
from nearfab.core.errors import DoesNotFit
from nearfab.core.network import (
    INPUT,
    PIXELS,
    Activation,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
    Table,
)

MOST_WEIGHTS = 140_000_000
"""More than 32 MB of flash holds, even at two bits each."""
_DEFAULT_BITS = 8
_DISTINCT_WEIGHTS = 4099

Bits = int | Mapping[str, int]


def sketch(network: Network, weight_bits: Bits = 8, activation_bits: Bits = 8) -> Network:
    """`network`'s shapes, with typical weights of the given widths: one, or one for each layer."""
    if network.weight_count > MOST_WEIGHTS:
        raise DoesNotFit(
            f"The network's {network.weight_count:,} weights are more than any board's memory "
            "holds: use a smaller one."
        )
    rng = np.random.default_rng(0)
    widths = {INPUT: PIXELS.bits}
    layers = []
    for layer in network.layers:
        source = widths[layer.inputs[0]]
        if isinstance(layer, Pool) and layer.kind == "max":
            output = None
            widths[layer.name] = source
        else:
            widths[layer.name] = _bits(activation_bits, layer)
            output = Format(widths[layer.name], layer.activation.slope != 0, exponent=0)
        if isinstance(layer, Conv):
            layer = _typical(layer, _bits(weight_bits, layer), source, widths[layer.name], rng)
            output = None if layer.name == network.layers[-1].name else output
        if isinstance(layer, Table):
            layer = _with_scales(layer, rng)
        slope = layer.activation.slope
        activation = Activation(slope if slope in (0, 1) else 1 / 8)
        layers.append(replace(layer, activation=activation, output=output))
    return Network(network.input_shape, tuple(layers), PIXELS)


def _bits(bits: Bits, layer: Layer) -> int:
    return bits if isinstance(bits, int) else bits.get(layer.name, _DEFAULT_BITS)


def _with_scales(table: Table, rng: np.random.Generator) -> Table:
    """Quantizing gives its channels a few scales, each of which takes a table of its own."""
    gains = np.resize(rng.uniform(4, 32, USUAL_LOOKUP_SLOTS), len(table.input_gains))
    return replace(table, input_gains=gains, output_gains=gains)


def _typical(conv: Conv, bits: int, takes: int, gives: int, rng: np.random.Generator) -> Conv:
    """Bell-shaped weights on two scales, whose totals about fill the output's range."""
    largest = (1 << bits - 1) - 1
    drawn = np.rint(rng.normal(0, largest / 2.5, _DISTINCT_WEIGHTS)).clip(-largest, largest)
    weights = np.resize(drawn, conv.weights.shape)
    weights[0, 0, 0] = largest
    typical_bits = takes + bits - 2 + round(math.log2(weights[..., 0].size) / 2)
    scales = gives - typical_bits + np.arange(conv.units) % 2
    bias = np.rint(rng.normal(0, 2.0 ** (typical_bits - 2), conv.units))
    return replace(conv, weights=np.ldexp(weights, scales), bias=np.ldexp(bias, scales))
