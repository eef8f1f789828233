from typing import get_args

from nearfab.core import network
from tests.strategies import EXTRA_BLOCKS, random_network


def test_the_random_networks_hold_every_kind_of_layer():
    """Every package is tested on them, so a new kind then fails wherever it is still missing."""
    networks = [random_network(seed, extra=EXTRA_BLOCKS) for seed in range(20)]
    drawn = {type(layer) for drawn in networks for layer in drawn.layers}
    assert drawn == set(get_args(network.Layer)), "extend tests/strategies.py"
