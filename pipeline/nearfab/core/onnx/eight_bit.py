"""An int8 model with power-of-two scales, from the ranges in its file alone.

That needs no data and no multiplier after each layer, so it is the small form of a model that came
without samples. It costs the values up to a bit or two, and rounds the weights a second time.
"""

from dataclasses import replace

import numpy as np

from nearfab.core.network import PIXELS, Conv, Layer, Network
from nearfab.core.onnx.fold import with_short_slope
from nearfab.core.onnx.tidy import tidy

_LARGEST_WEIGHT = 127
_EXPONENT_SPREAD = 8
_LOGIT_BITS = 8
"""How much finer the logits' bias is than the original's output."""


def with_eight_bit_weights(network: Network) -> Network:
    """`network` has float weights, and formats on its maps."""
    *layers, last = map(_rounded, network.layers)
    if isinstance(last, Conv) and last.output:  # Coarse logits would tie.
        step = 2.0 ** (last.output.exponent - _LOGIT_BITS)
        last = replace(last, bias=np.rint(last.bias / step) * step, output=None)
    return tidy(replace(network, layers=(*layers, last), input_format=PIXELS))


def _rounded(layer: Layer) -> Layer:
    layer = replace(layer, activation=with_short_slope(layer.activation))
    if not (isinstance(layer, Conv) and layer.weights.any()):
        return layer
    reach = np.abs(layer.weights).max(axis=(0, 1, 2)).astype(np.float64)
    reach = reach.clip(reach.max() / 2**_EXPONENT_SPREAD)
    steps = np.exp2(np.ceil(np.log2(reach / _LARGEST_WEIGHT)))
    return replace(layer, weights=np.rint(layer.weights / steps) * steps)
