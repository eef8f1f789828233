"""Quantizes an int8 model anew with no data, within the ranges that its file gives.

Synthetic inputs show how neighbouring values go together, which is all that rounding the weights
needs. They cannot show how far a channel reaches, or that it never fires, so the formats and the
channels that go follow from the ranges alone, and nothing saturates that the original does not.
"""

from dataclasses import replace

import numpy as np

from nearfab.core.dataset import Images
from nearfab.core.network import Layer, Network
from nearfab.core.onnx.ranges import Ranges
from nearfab.core.settings.quantize import MAX_BITS
from nearfab.quantize import pixels, posttraining
from nearfab.quantize.bounds import bounds
from nearfab.quantize.pruning import remove_channels
from nearfab.quantize.target import Target
from nearfab.quantize.widths import Widths, tensors

_STILL = 0.5 / 255
"""Half a step of the original, as a share of its range. A channel that moves less is constant."""
_MULTIPLE = 4
"""The channels that stay are counted in these. A prime number of them can fold badly."""


def requantize(
    network: Network, ranges: Ranges, images: Images, fixed: Widths, target: Target
) -> Network:
    """Every width that is not `fixed` is the widest, since nothing can show that less would do."""
    last = network.layers[-1].name
    ranges = {name: ends for name, ends in ranges.items() if name != last}
    network = replace(network, layers=tuple(_capped(layer, ranges) for layer in network.layers))
    still = {
        name: np.ptp(ends, axis=0) <= _STILL * np.ptp(ranges.get(name, 0))
        for name, ends in bounds(network, ranges).items()
    }
    shares = {conv.name: 0.0 for conv in network.convs}
    network = remove_channels(network, shares, images, _MULTIPLE, only=still)
    if pixels.offset_layer(network):
        network = pixels.pad_with_offset(network)
    widths = {tensor: fixed.get(tensor, MAX_BITS) for tensor in tensors(network)}
    widths |= pixels.widths(network)
    reach = bounds(network, ranges)
    return posttraining.quantize(network, widths, images, target.narrow, reach).network


def _capped(layer: Layer, ranges: Ranges) -> Layer:
    """A model from quantization-aware training can lean on the top of a range."""
    if (top := ranges.get(layer.name, (0, 0))[1]) <= 0:
        return layer
    ceiling = float(min(top, layer.activation.ceiling or top))
    return replace(layer, activation=replace(layer.activation, ceiling=ceiling))
