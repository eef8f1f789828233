"""Gives the tables of a model that others quantized the formats that its file leaves open.

Such a model may apply a function to a wide sum, or leave its results unrounded.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nearfab.core.functions import Lookup
from nearfab.core.integer import MAX_TABLE_INPUT_BITS, Grid, input_grid, lower_layer
from nearfab.core.network import INPUT, Add, Format, Layer, Network, Table

_RESULT_BITS = 16
_SAMPLES = 1 << 14


def with_table_formats(network: Network) -> Network:
    if not any(isinstance(layer, Table) for layer in network.layers):
        return network
    grids, layers = {INPUT: input_grid(network)}, []
    for original in network.layers:
        name = f"{original.name}_input"
        while name in network.shapes:
            name += "_"
        source = grids[original.inputs[0]]
        for layer in bounded(original, source, name) if isinstance(original, Table) else [original]:
            inputs = tuple(grids[each] for each in layer.inputs)
            grids[layer.name] = lower_layer(layer, inputs).tail.result
            layers.append(layer)
    return replace(network, layers=tuple(layers))


def bounded(table: Table, source: Grid, rounder: str) -> list[Layer]:
    """`table` with an output format, behind a layer named `rounder` if its input is too wide."""
    low, high = np.ldexp([source.span.low, source.span.high], source.exponent)
    if table.output is None and not isinstance(table.function, Lookup):
        results = _results(table, np.linspace(low, high, _SAMPLES))
        table = replace(table, output=_holding(results[np.isfinite(results)], _RESULT_BITS))
    if source.span.bits <= MAX_TABLE_INPUT_BITS:
        return [table]
    # The span of a sum is far wider than the stretch on which a sigmoid, say, still changes.
    inputs = np.linspace(low, high, _SAMPLES)
    changes = np.flatnonzero(np.diff(_results(table, inputs), axis=0).any(axis=1))
    ends = inputs[[changes[0], changes[-1] + 1]] if len(changes) else inputs[[0, -1]]
    grid = _holding(ends, MAX_TABLE_INPUT_BITS)
    grid = replace(grid, exponent=max(grid.exponent, source.exponent))
    return [Add(name=rounder, inputs=table.inputs, output=grid), replace(table, inputs=(rounder,))]


def _results(table: Table, inputs: NDArray[np.float64]) -> NDArray[np.floating]:
    """By input, and then by each distinct kind of channel."""
    results = table.activation(table.for_channels(table.kinds()[0]).total(inputs[:, None]))
    return table.output.round(results) if table.output else results


def _holding(values: NDArray[np.floating], bits: int) -> Format:
    """The finest format that reaches as far as `values` do, to within a step."""
    signed, reach = bool((values < 0).any()), np.abs(values).max(initial=0) or 1.0
    return Format(bits, signed, math.ceil(math.log2(reach)) - (bits - signed), "even")
