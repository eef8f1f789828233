"""The reference that defines nearfab's arithmetic. Everything after quantize must equal it.

A quantized network's values are integers times powers of two. Each layer computes in a float type
whose mantissa holds all of its partial sums, so BLAS is exact here in any order of summation.
"""

from collections.abc import Iterator
from typing import assert_never

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nearfab.core.integer import (
    IntegerBorderAverage,
    IntegerLayer,
    IntegerPool,
    IntegerTable,
    lower,
)
from nearfab.core.network import (
    INPUT,
    Activation,
    Add,
    Concat,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
    Product,
    Table,
    Window,
)

Maps = NDArray[np.floating]

_FLOAT32_BITS = 24
_VALUES_PER_BATCH = 1 << 18
"""Small enough for a layer's maps to stay in the processor's cache."""


def logits(network: Network, images: NDArray) -> NDArray[np.float64]:
    """The real-valued logits of images x rows x columns x channels."""
    last = network.layers[-1].name
    batches = [batch[last].reshape(-1, network.classes) for batch in _batches(network, images)]
    return np.concatenate(batches, dtype=np.float64)


def maps(network: Network, images: NDArray) -> dict[str, Maps]:
    """The output of every layer, and of INPUT."""
    batches = list(_batches(network, images))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in network.shapes}


def apply(layer: Layer, inputs: list[Maps]) -> Maps:
    """One layer's output, in the float type of its inputs."""
    kind = inputs[0].dtype
    if isinstance(layer, Table) and layer.output is not None:
        inputs = [inputs[0].astype(np.float64)]  # as `lower` fills its tables
    result = round_to(layer.output, layer.activation(total(layer, inputs)))
    return result.astype(kind, copy=False) if isinstance(layer, Table) else result


def total(layer: Layer, inputs: list[Maps]) -> Maps:
    """A layer's result before its activation and rounding."""
    match layer:
        case Conv():
            return _convolve(layer, *inputs)
        case Pool():
            return _pool(layer, *inputs)
        case Add():
            return sum(inputs[1:], inputs[0])
        case Concat():
            return np.concatenate(inputs, axis=-1)
        case Product():
            return inputs[0] * inputs[1]
        case Table():
            return layer.total(*inputs)
    assert_never(layer)


def activate(activation: Activation, values: Maps) -> Maps:
    return activation(values)


def round_to(grid: Format | None, values: Maps) -> Maps:
    return values if grid is None else grid.round(values)


def windows(window: Window, values: Maps, fill: float = 0) -> Maps:
    """A view by image, output row, output column, kernel row, kernel column and channel."""
    top, left, bottom, right = window.pads
    if any(window.pads):
        pads = ((0, 0), (top, bottom), (left, right), (0, 0))
        values = np.pad(values, pads, constant_values=fill)
    view = sliding_window_view(values, window.kernel, axis=(1, 2))
    return view[:, :: window.stride[0], :: window.stride[1]].transpose(0, 1, 2, 4, 5, 3)


def _batches(network: Network, images: NDArray) -> Iterator[dict[str, Maps]]:
    steps = () if network.input_format is None else lower(network).layers
    wide = {step.layer.name for step in steps if _needs_float64(step)}
    lookups = {step.layer.name: step.lookup for step in steps if isinstance(step, IntegerTable)}
    largest = max(int(np.prod(shape)) for shape in network.shapes.values())
    size = max(_VALUES_PER_BATCH // largest, 1)
    for start in range(0, max(len(images), 1), size):
        batch = images[start : start + size]
        batch = batch.astype(np.result_type(batch.dtype, np.float32))
        found = {INPUT: round_to(network.input_format, batch)}
        for layer in network.layers:
            kind: type[np.floating] = np.float64 if layer.name in wide else np.float32
            inputs = [found[name].astype(kind, copy=False) for name in layer.inputs]
            lookup = lookups.get(layer.name)
            found[layer.name] = lookup(*inputs) if lookup else apply(layer, inputs)
        yield found


def _needs_float64(step: IntegerLayer) -> bool:
    tail = step.tail
    bits = max((tail.total * tail.positive_gain).bits, tail.result.span.bits)
    divides = isinstance(step, IntegerPool) and step.multiplier > 1
    return bits > _FLOAT32_BITS or divides or isinstance(step, IntegerBorderAverage)


def _convolve(conv: Conv, values: Maps) -> Maps:
    view = windows(conv.window, values)
    weights = conv.weights.astype(values.dtype, copy=False)
    rows, columns, inputs, units = weights.shape
    if conv.groups == units and inputs == 1:
        result = np.zeros((*view.shape[:3], units), values.dtype)
        for row, column in np.ndindex(rows, columns):
            result += view[:, :, :, row, column] * weights[row, column, 0]
    else:
        parts = [
            _patches(part) @ kernel.reshape(-1, kernel.shape[-1])
            for part, kernel in zip(
                np.split(view, conv.groups, -1), np.split(weights, conv.groups, -1), strict=True
            )
        ]
        result = parts[0] if conv.groups == 1 else np.concatenate(parts, axis=1)
        result = result.reshape(*view.shape[:3], units)
    result += conv.bias.astype(values.dtype)
    return result


def _patches(view: Maps) -> Maps:
    """One window a row."""
    size = int(np.prod(view.shape[3:]))
    if view.shape[5] == 1:
        # Copying along image rows is several times quicker than along a three-pixel kernel row.
        return view.transpose(3, 4, 5, 0, 1, 2).reshape(size, -1).T
    return view.reshape(-1, size)


def _pool(pool: Pool, values: Maps) -> Maps:
    combine, fill = (np.maximum, -np.inf) if pool.kind == "max" else (np.add, 0.0)
    view = windows(pool.window, values, fill)
    first, *others = (view[:, :, :, row, column] for row, column in np.ndindex(pool.window.kernel))
    result = first.copy()
    for other in others:
        combine(result, other, out=result)
    if pool.skips_padding:
        return result / pool.window.areas(*values.shape[1:3])[..., None].astype(values.dtype)
    return result if pool.kind == "max" else result / pool.window.area
