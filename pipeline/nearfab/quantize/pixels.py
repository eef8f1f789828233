"""Keeps every bit of the pixels where a model takes an offset from them before a padded conv.

The offset cannot be folded into that conv, since the padding comes after it, and pixels less an
offset need nine bits. Two small layers pad the pixels with the offset instead, in eight bits: one
splits them into what lies above and below the offset, and one pads those with zeros and joins them.
"""

from dataclasses import replace

import numpy as np

from nearfab.core.network import LINEAR, PIXELS, RELU, Conv, Network
from nearfab.core.settings.quantize import MIN_BITS
from nearfab.quantize.widths import Kind, Tensor, Widths

_PADDED = "_padded"


def offset_layer(network: Network) -> Conv | None:
    """The first layer, if it only scales each channel about some pixel value, for one conv."""
    first = network.layers[0]
    readers = [layer for layer in network.layers if first.name in layer.inputs]
    if not (isinstance(first, Conv) and len(readers) == 1 and readers[0] is network.layers[1]):
        return None
    scales = first.weights.shape == (1, 1, 1, first.groups) and first.activation == LINEAR
    if not (scales and first.weights.all() and first.stride == (1, 1) and not any(first.pads)):
        return None
    offsets = -first.bias / first.weights.ravel()
    is_mixed = isinstance(readers[0], Conv) and readers[0].groups == 1
    in_range = ((offsets >= 0) & (offsets <= PIXELS.high)).all()
    return first if is_mixed and in_range and first.name + _PADDED not in network.shapes else None


def pad_with_offset(network: Network) -> Network:
    """The same function, but that the padding is rounded to a whole pixel value."""
    first, reader, *rest = network.layers
    assert isinstance(first, Conv)
    assert isinstance(reader, Conv)
    scale = first.weights.ravel()
    offsets = np.rint(-first.bias / scale)
    signs = np.kron(np.eye(first.units), [1, -1]).astype(np.float32)
    halves = replace(
        first, weights=signs[None, None], bias=-offsets @ signs, groups=1, activation=RELU
    )
    padded = Conv(
        name=first.name + _PADDED,
        inputs=(first.name,),
        weights=signs.T[None, None],
        bias=offsets,
        pads=reader.pads,
        activation=RELU,
    )
    folded = replace(
        reader,
        inputs=(padded.name,),
        weights=reader.weights * scale[:, None],
        bias=reader.bias + first.bias @ reader.weights.sum(axis=(0, 1)),
        pads=(0, 0, 0, 0),
    )
    return replace(network, layers=(halves, padded, folded, *rest))


def widths(network: Network) -> Widths:
    """Those of the layers that only move pixels."""
    kinds: dict[Kind, int] = {"weight": MIN_BITS, "activation": PIXELS.bits}
    return {Tensor(name, kind): kinds[kind] for name in pixel_layers(network) for kind in kinds}


def pixel_layers(network: Network) -> list[str]:
    """The layers that `pad_with_offset` made. Any change to their weights or scales loses bits."""
    names = [layer.name for layer in network.layers[:2]]
    is_pair = len(names) == 2 and names[1] == names[0] + _PADDED
    is_whole = all(
        isinstance(layer, Conv) and np.isin(layer.weights, (-1, 0, 1)).all()
        for layer in network.layers[: 2 * is_pair]
    )
    return names if is_pair and is_whole else []
