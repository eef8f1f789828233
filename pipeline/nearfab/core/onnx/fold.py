"""Merges per-channel scalings and lone activations into their neighbours, where that is exact.

Importers emit one small layer for each operation, and leave the tidying to `fold`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from nearfab.core.network import (
    INPUT,
    LINEAR,
    Activation,
    Add,
    Conv,
    Layer,
    Network,
    Pool,
)


def affine(name: str, source: str, scale: ArrayLike, offset: ArrayLike, channels: int) -> Conv:
    """The layer that computes scale * x + offset, each one number or one for each channel."""
    scales, offsets = (np.full(channels, values, np.float64) for values in (scale, offset))
    weights = scales.reshape(1, 1, 1, channels)
    return Conv(name=name, inputs=(source,), weights=weights, bias=offsets, groups=channels)


def is_affine(layer: Layer) -> TypeGuard[Conv]:
    return (
        isinstance(layer, Conv)
        and layer.weights.shape == (1, 1, 1, layer.groups)
        and layer.stride == (1, 1)
        and not any(layer.pads)
    )


def is_power_of_two(values: ArrayLike) -> bool:
    return bool((np.frexp(values)[0] == 0.5).all())


def with_short_slope(activation: Activation) -> Activation:
    """A leaky slope such as 0.1 as the nearest that hardware can multiply by."""
    return replace(activation, slope=round(activation.slope * 1024) / 1024)


def fold(network: Network) -> Network:
    """The same function in fewer layers. A merged layer keeps the larger one's name."""
    layers = _needed(network.layers)
    quantized = network.input_format is not None
    # Backwards first: a scaling that joins the layer before it keeps its place by the activation.
    for rules in ((_merge_back,), (_merge_back, _hoist_activation, _merge_forward, _sink_affine)):
        while (simpler := _first_rewrite(layers, rules, quantized)) is not None:
            layers = simpler
    return replace(network, layers=layers)


Layers = tuple[Layer, ...]
Rule = Callable[[Layer, Layer], Layers | None]
"""Given a layer and its only reader, what can stand for the two."""


def _needed(layers: Layers) -> Layers:
    """Drops layers that change nothing, and those that the logits do not depend on."""
    aliases: dict[str, str] = {}
    kept = []
    for layer in layers:
        inputs = tuple(aliases.get(name, name) for name in layer.inputs)
        if _is_lone(layer) and _is_bare(layer):
            aliases[layer.name] = inputs[0]
        else:
            kept.append(replace(layer, inputs=inputs))
    last = layers[-1].name
    wanted = {aliases.get(last, last)}
    for layer in reversed(kept):
        if layer.name in wanted:
            wanted.update(layer.inputs)
    return tuple(k for k in kept if k.name in wanted) or (Add(name=last, inputs=(INPUT,)),)


def _first_rewrite(layers: Layers, rules: tuple[Rule, ...], quantized: bool) -> Layers | None:
    readers: dict[str, list[Layer]] = {}
    for layer in layers:
        for name in layer.inputs:
            readers.setdefault(name, []).append(layer)
    for rule in rules:
        for first in layers[:-1]:
            second, *others = readers[first.name]
            if others or len(second.inputs) > 1 or (quantized and _would_widen(first, second)):
                continue
            if merged := rule(first, second):
                result: list[Layer] = []
                for layer in layers:
                    if layer is second:
                        result += merged
                    elif layer is not first and second.name not in layer.inputs:
                        result.append(layer)
                    elif layer is not first:
                        inputs = (merged[-1].name if n == second.name else n for n in layer.inputs)
                        result.append(replace(layer, inputs=tuple(inputs)))
                return tuple(result)
    return None


def _would_widen(first: Layer, second: Layer) -> bool:
    """Whether merging a scaling into a convolution would cost its weights more bits."""
    if not (isinstance(first, Conv) and isinstance(second, Conv)):
        return False
    if is_affine(second):
        return not is_affine(first) and not is_power_of_two(np.abs(second.weights))
    return not (is_power_of_two(first.weights) and np.ptp(first.weights) == 0)


def _is_lone(layer: Layer) -> bool:
    """Whether the layer is only an activation or a change of format."""
    return isinstance(layer, Add) and len(layer.inputs) == 1


def _is_bare(layer: Layer) -> bool:
    return layer.activation == LINEAR and layer.output is None


def _is_max_pool(layer: Layer) -> bool:
    return isinstance(layer, Pool) and layer.kind == "max"


def compose(first: Activation, second: Activation) -> Activation | None:
    if LINEAR in (first, second):
        return second if first == LINEAR else first
    ceilings = [each.ceiling for each in (first, second) if each.ceiling is not None]
    if first.slope < 0 or min(ceilings, default=0) < 0:
        return None
    return Activation(first.slope * second.slope, min(ceilings, default=None))


def _merge_back(first: Layer, second: Layer) -> Layers | None:
    if first.output is not None:
        return None
    if _is_lone(second) and (activation := compose(first.activation, second.activation)):
        return (replace(first, activation=activation, output=second.output),)
    if is_affine(second) and isinstance(first, Conv) and _is_bare(first):
        scale = second.weights.ravel().astype(np.float64)
        weights, bias = first.weights * scale, first.bias * scale + second.bias
        finish = second.activation, second.output
        return (replace(first, weights=weights, bias=bias, activation=finish[0], output=finish[1]),)
    return None


def _hoist_activation(first: Layer, pool: Layer) -> Layers | None:
    """A rising function commutes with a maximum, and the pool then compares narrower numbers."""
    if not _is_max_pool(pool) or _is_bare(pool) or first.output or pool.activation.slope < 0:
        return None
    if (activation := compose(first.activation, pool.activation)) is None:
        return None
    return (
        replace(first, activation=activation, output=pool.output),
        replace(pool, activation=LINEAR, output=None),
    )


def _merge_forward(first: Layer, conv: Layer) -> Layers | None:
    if not (is_affine(first) and _is_bare(first) and isinstance(conv, Conv)):
        return None
    if any(conv.pads) and first.bias.any():  # The padding would get the offset too.
        return None

    def spread(values: np.ndarray) -> np.ndarray:
        """A value for each input channel, arranged like the last two axes of the weights."""
        grouped = values.astype(np.float64).reshape(conv.groups, -1).T
        return grouped.repeat(conv.units // conv.groups, axis=1)

    bias = conv.bias + (conv.weights * spread(first.bias)).sum(axis=(0, 1, 2))
    weights = conv.weights * spread(first.weights)
    return (replace(conv, inputs=first.inputs, weights=weights, bias=bias),)


def _sink_affine(first: Layer, pool: Layer) -> Layers | None:
    """Pooling first leaves less to scale, and may bring the scaling up to a layer that takes it."""
    if not (is_affine(first) and _is_bare(first) and isinstance(pool, Pool) and _is_bare(pool)):
        return None
    if pool.kind == "max":
        commutes = bool((first.weights >= 0).all())
    else:
        commutes = not (any(pool.window.pads) and first.bias.any())
    if not commutes:
        return None
    return replace(pool, inputs=first.inputs), replace(first, inputs=(pool.name,))
