"""Takes channels out of a float network, and sets weights to zero."""

from dataclasses import replace

import numpy as np

from nearfab.core import reference
from nearfab.core.dataset import Images
from nearfab.core.network import Conv, Network
from nearfab.quantize.channels import readers, squared_pull, with_layers
from nearfab.quantize.rounding import Reals

_UNUSED = 1e-7
"""A channel that adds less than this share to its readers' squared input is not worth keeping."""


def can_lose_channels(network: Network, conv: Conv) -> bool:
    """Groups tie channels together, as residual sums do."""
    reading = readers(network, conv)
    return bool(reading) and all(each.groups == 1 for each in (conv, *reading))


def remove_channels(
    network: Network, shares: dict[str, float], images: Images, unused: bool = False
) -> Network:
    """Removes the given share of each named conv's channels, and if `unused`, all that add nothing.

    Those go that the rest predict best, and their readers take that prediction in their place.
    """
    names = [c.name for c in network.convs if c.name in shares and (shares[c.name] or unused)]
    maps = reference.maps(network, images) if names else {}
    for name in names:
        conv = next(conv for conv in network.convs if conv.name == name)
        reading = readers(network, conv)
        values = maps[reading[0].inputs[0]].reshape(-1, conv.units)
        pull = squared_pull(reading)
        least = round(conv.units * shares[name])
        kept, rebuild = _choose((values.T @ values).astype(np.float64), pull, least, unused)
        changed = [replace(conv, weights=conv.weights[..., kept], bias=conv.bias[kept])]
        for reader in reading:
            # The user's own pruning stays: a zero weight does not take over another's work.
            weights = (rebuild @ reader.weights) * (reader.weights[:, :, kept] != 0)
            changed.append(replace(reader, weights=weights))
        network = with_layers(network, changed)
    return network


def _choose(moments: Reals, pull: Reals, least: int, unused: bool) -> tuple[list[int], Reals]:
    """The channels to keep, and the matrix that rebuilds all channels from them."""
    count = len(moments)
    moments = moments + np.diag(moments.diagonal() * 1e-4 + moments.max() * 1e-12 + 1e-30)
    negligible = unused * _UNUSED * (moments.diagonal() * pull).sum()
    inverse, kept, rebuild = np.linalg.inv(moments), list(range(count)), np.eye(count)
    while len(kept) > 1:
        harm = (rebuild[kept] ** 2 @ pull) / inverse.diagonal()[kept]
        if count - len(kept) >= least and harm.min() > negligible:
            break
        gone = kept.pop(int(harm.argmin()))
        share = inverse[gone] / inverse[gone, gone]
        rebuild -= np.outer(share, rebuild[gone])
        inverse -= np.outer(share, inverse[gone])
    return kept, rebuild[kept]


def zero_smallest(network: Network, sparsity: dict[str, float]) -> Network:
    """Magnitude pruning in one go. `aware.prune` does it gradually, and recovers more."""

    def pruned(conv: Conv) -> Conv:
        ranks = np.abs(conv.weights).ravel().argsort().argsort().reshape(conv.weights.shape)
        return replace(conv, weights=conv.weights * (ranks >= sparsity[conv.name] * ranks.size))

    return with_layers(network, [pruned(conv) for conv in network.convs if conv.name in sparsity])
