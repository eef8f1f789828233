"""A network as dense layers in a row, with steps on single values before and between them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import (
    IntegerAdd,
    IntegerConv,
    IntegerLayer,
    IntegerNetwork,
    Integers,
    IntegerTable,
    Span,
    Tail,
)
from nearfab.core.network import INPUT, Shape, Window


@dataclass(frozen=True, eq=False)
class Affine:
    """tail(value x gains[channel] + biases[channel])"""

    takes: Span
    gains: Integers
    biases: Integers
    tail: Tail

    @property
    def rounds(self) -> bool:
        """Whether its tail changes any value."""
        tail = self.tail
        leaks = tail.negative_gain != tail.positive_gain
        return leaks or tail.shift != 0 or tail.result.span != tail.total

    def then(self, other: Affine) -> Affine:
        biases = self.biases * other.gains + other.biases
        return replace(other, takes=self.takes, gains=self.gains * other.gains, biases=biases)


Step = Affine | IntegerTable


@dataclass(eq=False)
class Dense:
    name: str
    weights: Integers
    """Inputs x units."""
    takes: Span
    scaling: Affine
    """Of its sums."""
    steps: list[Step] = field(default_factory=list)

    @property
    def inputs(self) -> int:
        return self.weights.shape[0]

    @property
    def units(self) -> int:
        return self.weights.shape[1]


@dataclass(frozen=True, eq=False)
class Chain:
    samples: Span
    first_steps: list[Step]
    layers: list[Dense]


def chain_of(model: IntegerNetwork) -> Chain:
    found, before = Chain(model.grids[INPUT].span, [], []), INPUT
    for step in model.layers:
        layer, shape = step.layer, model.network.shapes[before]
        if layer.inputs != (before,):
            raise DoesNotFit(f"It runs no branches, and layer {layer.name!r} is in one")
        before, last = layer.name, found.layers[-1] if found.layers else None
        each = _on_single_values(step, shape)
        if each is None:
            found.layers.append(_dense(step, shape))
        elif last is None:
            found.first_steps.append(each)
        elif isinstance(each, Affine) and not (last.steps or last.scaling.rounds):
            last.scaling = last.scaling.then(each)
        else:
            last.steps.append(each)
    if not found.layers:
        raise DoesNotFit("It runs dense layers, and the network has none")
    return found


def _on_single_values(step: IntegerLayer, shape: Shape) -> Step | None:
    takes = step.inputs[0].span
    match step:
        case IntegerTable():
            return step
        case IntegerAdd():
            return Affine(takes, np.ones(1, np.int64), np.zeros(1, np.int64), step.tail)
        case IntegerConv(layer=conv) if (
            conv.window == Window((1, 1)) and conv.groups == conv.units == shape[2]
        ):
            return Affine(takes, step.weights.ravel() << step.shifts, step.bias, step.tail)
    return None


def _dense(step: IntegerLayer, shape: Shape) -> Dense:
    name = step.layer.name
    if not (isinstance(step, IntegerConv) and step.layer.is_dense(shape)):
        raise DoesNotFit(f"It runs only dense layers, and layer {name!r} is not one")
    weights = step.weights.reshape(-1, step.layer.units)
    scaling = Affine(step.sums, 1 << step.shifts, step.bias, step.tail)
    return Dense(name, weights, step.inputs[0].span, scaling)
