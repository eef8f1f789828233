"""hls4ml's ModelGraph as a Network. Each of its nodes is read as the ONNX operator that it is."""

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
from numpy.typing import ArrayLike, NDArray

from nearfab.backend.extensions import BorderAverage, MapProduct, TableLookup
from nearfab.core import reference
from nearfab.core.errors import BadInput
from nearfab.core.functions import Lookup
from nearfab.core.integer import MAX_WEIGHT_BITS, unit_bits
from nearfab.core.network import INPUT, LINEAR, Add, Format, Layer, Network
from nearfab.core.onnx.call import Call
from nearfab.core.onnx.importer import USUAL_ADVICE, finished
from nearfab.core.onnx.operators import OPERATORS
from nearfab.core.onnx.quantizers import quant_of_constant
from nearfab.core.onnx.tracer import Index, Tracer, Unsupported, View, trace_any_layout

WAY_OUT = "save the model and give the file to `nearfab run --model`, which reads it itself"

_ACTIVATIONS = {
    "linear": "Identity",
    "relu": "Relu",
    "softmax": "Softmax",
    "logsoftmax": "LogSoftmax",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "selu": "Selu",
    "gelu": "Gelu",
    "mish": "Mish",
    "silu": "Swish",
    "swish": "Swish",
    "hardsilu": "HardSwish",
    "hardswish": "HardSwish",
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
    views: dict[str, View]
    """The output of each of hls4ml's layers. Empty once the network has been folded."""

    def evaluate(self, samples: NDArray) -> tuple[NDArray, dict[str, NDArray]]:
        """The logits, and the values of `views`, for samples as hls4ml takes them."""
        network, order = self.network, np.argsort(self.input_order.ravel())
        images = np.reshape(samples, (-1, order.size))[:, order].reshape(-1, *network.input_shape)
        maps = {INPUT: reference.round_to(network.input_format, images.astype(np.float64))}
        for layer in network.layers:
            maps[layer.name] = reference.apply(layer, [maps[name] for name in layer.inputs])
        values = {name: view.values(maps[view.layer]) for name, view in self.views.items()}
        return maps[network.layers[-1].name].reshape(len(images), -1), values


def has_quant_nodes(model: ModelGraph) -> bool:
    """If so, they define the arithmetic. In any other model, the types of the layers do."""
    return any(
        isinstance(node, hls.Quant) and not isinstance(node.get_input_node(), hls.Constant)
        for node in model.get_layers()
    )


def read_graph(model: ModelGraph) -> Reading:
    """The network to build."""
    reading = trace_graph(model, typed=not has_quant_nodes(model))
    return replace(reading, network=finished(reading.network), views={})


def trace_graph(model: ModelGraph, typed: bool) -> Reading:
    """A layer for each operation. `typed` rounds weights and results to hls4ml's types."""
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise BadInput("The Amaranth backend takes a model with one input and one output.")
    (source,) = model.get_input_variables()
    quants = has_quant_nodes(model)

    def trace(tracer: Tracer, image: View) -> Reading:
        values: dict[str, Any] = {model.inputs[0]: image}
        views = {}
        for node in model.get_layers():
            if not isinstance(node, hls.Input):
                inputs = [values[name] for name in node.inputs if name]
                values[node.outputs[0]] = result = _Node(node, inputs, tracer, typed).read()
                if isinstance(result, View):
                    views[node.name] = result
        network = tracer.network(values[model.outputs[0]], None)
        first, *others = (layer for layer in network.layers if INPUT in layer.inputs)
        rounds = quants and not others and _only_rounds(first)
        if rounds:
            network = replace(network, input_format=first.output)
        elif typed or quants:
            with _blamed(model.graph[model.inputs[0]]):
                network = replace(network, input_format=_format(_input_type(model)))
        return Reading(network, image.index - 1, rounds, views)

    return trace_any_layout(tuple(source.shape), model.config.config["ImageShape"], trace)


def rounded_samples(model: ModelGraph, samples: ArrayLike) -> NDArray[np.float64]:
    """The core's input only truncates or rounds to even, so rounding half up is done here."""
    values, precision = np.asarray(samples, np.float64), _input_type(model)
    if has_quant_nodes(model) or not _rounds_half_up(precision):
        return values
    return np.ldexp(np.floor(np.ldexp(values, precision.fractional) + 0.5), -precision.fractional)


def _input_type(model: ModelGraph) -> PrecisionType:
    precision = model.get_input_variables()[0].type.precision
    if isinstance(precision, UnspecifiedPrecisionType):
        default = model.config.model_precision["default"]
        return model.config.backend.convert_precision_string(default)
    return precision


def _only_rounds(layer: Layer) -> bool:
    lone = isinstance(layer, Add) and len(layer.inputs) == 1
    return lone and layer.activation == LINEAR and layer.output is not None


def _rounds_half_up(precision: PrecisionType) -> bool:
    return isinstance(precision, FixedPrecisionType) and precision.rounding_mode.name == "RND"


def _rounded(precision: PrecisionType, values: NDArray) -> NDArray:
    grid = _format(precision)
    return reference.round_to(grid, values + _rounds_half_up(precision) * 2.0**grid.exponent / 2)


def _format(precision: PrecisionType) -> Format:
    """A type that rounds half up becomes one that truncates: its user adds the half."""
    fixed = isinstance(precision, FixedPrecisionType | IntegerPrecisionType)
    if not fixed or precision.rounding_mode.name not in ("TRN", "RND", "RND_CONV"):
        raise Unsupported(
            f"has the type {precision}: in hls_config, use fixed point with TRN, RND or RND_CONV"
        )
    return Format(
        precision.width,
        bool(precision.signed),
        -precision.fractional,
        "even" if precision.rounding_mode.name == "RND_CONV" else "floor",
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
                precision = node.get_output_variable().type.precision
                rounded = self.tracer.quantize(view, _format(precision), _rounds_half_up(precision))
                view = replace(rounded, ahead_of_sigmoid=view.ahead_of_sigmoid)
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
            case BorderAverage():
                kernel = self._sides("pool_height", "pool_width")
                return self._call("AveragePool", kernel_shape=kernel, **self._window())
            case TableLookup():
                return self._looked_up(view)
            case MapProduct():
                return self._call("Mul")
            case hls.Concatenate():
                return self._call("Concat", axis=node.get_attr("axis"))
            case hls.Activation() if self._kind("activation") == "hardsigmoid":
                line = {"alpha": node.get_attr("slope", 0.2), "beta": node.get_attr("shift", 0.5)}
                return self._call("HardSigmoid", **line)
            case hls.Activation() if self._kind("activation") == "elu":
                return self._call("Elu", alpha=node.get_attr("activ_param", 1.0))
            case hls.Activation() if self._kind("activation") in ("leakyrelu", "prelu"):
                slope = np.array([node.get_attr("activ_param", 0.0)])
                if isinstance(node, hls.PReLU):
                    slope = self._weights("param")
                elif self.typed and "param_t" in node.types:
                    slope = _rounded(node.types["param_t"].precision, slope)
                return self._call("LeakyRelu", alpha=slope)
            case hls.Activation() if self._kind("activation") in _ACTIVATIONS:
                return self._call(_ACTIVATIONS[self._kind("activation")])
            case hls.Activation() if self._kind("activation") == "relu6":
                return self._call("Clip", min=0, max=6)
            # hls4ml reads a plain keras.layers.ReLU as one with a threshold of zero.
            case hls.Activation() if self._kind("activation") == "thresholdedrelu":
                if not node.get_attr("activ_param"):
                    return self._call("Relu")
            case hls.Merge() if self._kind("op") == "average":
                return self.tracer.scale(self._call("Add"), 1 / len(self.inputs))
            case hls.Merge() if self._kind("op") in _MERGES:
                return self._call(_MERGES[self._kind("op")])
            case hls.Quant():
                return OPERATORS["Quant"](_quant_call(node, self.inputs, self.tracer))
        raise Unsupported(f"has no counterpart in the Amaranth backend: {USUAL_ADVICE}")

    def _looked_up(self, view: View) -> View:
        table, starts = (self.node.weights[name].data for name in ("table", "starts"))
        first, exponent, name = map(self.node.get_attr, ("first", "exponent", "label"))
        lookup = Lookup(table, (starts + first) // table.shape[1], first, exponent, name)
        result = self.tracer.look_up(view.moved(np.moveaxis(view.index, -1, 1)), lookup)
        return result.moved(np.moveaxis(result.index, 1, -1))

    def _call(self, operator: str, inputs: list[Any] | None = None, **attributes: Any) -> View:
        last = self.node.get_attr("data_format") != "channels_first"
        if not last and operator == "Conv":
            raise Unsupported(
                "has its channels first: rebuild a Keras model with channels last, or convert a "
                "PyTorch one with channels_last_conversion='full'"
            )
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
        if not self.typed:
            return values
        values = _rounded(variable.type.precision, values)
        if (
            name != "bias"
            and unit_bits(values.reshape(-1, values.shape[-1])).max() > MAX_WEIGHT_BITS
        ):
            raise Unsupported(
                f"has weights of the type {variable.type.precision}, and the core multiplies by "
                f"at most {MAX_WEIGHT_BITS} bits: narrow that type in hls_config, as with "
                "default_precision='fixed<16,6>'"
            )
        return values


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
                value = {"value": quant_of_constant(call)}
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
    except ValueError as error:  # NumPy's, for sizes that do not match.
        raise BadInput(
            f"Layer {node.name!r} ({node.class_name}) does not fit its input as hls4ml's parser "
            f"read it ({error}): {WAY_OUT}."
        ) from None
