"""An int8 model that has nothing but its ranges."""

import numpy as np

from nearfab.core import reference
from nearfab.core.network import INPUT
from nearfab.quantize.from_ranges import requantize
from nearfab.quantize.synthetic import synthetic_images
from nearfab.quantize.target import Target
from tests.quantize.floats import relative_error
from tests.quantize.test_deep import SHAPE, UNITS, UNSEEN, Stack


def ranges_of(network):
    maps = reference.maps(network, UNSEEN)
    return {e.name: (min(maps[e.name].min(), 0), maps[e.name].max()) for e in network.layers}


def test_what_the_calibration_images_never_show_is_kept_and_only_proven_dead_channels_go():
    stack, alive = Stack(), np.arange(UNITS) < 12
    first = stack.conv(INPUT, np.where(alive, 1, 1e-30), bias=np.where(alive, -0.5, -0.1))
    network = stack.finish(first)
    dull = np.random.default_rng(0).integers(126, 130, (32, *SHAPE), np.uint8)
    assert not reference.maps(network, dull)[first].any()
    result = requantize(network, ranges_of(network), dull, {}, Target())
    assert result.shapes[first][2] == 12
    assert relative_error(*(reference.logits(n, UNSEEN) for n in (result, network))) < 0.03


def test_synthetic_images_are_as_strong_as_the_ranges_allow():
    stack = Stack()
    network = stack.finish(stack.conv(INPUT))
    top = ranges_of(network)["conv0"][1] / 5
    images = synthetic_images(network, {"conv0": (0, top)}, 32, seed=0)
    assert 0.8 * top < reference.maps(network, images)["conv0"].max() < 1.2 * top
