from typing import get_args

from nearfab.core import network
from tests.strategies import random_network

FLOAT_ONLY = {network.ResponseNorm}


def test_the_random_networks_hold_every_kind_of_layer():
    """Every package is tested on them, so a new kind then fails wherever it is still missing."""
    drawn = {type(layer) for seed in range(10) for layer in random_network(seed).layers}
    assert drawn == set(get_args(network.Layer)) - FLOAT_ONLY, "extend tests/strategies.py"
