"""hls4ml's ModelGraph as a Network. Each of its nodes is read as the ONNX operator that it is."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hls4ml.model import ModelGraph
from hls4ml.model import layers as hls
from hls4ml.model.types import (
    FixedPrecisionType,
    IntegerPrecisionType,
    PrecisionType,
    UnspecifiedPrecisionType,
)
from numpy.typing import NDArray

from nearfab.core.errors import BadInput
from nearfab.core.network import INPUT, LINEAR, Add, Format, Layer, Network
from nearfab.core.onnx.operators import OPERATORS, Call, quantized_constant
from nearfab.core.onnx.tidy import tidy
from nearfab.core.onnx.tracer import Index, Tracer, Unsupported, View, trace_any_layout
from nearfab.core.reference import round_to

_ACTIVATIONS = {
    "linear": "Identity",
    "relu": "Relu",
    "leakyrelu": "LeakyRelu",
    "softmax": "Softmax",
}
_MERGES = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "minimum": "Min",
    "maximum": "Max",
}
_MOVES = (hls.Reshape, hls.Transpose, hls.ZeroPadding1D, hls.ZeroPadding2D)


@dataclass(frozen=True)
class Reading:
    network: Network
    input_order: Index
    """For each value of hls4ml's flattened input, its position in the network's."""
    rounds_input: bool
    """Whether the model itself says that inputs beyond `network.input_format` saturate."""


def has_quant_nodes(model: ModelGraph) -> bool:
    """If so, they define the arithmetic. In any other model, the types of the layers do."""
    return any(
        isinstance(node, hls.Quant) and not isinstance(node.get_input_node(), hls.Constant)
        for node in model.get_layers()
    )


def read_graph(model: ModelGraph) -> Reading:
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise BadInput("The Amaranth backend takes a model with one input and one output.")
    (source,) = model.get_input_variables()
    typed = not has_quant_nodes(model)

    def trace(tracer: Tracer, image: View) -> Reading:
        values: dict[str, Any] = {model.inputs[0]: image}
        for node in model.get_layers():
            if not isinstance(node, hls.Input):
                inputs = [values[name] for name in node.inputs if name]
                values[node.outputs[0]] = _Node(node, inputs, tracer, typed).read()
        _check_sizes(model, values)
        network = tracer.network(values[model.outputs[0]], None)
        first, *others = (layer for layer in network.layers if INPUT in layer.inputs)
        if not (typed or others) and _only_rounds(first):
            return Reading(replace(network, input_format=first.output), image.index - 1, True)
        precision = source.type.precision
        if isinstance(precision, UnspecifiedPrecisionType):
            default = model.config.model_precision["default"]
            precision = model.config.backend.convert_precision_string(default)
        with _blamed(model.graph[model.inputs[0]]):
            grid = _format(precision)
        return Reading(replace(network, input_format=grid), image.index - 1, False)

    reading = trace_any_layout(tuple(source.shape), model.config.config["ImageShape"], trace)
    return replace(reading, network=tidy(reading.network))


def _check_sizes(model: ModelGraph, values: dict[str, Any]) -> None:
    """hls4ml's parser drops `ceil_mode` and `auto_pad` without a word. The sizes show it."""
    source = getattr(model.config.config.get("OnnxModel"), "graph", None)
    for info in [*source.value_info, *source.output] if source else []:
        view, dims = values.get(info.name), info.type.tensor_type.shape.dim[1:]
        if isinstance(view, View) and math.prod(d.dim_value for d in dims) not in (
            0,
            view.index.size,
        ):
            raise BadInput(
                f"hls4ml reads {info.name!r} at another size than the model gives it: "
                "write its padding as `pads`, without `ceil_mode` or `auto_pad`."
            )


def _only_rounds(layer: Layer) -> bool:
    lone = isinstance(layer, Add) and len(layer.inputs) == 1
    return lone and layer.activation == LINEAR and layer.output is not None


def _format(precision: PrecisionType) -> Format:
    fixed = isinstance(precision, FixedPrecisionType | IntegerPrecisionType)
    if not fixed or precision.rounding_mode.name not in ("TRN", "RND_CONV"):
        raise Unsupported(f"has the type {precision}: use fixed point, with TRN or RND_CONV")
    return Format(
        precision.width,
        bool(precision.signed),
        -precision.fractional,
        "floor" if precision.rounding_mode.name == "TRN" else "even",
        precision.signed and precision.saturation_mode.name == "SAT_SYM",
    )


@dataclass
class _Node:
    node: hls.Layer
    inputs: list[Any]
    tracer: Tracer
    typed: bool

    def read(self) -> View | NDArray:
        node = self.node
        if isinstance(node, hls.Constant):
            return node.get_attr("value")
        # hls4ml puts the class before the name of a node that it replaces.
        self.tracer.name = node.name.removeprefix(f"{node.class_name}_")
        with _blamed(node):
            if isinstance(node, _MOVES):
                return self.inputs[0].moved(self._moved(self.inputs[0].index))
            view = self._computed()
            if self.typed and not view.ranked:
                view = self.tracer.quantize(
                    view, _format(node.get_output_variable().type.precision)
                )
            return view

    def _moved(self, index: Index) -> Index:
        node = self.node
        if isinstance(node, hls.Transpose):
            return index[0].transpose(node.get_attr("perm"))[None]
        if isinstance(node, hls.Reshape):
            return index.reshape(1, *node.get_attr("target_shape")[:-1], -1)
        pads = np.reshape(self._window()["pads"], (2, -1)).T
        first = node.get_attr("data_format") == "channels_first"
        return np.pad(index, [(0, 0), (0, 0), *pads] if first else [(0, 0), *pads, (0, 0)])

    def _computed(self) -> View:
        node, view = self.node, self.inputs[0]
        match node:
            case hls.Conv1D() | hls.Conv2D():
                weights, groups = self._weights("weight"), node.get_attr("group", 1)
                if isinstance(node, hls.DepthwiseConv1D | hls.DepthwiseConv2D):
                    weights = weights.reshape(*weights.shape[:-2], 1, -1)
                    groups = node.get_attr("n_chan")
                inputs = [view, np.moveaxis(weights, -1, 0), self._weights("bias")]
                return self._call("Conv", inputs, group=groups, **self._window())
            case hls.Dense():
                product = self.tracer.dense(view, self._weights("weight"))
                return self.tracer.scale(product, offset=self._weights("bias"))
            case hls.BatchNormalization():
                return self.tracer.scale(view, self._weights("scale"), self._weights("bias"))
            case hls.Pooling1D() | hls.Pooling2D():
                return self._call(
                    f"{node.get_attr('pool_op')}Pool",
                    kernel_shape=self._sides("pool_height", "pool_width"),
                    count_include_pad=node.get_attr("count_pad"),
                    **self._window(),
                )
            case hls.GlobalPooling1D() | hls.GlobalPooling2D():
                # From ONNX it has its channels first, though hls4ml labels it as having them last.
                start = 2 if "OnnxModel" in node.model.config.config else 1
                axes = list(range(start, start + view.index.ndim - 2))
                operator = "ReduceMax" if node.get_attr("pool_op") == "Max" else "ReduceMean"
                return self._call(operator, axes=axes, keepdims=0)
            case hls.Activation() if self._kind("activation") in _ACTIVATIONS:
                slope = np.array([node.get_attr("activ_param", 0.0)])
                if self.typed and "param_t" in node.types:
                    slope = round_to(_format(node.types["param_t"].precision), slope)
                return self._call(_ACTIVATIONS[self._kind("activation")], alpha=slope)
            case hls.Merge() if self._kind("op") in _MERGES:
                return self._call(_MERGES[self._kind("op")])
            case hls.Quant():
                return OPERATORS["Quant"](_quant_call(node, self.inputs, self.tracer))
        raise Unsupported(
            "has no counterpart in the Amaranth backend: use convolutions, pools, dense layers, "
            "batch norm, Add, ReLU or leaky ReLU"
        )

    def _call(self, operator: str, inputs: list[Any] | None = None, **attributes: Any) -> View:
        last = self.node.get_attr("data_format") != "channels_first"
        if not last and operator == "Conv":
            raise Unsupported("has its channels first: convert the model to channels last")
        call = Call(operator, inputs or self.inputs, attributes, self.tracer, last)
        return OPERATORS[operator](call)

    def _kind(self, attribute: str) -> str:
        return self.node.get_attr(attribute).lower().replace("_", "")

    def _sides(self, height: str, width: str, default: int = 0) -> list[int]:
        names = (height, width) if self.inputs[0].index.ndim == 4 else (width,)
        return [int(self.node.get_attr(name, default)) for name in names]

    def _window(self) -> dict[str, list[int]]:
        return {
            "strides": self._sides("stride_height", "stride_width"),
            "dilations": self.node.get_attr("dilations")
            or self._sides("dilation_height", "dilation_width", 1),
            "pads": self._sides("pad_top", "pad_left") + self._sides("pad_bottom", "pad_right"),
        }

    def _weights(self, name: str) -> NDArray:
        variable = self.node.weights[name]
        values = np.asarray(variable.data, np.float64)
        return round_to(_format(variable.type.precision), values) if self.typed else values


def _quant_call(node: hls.Layer, inputs: list[Any], tracer: Any = None) -> Call:
    attributes = {name: node.get_attr(name) for name in ("signed", "narrow", "rounding_mode")}
    return Call(node.class_name, inputs, attributes, tracer)


def quantize_constants(model: ModelGraph) -> None:
    """Replaces each Quant of a constant by its result. hls4ml's own pass needs a single scale."""
    for node in list(model.get_layers()):
        sources = [node.get_input_node(name) for name in node.inputs]
        if isinstance(node, hls.Quant | hls.BipolarQuant) and isinstance(sources[0], hls.Constant):
            call = _quant_call(node, [source.get_attr("value") for source in sources])
            with _blamed(node):
                value = {"value": quantized_constant(call)}
            model.graph[node.name] = model.make_node(
                hls.Constant, node.name, value, [], node.outputs
            )
    for node in list(model.get_layers()):
        if isinstance(node, hls.Constant) and not node.get_output_nodes():
            model.remove_node(node)


@contextmanager
def _blamed(node: hls.Layer) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise BadInput(f"Layer {node.name!r} ({node.class_name}) {error}.") from None
