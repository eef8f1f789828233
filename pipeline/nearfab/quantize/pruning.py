"""Takes channels out of a float network, and sets weights to zero."""

from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images
from nearfab.core.network import Add, Concat, Conv, Network, Pool, Product, Table
from nearfab.core.reference import Maps
from nearfab.quantize import calibration
from nearfab.quantize.channels import Reals, is_depthwise, squared_pull, with_layers
from nearfab.quantize.pixels import pixel_layers

_UNUSED = 1e-7
"""A channel that adds less than this share to its readers' squared input is not worth keeping."""


@dataclass(frozen=True)
class _Path:
    """Where a conv's channels go while they stay apart."""

    followers: list[str]
    """Layers that lose a channel too: depthwise convs, tables, and what makes a gate for it."""
    readers: dict[str, list[str]]
    """For each map at the end, the convs that mix its channels."""
    starts: dict[str, int]
    """Where the channels begin in each map. Only after a concatenation is that not at 0."""


@dataclass(frozen=True)
class _Moments:
    """Of the channels of one map."""

    mean: Reals
    """Zero if a reader pads the map, since a bias cannot then stand for a constant channel."""
    products: Reals
    """Summed over pixels, about `mean`."""

    def part(self, channels: slice) -> "_Moments":
        return _Moments(self.mean[channels], self.products[channels, channels])


def can_lose_channels(network: Network, conv: Conv) -> bool:
    """Groups tie channels together, as residual sums do."""
    return _path(network, conv) is not None


def remove_channels(
    network: Network,
    shares: dict[str, float],
    images: Images,
    unused: int = 0,
    only: dict[str, NDArray[np.bool_]] | None = None,
) -> Network:
    """Removes the given share of each named conv's channels.

    Those go that the rest predict best, and their readers take that prediction in their place.
    With `unused`, those that add nothing go too, down to a multiple of that number. With `only`,
    a channel must also be marked there in each map where a weight reads it.
    """
    named = [
        conv for conv in network.convs if conv.name in shares and (shares[conv.name] or unused)
    ]
    paths = {conv.name: path for conv in named if (path := _path(network, conv))}
    if not paths:
        return network
    convs = {conv.name: conv for conv in network.convs}
    ends = {name: names for path in paths.values() for name, names in path.readers.items()}
    moments = {
        layer.name: _moments(maps[layer.name], [convs[name] for name in ends[layer.name]])
        for layer, maps in calibration.walk(network, images)
        if layer.name in ends
    }
    tables = {layer.name: layer for layer in network.layers if isinstance(layer, Table)}
    left = {end: np.arange(network.shapes[end][2]) for end in ends}
    # From the last layer back, so that a channel which only feeds removed ones goes as well.
    for name, path in reversed(paths.items()):
        count, parts, places, pulls = convs[name].units, [], [], []
        stays = np.zeros(count, bool)
        for end, names in path.readers.items():
            start = path.starts[end]
            parts.append(moments[end].part(slice(start, start + count)))
            places.append(int(np.searchsorted(left[end], start)))
            pulls.append(squared_pull([convs[n] for n in names])[places[-1] :][:count])
            if only:
                stays |= ~only[end][start : start + count] & (pulls[-1] > 0)
        products, least = np.stack([part.products for part in parts]), round(count * shares[name])
        kept, rebuilds = _choose(products, np.stack(pulls), least, unused, stays)
        if len(kept) == count:
            continue
        for each in (name, *path.followers):
            if each in tables:
                tables[each] = tables[each].for_channels(np.array(kept))
                continue
            conv = convs[each]
            weights, bias = conv.weights[..., kept], conv.bias[kept]
            convs[each] = replace(
                conv, weights=weights, bias=bias, groups=min(conv.groups, len(kept))
            )
        for end, part, place, rebuild in zip(path.readers, parts, places, rebuilds, strict=True):
            left[end] = np.delete(left[end], place + np.delete(np.arange(count), kept))
            for reader in path.readers[end]:
                convs[reader] = _without_inputs(convs[reader], place, kept, rebuild, part.mean)
    return with_layers(network, [*convs.values(), *tables.values()])


def _path(network: Network, conv: Conv) -> _Path | None:
    path = _Path([], {}, {conv.name: 0})
    starts = path.starts
    for layer in network.layers:
        if not (carried := [name for name in layer.inputs if name in starts]):
            continue
        start, is_whole = starts[carried[0]], network.shapes[carried[0]][2] == conv.units
        match layer:
            case Conv(groups=1):
                path.readers.setdefault(layer.inputs[0], []).append(layer.name)
                continue
            case Conv():
                passes = is_whole and is_depthwise(layer) and layer.units == layer.groups
                path.followers.append(layer.name)
            case Table():
                passes = is_whole
                path.followers.append(layer.name)
            case Pool() | Add():
                passes = len(layer.inputs) == 1
            case Concat():
                passes = len(carried) == 1
                before = layer.inputs[: layer.inputs.index(carried[0])]
                start += sum(network.shapes[name][2] for name in before)
            case Product():
                gate = [] if len(carried) == 2 else _gate(network, layer.inputs[1])
                passes = is_whole and carried[0] == layer.inputs[0] and gate is not None
                path.followers.extend(gate or ())
            case _:
                assert_never(layer)
        if not passes:
            return None
        starts[layer.name] = start
    is_free = conv.groups == 1 and path.readers and network.layers[-1].name not in starts
    return path if is_free and conv.name not in pixel_layers(network) else None


def _gate(network: Network, name: str) -> list[str] | None:
    """The tables and the conv that make a product's second input, if nothing else reads them."""
    if sum(layer.inputs.count(name) for layer in network.layers) > 1:
        return None
    match [layer for layer in network.layers if layer.name == name]:
        case [Conv(groups=1)]:
            return [name]
        case [Table() as table] if before := _gate(network, table.inputs[0]):
            return [*before, name]
    return None


def _moments(values: Maps, readers: list[Conv]) -> _Moments:
    pixels = values.reshape(-1, values.shape[-1])
    mean = values.mean(axis=0, dtype=np.float64).mean(axis=(0, 1))
    if any(any(reader.pads) for reader in readers):
        mean = np.zeros_like(mean)
    pixels = pixels - mean.astype(np.float32)
    products = (pixels.T @ pixels).astype(np.float64)
    # Few pixels for many channels show correlations that are not there: trust them less.
    damping = products.diagonal() * (1e-4 + 0.25 * len(mean) / len(pixels))
    return _Moments(mean, products + np.diag(damping + products.max() * 1e-12 + 1e-30))


def _choose(
    products: Reals, pull: Reals, least: int, unused: int, stays: NDArray[np.bool_]
) -> tuple[list[int], Reals]:
    """The channels to keep, and for each map the matrix that rebuilds all channels from them."""
    maps, count = pull.shape
    negligible = _UNUSED * (products.diagonal(axis1=1, axis2=2) * pull).sum()
    inverse, kept = np.linalg.inv(products), list(range(count))
    rebuild = np.tile(np.eye(count), (maps, 1, 1))
    chosen = (kept.copy(), rebuild.copy())
    while len(kept) > 1:
        weight = np.einsum("mkc,mc->mk", rebuild[:, kept] ** 2, pull)
        harm = (weight / inverse.diagonal(axis1=1, axis2=2)[:, kept]).sum(axis=0)
        harm[stays[kept]] = np.inf
        is_asked = count - len(kept) < least
        if not (is_asked or (unused and harm.min() <= negligible)):
            break
        gone = kept.pop(int(harm.argmin()))
        share = inverse[:, gone, :, None] / inverse[:, gone, gone, None, None]
        rebuild -= share * rebuild[:, None, gone]
        inverse -= share * inverse[:, None, gone]
        if is_asked or len(kept) % unused == 0:
            chosen = (kept.copy(), rebuild[:, kept])
    return chosen


def _without_inputs(reader: Conv, start: int, kept: list[int], rebuild: Reals, mean: Reals) -> Conv:
    """`kept` counts from the reader's input `start`."""
    before, own, after = np.split(reader.weights, [start, start + len(mean)], axis=2)
    # The user's own pruning stays: a zero weight does not take over another's work.
    new = (rebuild @ own) * (own[:, :, kept] != 0)
    lost = mean @ own.sum(axis=(0, 1)) - mean[kept] @ new.sum(axis=(0, 1))
    weights = np.concatenate([before, new, after], axis=2, dtype=np.float32)
    return replace(reader, weights=weights, bias=reader.bias + lost)


def zero_smallest(network: Network, sparsity: dict[str, float]) -> Network:
    """Magnitude pruning in one go. `aware.prune` does it gradually, and recovers more."""

    def pruned(conv: Conv) -> Conv:
        ranks = np.abs(conv.weights).ravel().argsort().argsort().reshape(conv.weights.shape)
        return replace(conv, weights=conv.weights * (ranks >= sparsity[conv.name] * ranks.size))

    return with_layers(network, [pruned(conv) for conv in network.convs if conv.name in sparsity])
