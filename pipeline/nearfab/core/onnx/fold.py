"""Merges per-channel scalings and lone activations into their neighbours, where that is exact.

Importers emit one small layer for each operation, and leave the tidying to `fold`.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from nearfab.core.functions import Formula
from nearfab.core.network import (
    INPUT,
    LINEAR,
    Activation,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Table,
)
from nearfab.core.onnx.chains import MAX_FORMULA_SIZE, activated, formula_of


def affine(name: str, source: str, scale: ArrayLike, offset: ArrayLike, channels: int) -> Conv:
    """The layer that computes scale * x + offset, each one number or one for each channel."""
    scales, offsets = (np.full(channels, values, np.float64) for values in (scale, offset))
    weights = scales.reshape(1, 1, 1, channels)
    return Conv(name=name, inputs=(source,), weights=weights, bias=offsets, groups=channels)


def is_affine(layer: Layer) -> TypeGuard[Conv]:
    return isinstance(layer, Conv) and layer.is_affine


def is_power_of_two(values: ArrayLike) -> bool:
    return bool((np.frexp(values)[0] == 0.5).all())


def with_short_slope(activation: Activation) -> Activation:
    """A leaky slope such as 0.1 as the nearest that hardware can multiply by."""
    return replace(activation, slope=round(activation.slope * 1024) / 1024)


def fold(network: Network) -> Network:
    """The same function in fewer layers. A merged layer keeps the larger one's name."""
    graph = _Graph(_needed(_with_flat_concats(network.layers)), network.input_format is not None)
    # Backwards first: a scaling that joins the layer before it keeps its place by the activation.
    graph.rewrite((_merge_back, _extend_table))
    rules = (_merge_back, _extend_table, _hoist_activation, _merge_forward, _sink_affine)
    graph.rewrite((*rules, _start_table_earlier, _scale_activation))
    return replace(network, layers=graph.layers())


Layers = tuple[Layer, ...]
Rule = Callable[[Layer, Layer], Layers | None]
"""Given a layer and its only reader, the one or two layers that can stand for them."""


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


def _with_flat_concats(layers: Layers) -> Layers:
    """A concatenation takes the inputs of one that serves it alone."""
    uses = Counter(name for layer in layers for name in layer.inputs)
    parts: dict[str, tuple[str, ...]] = {}
    result = []
    for layer in layers:
        if isinstance(layer, Concat):
            inputs = (part for name in layer.inputs for part in parts.get(name, (name,)))
            layer = replace(layer, inputs=tuple(inputs))
            if _is_bare(layer) and uses[layer.name] == 1:
                parts[layer.name] = layer.inputs
        result.append(layer)
    return tuple(result)


class _Graph:
    """Layers by their place in the running order, so that a rewrite costs only its neighbours."""

    def __init__(self, layers: Layers, quantized: bool) -> None:
        self._quantized = quantized
        self._layers = dict(enumerate(layers))
        self._places = {layer.name: place for place, layer in self._layers.items()}
        self._readers = defaultdict[str, list[int]](list)
        for place, layer in self._layers.items():
            for name in layer.inputs:
                self._readers[name].append(place)

    def layers(self) -> Layers:
        return tuple(self._layers[place] for place in sorted(self._layers))

    def rewrite(self, rules: tuple[Rule, ...]) -> None:
        """Always applies the earliest rule that fits anywhere, to the earliest layer it fits."""
        untried = sorted(itertools.product(range(len(rules)), self._layers))
        while untried:
            rule, place = heapq.heappop(untried)
            for changed in self._apply(rules[rule], place):
                for number in range(len(rules)):
                    heapq.heappush(untried, (number, changed))

    def _apply(self, rule: Rule, place: int) -> list[int]:
        """The places where a rule may fit now that did not before."""
        first = self._layers.get(place)
        if first is None or len(readers := self._readers[first.name]) != 1:
            return []
        second = self._layers[later := readers[0]]
        if len(second.inputs) > 1 or (self._quantized and _would_widen(first, second)):
            return []
        if not (merged := rule(first, second)):
            return []
        following, places = self._readers.pop(second.name, []), (place, later)[-len(merged) :]
        del self._readers[first.name], self._layers[place]
        for name in first.inputs:
            self._readers[name].remove(place)
        for new, layer in zip(places, merged, strict=True):
            self._layers[new], self._places[layer.name] = layer, new
            for name in layer.inputs:
                self._readers[name].append(new)
        self._readers[merged[-1].name] = following
        for reader in set(following):
            layer = self._layers[reader]
            inputs = (merged[-1].name if name == second.name else name for name in layer.inputs)
            self._layers[reader] = replace(layer, inputs=tuple(inputs))
        return [*places, *(self._places[name] for name in first.inputs if name != INPUT)]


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


def _extend_table(table: Layer, second: Layer) -> Layers | None:
    """A table takes in whatever is done to each of its results. The end of a chain names it."""
    if not isinstance(table, Table) or (function := _composed(table, second)) is None:
        return None
    ending = {"name": second.name, "activation": second.activation, "output": second.output}
    return (replace(table, function=function, **ending),)  # type: ignore[arg-type]


def _start_table_earlier(first: Layer, table: Layer) -> Layers | None:
    if not isinstance(table, Table) or (function := _composed(first, table)) is None:
        return None
    return (replace(table, function=function, inputs=first.inputs),)


def _composed(first: Layer, second: Layer) -> Formula | None:
    inner, outer = formula_of(first), formula_of(second)
    if inner is None or outer is None or first.output:
        return None
    whole = outer.of(activated(inner, first.activation))
    return whole if whole.size <= MAX_FORMULA_SIZE else None


def _scale_activation(conv: Layer, second: Layer) -> Layers | None:
    """A positive factor passes back through an activation, as in relu6(x + 3) / 6."""
    if not (isinstance(conv, Conv) and is_affine(second) and _is_bare(second)) or conv.output:
        return None
    factor, ceiling = float(second.weights.flat[0]), conv.activation.ceiling
    if not factor > 0 or np.ptp(second.weights) or second.bias.any():
        return None
    activation = replace(conv.activation, ceiling=ceiling and ceiling * factor)
    weights, bias = conv.weights.astype(np.float64) * factor, conv.bias.astype(np.float64) * factor
    return (replace(conv, weights=weights, bias=bias, activation=activation),)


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
