"""Changes to the scales of a float network's channels that leave its function as it is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from nearfab.core.network import (
    INPUT,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    Table,
)
from nearfab.quantize.pixels import pixel_layers

Reals = NDArray[np.floating]
Places = NDArray[np.intp]

_UNTIED = -1


@dataclass(frozen=True)
class ScaleGroup:
    """Maps whose channels must be scaled together.

    Convs and tables can give a channel any gain, and undo any. All other layers pass it on: pools,
    concatenations, products, and sums, which tie the gains of all their terms.
    """

    layers: list[Layer]
    """Those that make the maps, in the network's order. The first is a conv or a table."""
    places: dict[str, Places]
    """For each channel of each map, which of the first map's channels it follows, if any."""
    readers: list[Conv]
    tables: list[Table]
    """Those that read the maps."""

    @property
    def ceilings(self) -> dict[str, float]:
        ceilings = {layer.name: layer.activation.ceiling for layer in self.layers}
        return {name: ceiling for name, ceiling in ceilings.items() if ceiling is not None}

    @property
    def touches_table(self) -> bool:
        return bool(self.tables) or any(isinstance(layer, Table) for layer in self.layers)

    def spread(self, gain: Reals) -> dict[str, Reals]:
        """The gains of each map, from those of the first."""
        return {name: np.append(gain, 1)[places] for name, places in self.places.items()}

    def gathered(self, values: Iterable[tuple[str, Reals]], combine: np.ufunc) -> Reals:
        """Combines figures for the channels of named maps, none negative, into the first map's."""
        result = np.zeros(len(self.places[self.layers[0].name]) + 1)
        for name, by_channel in values:
            combine.at(result, self.places[name], by_channel)
        return result[:_UNTIED]


def with_layers(network: Network, changed: Iterable[Layer]) -> Network:
    by_name = {layer.name: layer for layer in changed}
    return replace(network, layers=tuple(by_name.get(old.name, old) for old in network.layers))


def is_depthwise(conv: Conv) -> bool:
    """Whether each unit reads one of several channels."""
    return conv.groups > 1 and conv.weights.shape[2] == 1


def scale_group(network: Network, source: Layer) -> ScaleGroup | None:
    """The group that starts at `source`. None if it starts earlier, or if its scale is pinned."""
    if not isinstance(source, Conv | Table) or (places := _tied(network, source.name)) is None:
        return None
    layers = [layer for layer in network.layers if layer.name in places]
    pinned = {INPUT, network.layers[-1].name, *pixel_layers(network)}
    if layers[0].name != source.name or places.keys() & pinned:
        return None
    reading = [layer for layer in network.layers if layer.inputs[0] in places]
    readers = [layer for layer in reading if isinstance(layer, Conv)]
    tables = [layer for layer in reading if isinstance(layer, Table)]
    # Each table layer sorts its channels into a few gains, so it must have them to itself.
    ends = [table.inputs[0] for table in tables] + [t.name for t in layers if isinstance(t, Table)]
    ceilings = [layer.name for layer in layers if layer.activation.ceiling is not None]
    is_whole = all(np.array_equal(places[name], places[source.name]) for name in ends + ceilings)
    if len(ends) > 1 or not is_whole or not (readers or tables):
        return None
    return ScaleGroup(layers, places, readers, tables)


def _tied(network: Network, source: str) -> dict[str, Places] | None:
    """The channels that follow those of `source`. None if any would have to follow two."""
    places = {source: np.arange(network.shapes[source][2])}

    def of(name: str) -> Places:
        return places[name] if name in places else np.full(network.shapes[name][2], _UNTIED)

    count = 0
    while count < (count := sum(int((each >= 0).sum()) for each in places.values())):
        for layer in network.layers:
            if places.keys().isdisjoint({layer.name, *layer.inputs}):
                continue
            own, inputs = of(layer.name), [of(name) for name in layer.inputs]
            match layer:
                case Conv() | Table():
                    continue
                case Pool() | Add():
                    own = np.max([own, *inputs], axis=0)
                    inputs = [own] * len(inputs)
                case Concat():
                    own = np.maximum(own, np.concatenate(inputs))
                    inputs = np.split(own, np.cumsum([len(each) for each in inputs[:-1]]))
                case Product():
                    first, second = inputs
                    if ((first >= 0) & (second >= 0)).any():
                        return None
                    own = np.max([own, first, second], axis=0)
                    inputs = [np.where(second < 0, own, first), np.where(second < 0, second, own)]
                case _:
                    assert_never(layer)
            for name, new in zip((layer.name, *layer.inputs), (own, *inputs), strict=True):
                if ((of(name) >= 0) & (new >= 0) & (of(name) != new)).any():
                    return None
                if (new >= 0).any():
                    places[name] = np.maximum(of(name), new)
    return places


def takes_any_gains(network: Network, conv: Conv) -> bool:
    """Whether later layers can undo any positive gain on each of a conv's channels."""
    group = scale_group(network, conv)
    return group is not None and not group.ceilings and not group.touches_table


def squared_pull(readers: list[Conv]) -> Reals:
    """For each channel of a map, the sum of the squared weights that read it."""
    grouped = (c.weights.reshape(c.window.area, c.weights.shape[2], c.groups, -1) for c in readers)
    return np.sum([np.einsum("aigu,aigu->gi", w, w, dtype=np.float64).ravel() for w in grouped], 0)


def rescale(network: Network, source: Layer, gain: Reals) -> Network:
    """Multiplies each channel of a layer's group by its gain, and divides where it is read."""
    group = scale_group(network, source)
    assert group is not None
    gains = group.spread(gain)
    touched = {layer.name: layer for layer in (*group.layers, *group.readers, *group.tables)}
    changed: list[Layer] = []
    for name, layer in touched.items():
        given = gains.get(layer.inputs[0], np.ones(network.shapes[layer.inputs[0]][2]))
        own = gains.get(name, np.ones(network.shapes[name][2]))
        if isinstance(layer, Conv):
            factors = (own / by_weight(layer, given)).astype(np.float32)
            bias = layer.bias * own.astype(np.float32)
            changed.append(replace(layer, weights=layer.weights * factors, bias=bias))
        elif isinstance(layer, Table):
            ends = layer.input_gains * given, layer.output_gains * own
            changed.append(replace(layer, input_gains=ends[0], output_gains=ends[1]))
    return with_layers(network, changed)


def rescale_whole(network: Network, source: Layer, factor: float) -> Network:
    """The same gain for all channels, which a ceiling can follow."""
    group = scale_group(network, source)
    assert group is not None
    raised = (
        replace(layer, activation=replace(layer.activation, ceiling=ceiling * factor))
        for layer in group.layers
        if (ceiling := layer.activation.ceiling) is not None
    )
    gain = np.full(network.shapes[source.name][2], factor)
    return rescale(with_layers(network, raised), source, gain)


def by_weight(reader: Conv, by_channel: Reals) -> Reals:
    """A value for each of a conv's input channels, laid out as its inputs x units."""
    return by_channel.reshape(reader.groups, -1).T.repeat(reader.units // reader.groups, axis=1)
