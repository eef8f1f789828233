"""Gives each channel a scale of its own, although all of a map's channels share one format."""

import math
from dataclasses import replace

import numpy as np

from nearfab.core.dataset import Images
from nearfab.core.network import INPUT, LINEAR, Concat, Conv, Network, Pool, Product, Table
from nearfab.quantize import calibration
from nearfab.quantize.bounds import bounds
from nearfab.quantize.channels import (
    Reals,
    ScaleGroup,
    by_weight,
    is_depthwise,
    rescale,
    scale_group,
    squared_pull,
    with_layers,
)
from nearfab.quantize.tables import gated_product, shared_sizes, told_apart

_SPREAD_VALUES = 1 << 19
_LEAST_SHARE = 1e-4
"""A channel that is weaker than this, against its map's strongest, is as good as absent."""
_LEAST_OF_TERMS = 0.25
_LEAST_OF_OWN = 0.25
_LEAST_OF_TABLE = 0.125
"""Of what a table gives over its input's whole range. A finer step would only show the input's."""


def balance(network: Network, images: Images, headroom: float = math.inf) -> Network:
    """Scales each channel so that one step for its whole map loses least.

    A map shares one step across channels, and so does each unit's row of weights. The noise from
    either grows as (sum of size**2) x (sum of weight**2), which is least when the two are alike.
    A depthwise reader has a step for each channel, so the sizes that it reads are made equal, and
    so are those of a product, and those on either side of a table as far as a few tables allow.

    All channels share a ceiling, so one that grows may reach it sooner. None grows past where that
    could happen, or past `headroom` times its size, where its format would saturate in any case.
    """
    sizes, reach = _sizes(network, images), bounds(network)
    tables = [layer.name for layer in network.layers if isinstance(layer, Table)]
    gates = {name: product.name for name in tables if (product := gated_product(network, name))}
    for name in tables:
        if name not in gates:
            match [reader for reader in network.layers if name in reader.inputs]:
                case [Pool(kind="average") as mean]:
                    sizes[name] = _for_reader(sizes[name], sizes[mean.name])
            network = _balance_table(network, name, sizes)
    for conv in network.convs:
        if (group := scale_group(network, conv)) is None or group.touches_table:
            continue
        size = group.gathered(((name, sizes[name]) for name in group.places), np.maximum)
        pulls = ((reader.inputs[0], squared_pull([reader])) for reader in group.readers)
        strength = size * np.sqrt(group.gathered(pulls, np.add))
        if not strength.any():
            continue
        wanted = np.sqrt((strength / strength.max()).clip(min=_LEAST_SHARE))
        is_gated = any(isinstance(layer, Product) for layer in group.layers)
        if is_gated or all(map(is_depthwise, group.readers)):
            wanted = np.ones_like(wanted)
        # A blank channel takes the largest gain, so that the weights which read it set no step.
        gain = wanted * size.max() / size.clip(min=size.max() * _LEAST_SHARE**2)
        for name, ceiling in group.ceilings.items():
            kept = np.fmin(reach[name][1], headroom * sizes[name].clip(min=ceiling * _LEAST_SHARE))
            room = ceiling / kept.clip(min=ceiling * _LEAST_SHARE)
            gain = np.minimum(gain, room).clip(min=1)
        network = rescale(network, conv, gain)
        sizes |= {name: sizes[name] * each for name, each in group.spread(gain).items()}
    for name in tables:
        if name in gates:
            sizes[name] = _for_reader(sizes[name], sizes[gates[name]])
            network = _balance_table(network, name, sizes)
    return network


def _for_reader(own: Reals, reader: Reals) -> Reals:
    """Sizes for a map whose gains go on to a product or a mean, which needs the bits more."""
    return np.maximum(reader * (own.max() / (reader.max() or 1)), own * _LEAST_OF_OWN)


def _balance_table(network: Network, name: str, sizes: dict[str, Reals]) -> Network:
    """Also brings `sizes` up to date."""
    table = _table(network, name)
    maps = table.inputs[0], name
    sides = [_group_of(network, table, each) for each in maps]
    own = np.stack([table.input_gains, table.output_gains])
    # Sizes in the function's own units. A side that is pinned keeps its gains.
    natural = np.stack([sizes[each] for each in maps]) / own
    if not (natural.max(axis=1) > 0).all():
        return network
    natural = natural.clip(min=natural.max(axis=1, keepdims=True) * _LEAST_SHARE)
    is_open = np.array([side is not None for side in sides])[:, None]
    shared = shared_sizes(np.where(is_open, natural, 1 / own))
    gains = np.where(is_open, shared.max(axis=1, keepdims=True) / shared, own)
    for side, change in zip(sides, gains / own, strict=True):
        if side:
            network = rescale(network, side.layers[0], change)
            sizes |= {each: sizes[each] * gain for each, gain in side.spread(change).items()}
    # Rounding must not tell equal gains apart.
    exact = replace(_table(network, name), input_gains=gains[0], output_gains=gains[1])
    return with_layers(network, [exact])


def _table(network: Network, name: str) -> Table:
    (table,) = (each for each in network.layers if each.name == name and isinstance(each, Table))
    return table


def _group_of(network: Network, table: Table, name: str) -> ScaleGroup | None:
    """The group that can scale the map `name`, which `table` reads or makes."""
    for layer in reversed(network.layers[: network.layers.index(table) + 1]):
        if (group := scale_group(network, layer)) and name in group.places:
            return None if group.ceilings else group
    return None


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
            terms = np.sqrt((squares * by_weight(layer, least[0]) ** 2).sum(axis=0))
            least = [spread, np.maximum(terms, np.abs(layer.bias)) * _LEAST_OF_TERMS]
        elif isinstance(layer, Table):
            results = np.nan_to_num(layer.total(np.linspace(-least[0], least[0], 33)), posinf=0)
            least = [np.abs(results).max(axis=0) * _LEAST_OF_TABLE]
        elif isinstance(layer, Product):
            least = [least[0] * least[1] * _LEAST_OF_TABLE]
        elif isinstance(layer, Pool) and layer.kind == "average":
            least = [least[0] * _LEAST_OF_TABLE]
        elif isinstance(layer, Concat):
            least = [np.concatenate(least)]
        floor = np.max(least, axis=0)
        ends = np.concatenate([calibration.ends(maps[layer.name]), [floor, -floor]])
        sizes[layer.name] = np.abs(told_apart(network, layer, ends)).max(axis=0)
    return sizes
