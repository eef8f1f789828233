"""Finds the functions of one value that a model spells out, such as x * relu6(x + 3) / 6."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from nearfab.core.functions import Formula, X
from nearfab.core.integer import MAX_WEIGHT_BITS, unit_bits
from nearfab.core.network import LINEAR, Activation, Add, Conv, Layer, Network, Product, Table

MAX_FORMULA_SIZE = 100
"""A longer chain becomes several tables."""


def formula_of(layer: Layer) -> Formula | None:
    """What a layer does ahead of its activation, if it does the same to each value by itself."""
    if isinstance(layer, Add) and len(layer.inputs) == 1:
        return X
    if isinstance(layer, Table) and isinstance(layer.function, Formula):
        plain = (layer.input_gains == 1).all() and (layer.output_gains == 1).all()
        return layer.function if plain else None
    if isinstance(layer, Conv) and layer.is_affine:
        same = not (np.ptp(layer.weights) or np.ptp(layer.bias))
        return scaling(float(layer.weights.flat[0]), layer.bias[0]) if same else None
    return None


def scaling(scale: float, offset: float) -> Formula:
    scaled = X if scale == 1 else X * float(scale)
    return scaled + float(offset) if offset else scaled


def activated(formula: Formula, activation: Activation) -> Formula:
    if activation.slope == 0:
        formula = Formula("maximum", (formula, 0.0))
    elif activation.slope != 1:
        outer = "maximum" if activation.slope < 1 else "minimum"
        formula = Formula(outer, (formula, formula * activation.slope))  # type: ignore[arg-type]
    if activation.ceiling is not None:
        formula = Formula("minimum", (formula, activation.ceiling))
    return formula


@dataclass(frozen=True)
class _Chain:
    """A layer's output as a function of an earlier layer's."""

    formula: Formula
    needs_table: bool

    def after(self, inner: "_Chain") -> "_Chain":
        return _Chain(self.formula.of(inner.formula), self.needs_table or inner.needs_table)


def with_tables(network: Network) -> Network:
    """Makes a Table of each sum or product whose terms are all functions of the same value.

    A quantized network keeps those that integers compute exactly as they stand.
    """
    links: dict[str, tuple[str, _Chain]] = {}
    layers = []
    for layer in network.layers:
        source, formula = layer.inputs[0], formula_of(layer)
        link = formula and _Chain(formula, _needs_table(layer, network))
        if not link and isinstance(layer, Add | Product) and (joined := _joined(layer, links)):
            source, link = joined
            if link.needs_table or _needs_table(layer, network):
                table = Table.plain(layer.name, source, link.formula, network.shapes[source][2])
                layer = replace(table, activation=layer.activation, output=layer.output)
                link = replace(link, needs_table=True)
        if link and layer.output is None:
            whole = activated(link.formula, layer.activation)
            links[layer.name] = source, replace(link, formula=whole)
        layers.append(layer)
    return replace(network, layers=tuple(layers))


def _needs_table(layer: Layer, network: Network) -> bool:
    if network.input_format is None:
        return isinstance(layer, Table | Product) or layer.activation != LINEAR
    if isinstance(layer, Conv):
        return bool(unit_bits(layer.weights).max() > MAX_WEIGHT_BITS)
    return isinstance(layer, Table)


def _joined(
    layer: Add | Product, links: dict[str, tuple[str, _Chain]]
) -> tuple[str, _Chain] | None:
    """The latest map of which all inputs are functions, and the layer as a function of it."""
    first, *others = ancestries = [_ancestry(name, links) for name in layer.inputs]
    source = next((name for name in first if all(name in other for other in others)), None)
    if source is None:
        return None
    terms = [ancestry[source] for ancestry in ancestries]
    if sum(term.formula.size + 1 for term in terms) > MAX_FORMULA_SIZE:
        return None
    combine = Formula.__add__ if isinstance(layer, Add) else Formula.__mul__
    formula = reduce(combine, (term.formula for term in terms))
    return source, _Chain(formula, any(term.needs_table for term in terms))


def _ancestry(name: str, links: dict[str, tuple[str, _Chain]]) -> dict[str, _Chain]:
    """A map as a function of itself, and of each one further up its chain."""
    chain = _Chain(X, False)
    found = {name: chain}
    while name in links and max(chain.formula.size, len(found)) <= MAX_FORMULA_SIZE:
        name, link = links[name]
        found[name] = chain = chain.after(link)
    return found
