"""Networks that compute the same logits, from only the layers that stock hls4ml gets right."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nearfab.core.integer import IntegerLayer, lower
from nearfab.core.network import INPUT, LINEAR, RELU, Conv, Format, Layer, Network, Pool
from nearfab.core.onnx.fold import affine

_MOST_READERS = 7

Rewrite = Callable[[IntegerLayer, int], list[Layer]]
"""Given a layer and its number of channels, the layers to stand for it. The last gives its map."""


def for_parser(network: Network) -> Network:
    """What any backend needs, because hls4ml's ONNX parser refuses the rest."""
    return _rewritten(network, _widen_unsigned)


def without_groups(network: Network) -> Network:
    """For hls4ml's own backends, whose only grouped convolution is a plain depthwise one."""
    return _rewritten(network, _ungroup)


def for_vitis(network: Network) -> Network:
    rewrites = (_lift_padded_maximum, _stride_over_two_rows, _reflect_ceiling, _saturate_for_relu)
    return _with_few_readers(_rewritten(without_groups(for_parser(network)), *rewrites))


def is_depthwise(conv: Conv) -> bool:
    return conv.groups == conv.units > 1 and conv.weights.shape[2] == 1


def _rewritten(network: Network, *rewrites: Rewrite) -> Network:
    for rewrite in rewrites:
        names, layers = {INPUT: INPUT}, []
        for step in lower(network).layers:
            layer = replace(step.layer, inputs=tuple(names[name] for name in step.layer.inputs))
            rewired = replace(step, layer=layer)  # type: ignore[arg-type]
            layers += rewrite(rewired, network.shapes[layer.name][2])
            names[layer.name] = layers[-1].name
        network = replace(network, layers=tuple(layers))
    return network


def _with_few_readers(network: Network) -> Network:
    """hls4ml clones a stream seven times at most, and a DenseNet reads its maps more often.

    So the last clone feeds a copy, which serves the readers that are left.
    """
    left = Counter(name for layer in network.layers for name in layer.inputs)
    used, copies, layers = Counter[str](), dict[str, str](), list[Layer]()
    for layer in network.layers:
        inputs = []
        for name in layer.inputs:
            source = copies.get(name, name)
            if used[source] == _MOST_READERS - 1 and left[name] > 1:
                copies[name] = copy = f"{name}__copy{left[name]}"
                layers.append(affine(copy, source, 1, 0, network.shapes[name][2]))
                source = copy
            used[source] += 1
            left[name] -= 1
            inputs.append(source)
        layers.append(replace(layer, inputs=tuple(inputs)))
    return replace(network, layers=tuple(layers))


def _helper_name(layer: Layer, role: str) -> str:
    """Names that were read from a file never hold two underscores in a row."""
    return f"{layer.name}__{role}"


def _ungroup(step: IntegerLayer, channels: int) -> list[Layer]:
    """Groups and depth multipliers become a plain convolution, with zeros between the groups."""
    conv = step.layer
    if not isinstance(conv, Conv) or conv.groups == 1 or is_depthwise(conv):
        return [conv]
    spread = np.tile(conv.weights, (1, 1, conv.groups, 1))
    inputs, units = (np.arange(size) // (size // conv.groups) for size in spread.shape[2:])
    return [replace(conv, weights=spread * (inputs[:, None] == units), groups=1)]


def _widen_unsigned(step: IntegerLayer, channels: int) -> list[Layer]:
    """hls4ml has no narrow unsigned type, so a ceiling keeps the top value out."""
    layer, output = step.layer, step.layer.output
    if output is None or output.signed or not output.narrow:
        return [layer]
    activation = replace(layer.activation, ceiling=_top(step))
    return [replace(layer, activation=activation, output=replace(output, narrow=False))]


def _lift_padded_maximum(step: IntegerLayer, channels: int) -> list[Layer]:
    """hls4ml can only pad with zeros, so the map is lifted until no value is below them."""
    pool, source = step.layer, step.inputs[0]
    padded = isinstance(pool, Pool) and pool.kind == "max" and any(pool.window.pads)
    if not (padded and source.span.signed):
        return [pool]
    depth = source.span.low * 2.0**source.exponent
    lifted = affine(_helper_name(pool, "lifted"), pool.inputs[0], 1, -depth, channels)
    lowered = affine(_helper_name(pool, "lowered"), pool.name, 1, depth, channels)
    return [
        replace(lifted, output=Format(source.span.bits, False, source.exponent)),
        replace(pool, inputs=(lifted.name,), activation=LINEAR, output=None),
        replace(lowered, activation=pool.activation, output=pool.output),
    ]


def _stride_over_two_rows(step: IntegerLayer, channels: int) -> list[Layer]:
    """hls4ml ignores the vertical stride of a one-row kernel, so it gets a second row, of zeros."""
    conv = step.layer
    if not isinstance(conv, Conv) or conv.window.kernel[0] > 1 or conv.stride[0] == 1:
        return [conv]
    if conv.window.area == 1 and conv.groups == 1:  # This has code of its own, which is right.
        return [conv]
    top, left, bottom, right = conv.pads
    weights = np.concatenate([conv.weights, np.zeros_like(conv.weights)])
    return [replace(conv, weights=weights, pads=(top, left, bottom + 1, right))]


def _reflect_ceiling(step: IntegerLayer, channels: int) -> list[Layer]:
    """hls4ml has no ReLU6, but min(x, top) is top - relu(top - x). It is done after rounding."""
    layer = step.layer
    if layer.activation.ceiling is None:
        return [layer]
    open_ended = replace(layer, activation=replace(layer.activation, ceiling=None))
    if layer.output and step.tail.result.span.high == layer.output.high:
        return [open_ended]
    room = affine(_helper_name(layer, "room"), layer.name, -1, _top(step), channels)
    capped = affine(_helper_name(layer, "capped"), room.name, -1, _top(step), channels)
    return [open_ended, replace(room, activation=RELU), replace(capped, output=layer.output)]


def _saturate_for_relu(step: IntegerLayer, channels: int) -> list[Layer]:
    """An unsigned format already stops at zero. That saves a stage and its buffer."""
    layer = step.layer
    unsigned = layer.output is not None and not layer.output.signed
    return [replace(layer, activation=LINEAR) if unsigned else layer]


def _top(step: IntegerLayer) -> float:
    return step.tail.result.span.high * 2.0**step.tail.result.exponent
