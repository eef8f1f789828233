"""Recipes near a given one: wider, narrower, more regularised, or able to fit a board."""

import math
from collections.abc import Callable

from nearfab.core.network import INPUT, Shape
from nearfab.core.recipe import AnyStep, Conv, Dropout, Recipe, Weighted
from nearfab.core.settings.train import Method

_NARROWINGS = (1, 3 / 4, 1 / 2, 1 / 3, 1 / 4, 1 / 6, 1 / 8, 1 / 12, 1 / 16, 1 / 32, 1 / 64)


def widened(recipe: Recipe, factor: float, shape: Shape) -> Recipe:
    """Every hidden layer's units times `factor`, in multiples that grouped convs can divide.

    A pretrained recipe stays as it is, since its weights have their own widths.
    """
    if recipe.pretrained:
        return recipe
    convs = [step for step in recipe.layers if isinstance(step, Conv)]
    multiple = math.lcm(*(conv.groups for conv in convs if conv.groups != conv.units))
    layers: list[AnyStep] = []
    channels, widths = shape[2], {INPUT: shape[2]}
    for step, named in zip(recipe.layers[: _classifier(recipe)], recipe.steps(1), strict=False):
        channels = widths[step.input] if step.input else channels
        if isinstance(step, Weighted) and step.units:
            change = {"units": max(round(step.units * factor / multiple), 1) * multiple}
            if isinstance(step, Conv) and 1 < step.groups == step.units:  # Depthwise.
                change = {"units": channels, "groups": channels}
            step, channels = step.model_copy(update=change), change["units"]
        layers.append(step)
        widths[named.name] = channels
    return recipe.model_copy(update={"layers": (*layers, *recipe.layers[len(layers) :])})


def regularised(recipe: Recipe, method: Method) -> tuple[Recipe, Method]:
    """More dropout ahead of the classifier, and twice the weight decay."""
    *hidden, last = recipe.layers[: _classifier(recipe) + 1]
    dropout = hidden.pop() if hidden and isinstance(hidden[-1], Dropout) else Dropout(rate=0)
    assert isinstance(dropout, Dropout)
    dropout = dropout.model_copy(update={"rate": round(1 - (1 - dropout.rate) * 0.8, 2)})
    layers = (*hidden, dropout, last, *recipe.layers[_classifier(recipe) + 1 :])
    decay = 2 * (method.weight_decay or 0)
    return recipe.model_copy(update={"layers": layers}), method.model_copy(
        update={"weight_decay": decay}
    )


def nearest_that_fits(recipe: Recipe, shape: Shape, fits: Callable[[Recipe], bool]) -> str | None:
    """The smallest change after which `fits` holds, in words, if there is one."""
    for factor in () if recipe.pretrained else _NARROWINGS:
        if fits(widened(recipe, factor, shape)):
            return f"with {factor:.0%} of the units in each hidden layer" if factor < 1 else None
    return None


def _classifier(recipe: Recipe) -> int:
    return max(n for n, step in enumerate(recipe.layers) if isinstance(step, Weighted))
