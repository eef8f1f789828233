"""What the shared engine's tests have in common."""

import numpy as np
import pytest

from nearfab.accelerator.sketch import sketch
from nearfab.core import reference
from nearfab.core.chip import Chip
from nearfab.core.recipe import Recipe
from nearfab.sim.core import CoreSimulation
from tests.strategies import random_images

ROOMY = Chip(family="ecp5", luts=10**6, dsps=20, brams=2000, clock_mhz=50)


def sketched(steps, shape, bits=6, classes=3):
    recipe = Recipe.parse({"layers": [*steps, {"type": "dense"}]}, "test")
    return sketch(recipe.network(shape, classes), bits, 8)


def check_core(plan, folder):
    """The core in `folder` is exact, with and without stalls, and takes the planned cycles."""
    network, core = plan.model.network, CoreSimulation(folder)
    images = random_images(network.input_shape, 5)
    results = core.run(images)
    for found in (results, core.run(images, 0.4, 0.8)):
        np.testing.assert_array_equal(found.logits, reference.logits(network, images))
    assert results.interval_cycles == pytest.approx(plan.interval_cycles, rel=0.05)
    assert results.latency_cycles == pytest.approx(plan.latency_cycles, rel=0.05)
