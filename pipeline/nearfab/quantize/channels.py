"""Changes to the scales of a float network's channels that leave its function as it is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from nearfab.core import reference
from nearfab.core.dataset import Images
from nearfab.core.errors import BadInput
from nearfab.core.network import (
    INPUT,
    LINEAR,
    PIXELS,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    ResponseNorm,
    Table,
)
from nearfab.quantize import calibration
from nearfab.quantize.pixels import pixel_layers

Reals = NDArray[np.floating]

_SPREAD_VALUES = 1 << 19
_LEAST_SHARE = 1e-4
"""A channel that is weaker than this, against its map's strongest, is as good as absent."""
_LEAST_OF_TERMS = 0.25


@dataclass(frozen=True)
class ScaleGroup:
    """Maps whose channels must be scaled together: a conv's, its pools', and all of a sum's."""

    layers: list[Layer]
    """Those that make the maps, in the network's order. The first is a conv."""
    readers: list[Conv]

    @property
    def ceilings(self) -> dict[str, float]:
        ceilings = {layer.name: layer.activation.ceiling for layer in self.layers}
        return {name: ceiling for name, ceiling in ceilings.items() if ceiling is not None}


def with_layers(network: Network, changed: Iterable[Layer]) -> Network:
    by_name = {layer.name: layer for layer in changed}
    return replace(network, layers=tuple(by_name.get(old.name, old) for old in network.layers))


def is_depthwise(conv: Conv) -> bool:
    """Whether each unit reads one of several channels."""
    return conv.groups > 1 and conv.weights.shape[2] == 1


def scale_group(network: Network, conv: Conv) -> ScaleGroup | None:
    """The group that starts at `conv`. None if it starts earlier, or if its scale is pinned."""
    names, count = {conv.name}, 0
    while len(names) > count:
        count = len(names)
        for layer in network.layers:
            touched = {layer.name, *layer.inputs}
            match layer:
                case Conv():
                    pass
                case Pool() | Add():
                    names |= touched if touched & names else set()
                case ResponseNorm():
                    if touched & names:
                        return None
                case Concat() | Product() | Table():
                    raise BadInput(f"Layer {layer.name!r} is of a kind that is not supported.")
                case _:
                    assert_never(layer)
    layers = [layer for layer in network.layers if layer.name in names]
    pinned = {INPUT, network.layers[-1].name, *pixel_layers(network)}
    if layers[0].name != conv.name or names & pinned:
        return None
    readers = [each for each in network.convs if each.inputs[0] in names]
    return ScaleGroup(layers, readers) if readers else None


def takes_any_gains(network: Network, conv: Conv) -> bool:
    """Whether later layers can undo any positive gain on each of a conv's channels."""
    group = scale_group(network, conv)
    return group is not None and not group.ceilings


def squared_pull(readers: list[Conv]) -> Reals:
    """For each channel of a map, the sum of the squared weights that read it."""
    grouped = (c.weights.reshape(c.window.area, c.weights.shape[2], c.groups, -1) for c in readers)
    return np.sum([np.einsum("aigu,aigu->gi", w, w, dtype=np.float64).ravel() for w in grouped], 0)


def rescale(network: Network, conv: Conv, gain: Reals) -> Network:
    """Multiplies each channel of a conv's group by its gain, and divides where it is read."""
    group = scale_group(network, conv)
    assert group is not None
    gain = gain.astype(np.float32)
    changed = {
        writer.name: replace(writer, weights=writer.weights * gain, bias=writer.bias * gain)
        for writer in group.layers
        if isinstance(writer, Conv)
    }
    for reader in group.readers:
        reader = changed.get(reader.name, reader)
        changed[reader.name] = replace(reader, weights=reader.weights / _by_weight(reader, gain))
    return with_layers(network, changed.values())


def balance(network: Network, images: Images) -> Network:
    """Scales each channel so that one step for its whole map loses least.

    A map shares one step across channels, and so does each unit's row of weights. The noise from
    either grows as (sum of size**2) x (sum of weight**2), which is least when the two are alike.
    A depthwise reader has a step for each channel, so the sizes that it reads are made equal.
    """
    sizes, highest = _sizes(network, images), _highest(network)
    for conv in network.convs:
        if (group := scale_group(network, conv)) is None:
            continue
        size = np.max([sizes[layer.name] for layer in group.layers], axis=0)
        strength = size * np.sqrt(squared_pull(group.readers))
        if not strength.any():
            continue
        wanted = np.sqrt((strength / strength.max()).clip(min=_LEAST_SHARE))
        if all(map(is_depthwise, group.readers)):
            wanted = np.ones_like(wanted)
        # A blank channel takes the largest gain, so that the weights which read it set no step.
        gain = wanted * size.max() / size.clip(min=size.max() * _LEAST_SHARE**2)
        for name, ceiling in group.ceilings.items():
            # All channels share the ceiling. Only one that no image can take there may grow.
            room = ceiling / highest[name].clip(min=ceiling * _LEAST_SHARE)
            gain = np.minimum(gain, room).clip(min=1)
        network = rescale(network, conv, gain)
    return network


def _by_weight(reader: Conv, by_channel: Reals) -> Reals:
    """A value for each of a conv's input channels, laid out as its inputs x units."""
    return by_channel.reshape(reader.groups, -1).T.repeat(reader.units // reader.groups, axis=1)


def _highest(network: Network) -> dict[str, Reals]:
    """A bound on each channel of each map, for any image."""
    channels = network.input_shape[2]
    bounds: dict[str, Reals] = {INPUT: np.repeat([[0.0], [PIXELS.high]], channels, axis=1)}
    for layer in network.layers:
        # Padding is zero, so every range is stretched to hold it.
        inputs = [
            np.stack([bounds[n][0].clip(max=0), bounds[n][1].clip(min=0)]) for n in layer.inputs
        ]
        match layer:
            case Conv():
                low, high = (_by_weight(layer, end) for end in inputs[0])
                up = layer.weights.clip(min=0).sum(axis=(0, 1), dtype=np.float64)
                down = layer.weights.clip(max=0).sum(axis=(0, 1), dtype=np.float64)
                ends = [up * low + down * high, up * high + down * low]
                total = np.sum(ends, axis=1) + layer.bias
            case Pool() | Add():
                total = np.sum(inputs, axis=0)
            case ResponseNorm():
                total = inputs[0] / layer.bias**layer.beta
            case Concat() | Product() | Table():
                raise BadInput(f"Layer {layer.name!r} is of a kind that is not supported.")
            case _:
                assert_never(layer)
        bounds[layer.name] = reference.activate(layer.activation, total)
    return {name: ends[1] for name, ends in bounds.items()}


def _sizes(network: Network, images: Images) -> dict[str, Reals]:
    """The range that each channel needs: its peak, but never much less than its unit's terms.

    Deep networks have channels that are dead or nearly so. Scaled up by its peak alone, such a
    channel gets huge weights or a huge bias, which leave no bits for the other units of its layer.
    """
    sizes: dict[str, Reals] = {INPUT: images.max(axis=0).max(axis=(0, 1)).astype(np.float64)}
    for layer, maps in calibration.walk(network, images):
        least = [sizes[name] for name in layer.inputs]
        if isinstance(layer, Conv):
            inputs = maps[layer.inputs[0]]
            few = {layer.inputs[0]: inputs[: max(_SPREAD_VALUES // inputs[0].size, 16)]}
            spread = calibration.apply(replace(layer, activation=LINEAR), few).std(axis=(0, 1, 2))
            squares = np.einsum("rciu,rciu->iu", layer.weights, layer.weights, dtype=np.float64)
            terms = np.sqrt((squares * _by_weight(layer, least[0]) ** 2).sum(axis=0))
            least = [spread, np.maximum(terms, np.abs(layer.bias)) * _LEAST_OF_TERMS]
        sizes[layer.name] = np.max([calibration.peaks(maps[layer.name]), *least], axis=0)
    return sizes
