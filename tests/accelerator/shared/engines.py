"""What the shared engine's tests have in common."""

from nearfab.accelerator.sketch import sketch
from nearfab.core.chip import Chip
from nearfab.core.recipe import Recipe

ROOMY = Chip(family="ecp5", luts=10**6, dsps=20, brams=2000, clock_mhz=50)


def sketched(steps, shape, bits=6, classes=3):
    recipe = Recipe.parse({"layers": [*steps, {"type": "dense"}]}, "test")
    return sketch(recipe.network(shape, classes), bits, 8)
