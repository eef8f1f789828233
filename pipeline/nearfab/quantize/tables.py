"""Gives the channels on each side of a table layer scales of their own, in a few tables."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from nearfab.core.functions import Function, X
from nearfab.core.network import RELU, Conv, Layer, Network, Product, Table
from nearfab.core.reference import Maps
from nearfab.quantize.channels import Places, Reals, scale_group

MOST_TABLES = 8
"""For one layer. A shared engine holds this many at no cost in time."""
_WORTH_A_TABLE = 1.2
"""One more table must divide the squared error by this."""
_MOST_CUTS = 128
_PROBE = np.linspace(-16, 16, 2049)
_FLAT = 1e-3
"""As a share of the function's rise near zero: under a step of an 8-bit result."""


@lru_cache(maxsize=64)
def _domain(function: Function) -> tuple[float, float]:
    """Beyond these inputs the function is flat."""
    values = function(_PROBE[:, None])[:, 0]
    if not np.isfinite(values).all():
        return -math.inf, math.inf
    flat = _FLAT * np.ptp(values[np.abs(_PROBE) <= 2])
    below = np.argmax(np.abs(values - values[0]) > flat) - 1
    above = len(values) - np.argmax(np.abs(values[::-1] - values[-1]) > flat)
    low = _PROBE[below] if below >= 0 and -12 < _PROBE[below] <= 0 else -math.inf
    high = _PROBE[above] if above < len(values) and 0 <= _PROBE[above] < 12 else math.inf
    return float(low), float(high)


def told_apart(network: Network, layer: Layer, values: Maps) -> Maps:
    """A layer's values, clipped where a table alone reads them and saturation changes nothing."""
    match [reader for reader in network.layers if layer.name in reader.inputs]:
        case [Table() as table]:
            low, high = (end * table.input_gains for end in _domain(table.function))
            return values.clip(low.astype(values.dtype), high.astype(values.dtype))
    return values


def gated_product(network: Network, name: str) -> Product | None:
    """The product whose second input is the map `name`, if nothing else reads that."""
    match [reader for reader in network.layers if name in reader.inputs]:
        case [Product(inputs=(first, _)) as product] if first != name:
            return product
    return None


def with_gate_tables(network: Network) -> Network:
    """Moves the ceiling of each conv that gates a product, as a hard-sigmoid does, into a table.

    Gates differ widely from channel to channel. Only a table lets each have its own gain, and so
    lets each channel of the product fill its range.
    """
    layers: list[Layer] = []
    renamed: dict[str, str] = {}
    for layer in network.layers:
        layer = replace(layer, inputs=tuple(renamed.get(name, name) for name in layer.inputs))
        ceiling, name = layer.activation.ceiling, gate_table_name(layer.name)
        is_clipped = layer.activation.slope == 0 and ceiling and name not in network.shapes
        if not (isinstance(layer, Conv) and is_clipped and gated_product(network, layer.name)):
            layers.append(layer)
            continue
        assert ceiling
        table = Table.plain(name, layer.name, X.clip(0.0, float(ceiling)), layer.units)
        layers += [replace(layer, activation=RELU), table]
        renamed[layer.name] = name
    return replace(network, layers=tuple(layers))


def gate_table_name(conv: str) -> str:
    return f"{conv}_gate"


def table_kinds(network: Network, source: Layer) -> Places:
    """Numbers a layer's channels. Those that share a table have one number, and must keep it."""
    group = scale_group(network, source)
    assert group is not None
    for layer in (*group.layers, *group.tables):
        if isinstance(layer, Table):
            gains = [layer.input_gains, layer.output_gains]
            return np.unique(gains, axis=1, return_inverse=True)[1].ravel()
    return group.places[source.name]


def shared_sizes(sizes: Reals) -> Reals:
    """Raises sizes (side x channel) until there are only a few distinct pairs of them.

    A channel's squared error grows with the square of what its sizes are raised by. Channels are
    put in order, and the best places to cut that order are found by dynamic programming.
    """
    order = np.argsort(np.log(sizes).sum(axis=0), kind="stable")
    ranked = sizes[:, order]
    cuts = np.unique(np.linspace(0, len(order), _MOST_CUTS + 1).astype(int))
    tops = np.maximum.reduceat(ranked, cuts[:-1], axis=1)
    weights = np.add.reduceat(ranked**-2.0, cuts[:-1], axis=1)
    error = np.full((len(cuts), len(cuts)), np.inf)
    for start in range(len(cuts) - 1):
        top = np.maximum.accumulate(tops[:, start:], axis=1)
        error[start, start + 1 :] = (top**2 * weights[:, start:].cumsum(axis=1)).sum(axis=0)

    best, starts = error[0], [np.zeros(len(cuts), int)]
    while len(starts) < MOST_TABLES:
        options = best[:, None] + error
        if options[:, -1].min() * _WORTH_A_TABLE > best[-1]:
            break
        best = options.min(axis=0)
        starts.append(options.argmin(axis=0))
    shared, end = np.empty_like(sizes), len(cuts) - 1
    for start_before in reversed(starts):
        members = order[cuts[start_before[end]] : cuts[end]]
        shared[:, members] = sizes[:, members].max(axis=1, keepdims=True)
        end = start_before[end]
    return shared
