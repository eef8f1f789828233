"""Changes to a float network's channels that leave its function as it is."""

from collections.abc import Iterable
from dataclasses import replace
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from nearfab.core.network import LINEAR, Add, Conv, Layer, Network, Pool, ResponseNorm
from nearfab.core.reference import Maps
from nearfab.quantize import calibration

_SPREAD_IMAGES = 128
_LEAST_SHARE = 1e-4
"""A channel that is weaker than this, against its layer's strongest, is as good as absent."""


def with_layers(network: Network, changed: Iterable[Layer]) -> Network:
    by_name = {layer.name: layer for layer in changed}
    return replace(network, layers=tuple(by_name.get(old.name, old) for old in network.layers))


def readers(network: Network, source: Layer) -> list[Conv]:
    """The convs that read a layer's channels, directly or through pools.

    Empty unless they can undo any positive gain on each channel. A ceiling, a residual sum or the
    logits pin the channels' scale.
    """
    if source.activation.ceiling is not None or source is network.layers[-1]:
        return []
    found: list[Conv] = []
    for layer in network.layers:
        if source.name not in layer.inputs:
            continue
        match layer:
            case Conv():
                found.append(layer)
            case Pool() | Add():
                if len(layer.inputs) > 1 or not (beyond := readers(network, layer)):
                    return []
                found += beyond
            case ResponseNorm():
                return []
            case _:
                assert_never(layer)
    return found


def squared_pull(reading: list[Conv]) -> NDArray[np.floating]:
    """For each channel of a map, the sum of the squared weights that read it."""
    grouped = (c.weights.reshape(c.window.area, c.weights.shape[2], c.groups, -1) for c in reading)
    return np.sum([np.square(each).sum(axis=(0, 3)).T.ravel() for each in grouped], axis=0)


def rescale(network: Network, conv: Conv, gain: NDArray[np.floating]) -> Network:
    """Multiplies each of a conv's channels by its gain, and divides again where it is read."""
    changed = [replace(conv, weights=conv.weights * gain, bias=conv.bias * gain)]
    for reader in readers(network, conv):
        gains = gain.reshape(reader.groups, -1).T.repeat(reader.units // reader.groups, axis=1)
        changed.append(replace(reader, weights=reader.weights / gains))
    return with_layers(network, changed)


def balance(network: Network, maps: dict[str, Maps]) -> Network:
    """Gives each channel's peak the size of the weights that read it.

    A map shares one step across channels, and so does each unit's row of weights. The noise from
    either grows as (sum of peak**2) x (sum of weight**2), which is least when the two are alike.
    """
    few = {name: values[:_SPREAD_IMAGES] for name, values in maps.items()}
    for index, original in enumerate(network.convs):
        conv = network.convs[index]
        if not (reading := readers(network, conv)):
            continue
        # The spread of its totals gives a size even to a channel that never fires.
        spread = calibration.apply(replace(original, activation=LINEAR), few).std(axis=(0, 1, 2))
        peak = np.maximum(np.abs(maps[conv.name]).max(axis=0).max(axis=(0, 1)), spread)
        pull = np.sqrt(squared_pull(reading))
        strength, gain, used = peak * pull, np.ones(conv.units), peak > 0
        if strength.any():
            ratio = np.sqrt(strength.clip(min=_LEAST_SHARE * strength.max()))[used] / peak[used]
            gain[used] = ratio / np.median(ratio)
        network = rescale(network, conv, gain)
    return network
