"""Decides what to prune: what the settings ask for, and more if a goal would cost too many bits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nearfab.core.network import Network
from nearfab.core.settings.quantize import QuantizeSettings
from nearfab.quantize.calibration_set import CalibrationSet
from nearfab.quantize.channels import with_layers
from nearfab.quantize.pixels import pixel_layers
from nearfab.quantize.pruning import can_lose_channels, remove_channels, zero_smallest
from nearfab.quantize.target import Target, is_slow_to_plan
from nearfab.quantize.widths import Tensor, Widths, tensors

_CHANNEL_SHARES = (0.125, 0.25, 0.375, 0.5)
_UNROLLED_SPARSITY = 0.4
_TYPICAL_BITS = 4
_MULTIPLES = (4, 1)
"""The channels that stay are counted in these. A prime number of them can fold badly."""


@dataclass(frozen=True)
class PruningPolicy:
    """The share of each named conv's channels, and of its weights, that goes."""

    channels: dict[str, float]
    weights: dict[str, float]

    def __bool__(self) -> bool:
        return any((*self.channels.values(), *self.weights.values()))

    def applied_to(self, network: Network, calibration_set: CalibrationSet) -> Network:
        """Without any training."""
        return zero_smallest(
            remove_channels(network, self.channels, calibration_set.images), self.weights
        )


def asked(network: Network, settings: QuantizeSettings) -> PruningPolicy:
    """A share for all layers passes over those that cannot or should not take it."""
    prunable = [conv for conv in network.convs if can_lose_channels(network, conv)]
    # A scale for each channel has no weight to spare.
    spare = [conv for conv in network.convs if conv.weights.size > conv.units]
    return PruningPolicy(
        settings.by_layer("prune_channels", [conv.name for conv in prunable]),
        settings.by_layer("sparsity", [conv.name for conv in spare]),
    )


def left_open(network: Network, settings: QuantizeSettings, fixed: Widths) -> list[str]:
    """The convs whose channels may go unasked. One with fixed bits keeps its shape too."""
    decided = asked(network, settings).channels
    return [
        conv.name
        for conv in network.convs
        if can_lose_channels(network, conv)
        and conv.name not in decided
        and Tensor(conv.name, "weight") not in fixed
    ]


def smallest(network: Network, settings: QuantizeSettings, fixed: Widths) -> Network:
    """The shape that the deepest policy would leave of a network that is not trained yet."""
    policy = asked(network, settings)
    shares = (
        dict.fromkeys(left_open(network, settings, fixed), _CHANNEL_SHARES[-1]) | policy.channels
    )
    ones = [
        replace(conv, weights=np.ones(conv.weights.shape, np.float32)) for conv in network.convs
    ]
    blank = np.zeros((1, *network.input_shape), np.uint8)
    return zero_smallest(remove_channels(with_layers(network, ones), shares, blank), policy.weights)


def without_unused(
    calibration_set: CalibrationSet, open_to: list[str], target: Target, tolerance: float
) -> Network:
    """The fastest network that dropping channels which add nothing can leave.

    A channel that is silent on a few images may fire on others, so held-out ones must drift by no
    more than `tolerance`.
    """
    network = calibration_set.network
    options: dict[int, Network] = {}
    for multiple in _MULTIPLES:
        lean = remove_channels(network, dict.fromkeys(open_to, 0), calibration_set.images, multiple)
        is_new = lean.weight_count not in {network.weight_count, *options}
        if is_new and calibration_set.drift(lean) <= tolerance:
            options[lean.weight_count] = lean
        if is_slow_to_plan(network):
            # Such a network all but always gets a shared engine, which works in fours.
            return next(iter(options.values()), network)
    if not options:
        return network
    widths = dict.fromkeys(tensors(network), _TYPICAL_BITS)
    choices = [*reversed(options.values()), network]
    return max(choices, key=lambda each: target.forecast(each, widths).speed)


def deeper(
    network: Network, policy: PruningPolicy, open_to: list[str], target: Target
) -> Iterator[PruningPolicy]:
    """Ever more than `policy`, in the layers for which those say nothing."""
    plan = target.forecast(network, dict.fromkeys(tensors(network), _TYPICAL_BITS)).plan
    unrolled = [layer.name for layer in (plan.layers if plan else ()) if layer.zeros_are_free]
    unrolled = [name for name in unrolled if name not in pixel_layers(network)]
    if unrolled:
        yield replace(policy, weights=dict.fromkeys(unrolled, _UNROLLED_SPARSITY) | policy.weights)
    units = {conv.name: conv.units for conv in network.convs}
    for share in _CHANNEL_SHARES if open_to else ():
        # Channels go in pairs, since an odd number of them folds badly.
        shares = {name: round(units[name] * share / 2) * 2 / units[name] for name in open_to}
        yield replace(policy, channels=shares | policy.channels)
