"""Backpropagation through a float network, in NumPy."""

from collections.abc import Callable, Iterator
from typing import assert_never

import numpy as np

from nearfab.core import reference
from nearfab.core.network import (
    INPUT,
    Activation,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    Table,
    Window,
)
from nearfab.core.reference import Maps
from nearfab.quantize.channels import is_depthwise


def backward(
    network: Network, maps: dict[str, Maps], at_logits: Maps
) -> Iterator[tuple[Layer, Maps, Maps]]:
    """Each layer, from the last, with the gradients at its output and at its total."""
    last = network.layers[-1].name
    pending: dict[str, Maps] = {last: at_logits.reshape(maps[last].shape).astype(np.float32)}
    for layer in reversed(network.layers):
        output = maps[layer.name]
        at_output = pending.pop(layer.name) if layer.name in pending else np.zeros_like(output)
        at_total = _through_activation(layer.activation, output, at_output)
        yield layer, at_output, at_total
        inputs = [maps[name] for name in layer.inputs]
        for place, name in enumerate(layer.inputs):
            if name != INPUT:
                at_input = _through_total(layer, inputs, place, at_total)
                pending[name] = pending[name] + at_input if name in pending else at_input


def _through_activation(activation: Activation, output: Maps, gradient: Maps) -> Maps:
    if activation.slope == 0:
        gradient = gradient * (output > 0)
    elif activation.slope != 1:
        gradient = np.where(output > 0, gradient, gradient * activation.slope)
    return gradient if activation.ceiling is None else gradient * (output < activation.ceiling)


def _through_total(layer: Layer, inputs: list[Maps], place: int, gradient: Maps) -> Maps:
    """The gradient at the input that has this place."""
    values = inputs[place]
    match layer:
        case Conv():
            return _through_conv(layer, values, gradient)
        case Pool():
            return _through_pool(layer, values, gradient)
        case Add():
            return gradient
        case Concat():
            start = sum(each.shape[3] for each in inputs[:place])
            return gradient[..., start : start + values.shape[3]]
        case Product():
            spread = gradient * inputs[1 - place]
            return spread if spread.shape == values.shape else spread.sum((1, 2), keepdims=True)
        case Table():
            return gradient * _slope(layer, values)
    assert_never(layer)


def _slope(table: Table, values: Maps) -> Maps:
    step = (np.finfo(values.dtype).eps ** (1 / 3) * table.input_gains).astype(values.dtype)
    return np.nan_to_num((table.total(values + step) - table.total(values - step)) / (2 * step))


def _through_conv(conv: Conv, values: Maps, gradient: Maps) -> Maps:
    weights = conv.weights.astype(np.float32, copy=False)
    by_group = gradient.reshape(-1, conv.groups, conv.units // conv.groups).transpose(1, 0, 2)

    def tap(row: int, column: int) -> Maps:
        if is_depthwise(conv) and conv.groups == conv.units:
            return gradient * weights[row, column, 0]
        kernel = weights[row, column].T.reshape(conv.groups, -1, weights.shape[2])
        return (by_group @ kernel).transpose(1, 0, 2).reshape(*gradient.shape[:3], -1)

    return _scatter(conv.window, values, tap)


def _through_pool(pool: Pool, values: Maps, gradient: Maps) -> Maps:
    if pool.kind == "average":
        areas = pool.window.areas(*values.shape[1:3])[..., None].astype(np.float32)
        share = gradient / (areas if pool.skips_padding else pool.window.area)
        return _scatter(pool.window, values, lambda _row, _column: share)
    view, largest = reference.windows(pool.window, values, -np.inf), reference.total(pool, [values])
    unclaimed = gradient.copy()

    def tap(row: int, column: int) -> Maps:
        claimed = unclaimed * (view[:, :, :, row, column] == largest)
        unclaimed[...] -= claimed
        return claimed

    return _scatter(pool.window, values, tap)


def _scatter(window: Window, values: Maps, tap: Callable[[int, int], Maps]) -> Maps:
    """Adds what each place in the kernel sends back onto the pixels that it read."""
    count, height, width, channels = values.shape
    top, left, bottom, right = window.pads
    padded = np.zeros((count, top + height + bottom, left + width + right, channels), np.float32)
    rows, columns = window.positions(height, width)
    for row, column in np.ndindex(window.kernel):
        read = padded[:, row :: window.stride[0], column :: window.stride[1]]
        read[:, :rows, :columns] += tap(row, column)
    return padded[:, top : top + height, left : left + width]
