"""Holds a ModelGraph to the model that it came from: hls4ml's parsers drop options silently."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from hls4ml.model import ModelGraph
from numpy.typing import NDArray

from nearfab.backend.graph import WAY_OUT, Reading, has_quant_nodes, trace_graph
from nearfab.core.endings import errors
from nearfab.core.errors import BadInput
from nearfab.core.onnx.execute import qonnx_outputs

Array = NDArray[Any]

_SAMPLES = 8
_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.05
"""A library that quantizes in floats rounds some values the other way than hls4ml's types do."""


def restore_options(model: ModelGraph) -> None:
    """Gives Keras's convolutions their groups and dilation back, and hard sigmoids their slope."""
    source = model.config.config.get("KerasModel")
    if type(source).__module__.startswith("keras."):  # hls4ml has the slope of Keras 2.
        for node in model.get_layers():
            if node.get_attr("activation") == "hard_sigmoid":
                node.set_attr("slope", 1 / 6)
    for layer in getattr(source, "layers", ()):
        node = model.graph.get(layer.name)
        if node is None or not hasattr(layer, "dilation_rate"):
            continue
        node.set_attr("group", getattr(layer, "groups", 1))
        axes = (("width", "left", "right"), ("height", "top", "bottom"))
        for (axis, before, after), rate in zip(axes, layer.dilation_rate[::-1], strict=False):
            taps, stride, inputs, outputs = (
                node.get_attr(f"{size}_{axis}") for size in ("filt", "stride", "in", "out")
            )
            span = (taps - 1) * rate + 1
            needed = max((outputs - 1) * stride + span - inputs, 0)
            half = needed // 2
            pads = (span - 1, 0) if layer.padding == "causal" else (half, needed - half)
            node.set_attr(f"dilation_{axis}", rate)
            node.set_attr(f"pad_{before}", pads[0])
            node.set_attr(f"pad_{after}", pads[1])


def check_against_source(model: ModelGraph) -> None:
    """Raises BadInput if the graph computes something else than its source, on random inputs.

    A float source is compared before any rounding to hls4ml's types, so no fault hides in that.
    """
    quantizers = any(node.get_attr("weight_quantizer") for node in model.get_layers())
    typed = quantizers and not has_quant_nodes(model)
    reading = trace_graph(model, typed)
    samples = _samples(reading)
    logits, values = reading.evaluate(samples)
    found = [errors(logits, outputs) for outputs in _source_outputs(model, samples)]
    # A float sum can fall on the other side of a rounding point, so a few samples may differ.
    quantile = 1.0 if reading.network.input_format is None else 0.75
    error = min((np.quantile(each, quantile, method="lower") for each in found), default=0)
    if error <= (_QUANTIZED_TOLERANCE if typed else _TOLERANCE):
        return
    place = _first_difference(model.config.config.get("KerasModel"), samples, values)
    raise BadInput(
        f"hls4ml's parser has lost an option of {place}: its graph gives other outputs than the "
        f"model does. Leave that option at its default, or {WAY_OUT}."
    )


def _samples(reading: Reading) -> Array:
    random, grid = np.random.default_rng(0), reading.network.input_format
    shape = (_SAMPLES, *reading.input_order.shape[1:])
    if grid is None:  # Of several sizes, since a ceiling or a softmax hides some.
        sizes = np.geomspace(0.1, 30, _SAMPLES).reshape(-1, *[1] * (len(shape) - 1))
        return (random.normal(size=shape) * sizes).astype(np.float32)
    steps = random.integers(grid.low, grid.high, shape, endpoint=True)
    return np.ldexp(steps, grid.exponent).astype(np.float32)


def _source_outputs(model: ModelGraph, samples: Array) -> list[Array]:
    """The source's outputs, in each order that hls4ml may hold them in."""
    config = model.config.config
    if (source := config.get("OnnxModel")) is not None:
        proto = onnx.load(source) if isinstance(source, str) else getattr(source, "model", source)
        outputs = qonnx_outputs(proto, samples)
        return [] if outputs is None else [outputs]
    if (source := config.get("KerasModel")) is not None:
        return [_rows(_keras_values(source, samples))]
    if (source := config.get("PytorchModel")) is not None:
        import torch

        # Unless hls4ml converts all of the model, its input has the channels last already.
        if config["HLSConfig"]["Model"].get("ChannelsLastConversion") == "internal":
            samples = np.moveaxis(samples, -1, 1)
        with torch.no_grad():
            results = copy.deepcopy(source).cpu().float().eval()(torch.tensor(samples)).numpy()
        return [_rows(results), _rows(np.moveaxis(results, 1, -1))]
    return []


def _keras_values(model: Any, samples: Array) -> Any:
    import keras

    with keras.device("cpu"):  # A GPU multiplies with fewer bits than float32 has.
        results = model(samples, training=False)
    return keras.tree.map_structure(keras.ops.convert_to_numpy, results)


def _rows(values: Any) -> Array:
    return np.reshape(values, (_SAMPLES, -1))


def _first_difference(source: Any, samples: Array, values: dict[str, Array]) -> str:
    """The Keras layer after the last one whose output some node of the graph still has."""
    if source is None:
        return "a layer, such as its `ceil_mode`, `auto_pad`, dilation or groups"
    with suppress(AttributeError, ValueError):  # A shared layer has no single output.
        import keras

        layers = [each for each in source.layers if not isinstance(each, keras.layers.InputLayer)]
        probe = keras.Model(source.inputs[0], [layer.output for layer in layers])
        suspect = 0
        for number, wanted in enumerate(_keras_values(probe, samples), 1):
            if any(errors(_rows(v), _rows(wanted)).max() <= _TOLERANCE for v in values.values()):
                suspect = min(number, len(layers) - 1)
        return f"layer {layers[suspect].name!r}, or of the next"
    return "a layer"
