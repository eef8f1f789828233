"""ONNX or QONNX as a Network: exactly, or not at all."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from onnx import numpy_helper

from nearfab.core.errors import BadInput
from nearfab.core.network import Network, Shape
from nearfab.core.onnx.builder import CHANNELS_LAST, PRODUCER, QUANT_DOMAIN
from nearfab.core.onnx.call import Call
from nearfab.core.onnx.importer import (
    USUAL_ADVICE,
    blamed,
    check_node_count,
    import_network,
    naming,
)
from nearfab.core.onnx.integer_operators import (
    INTEGER_OPERATORS,
    dequantize_constant,
    quantize_constant,
)
from nearfab.core.onnx.load import QUANTIZERS, is_quantized, load_model
from nearfab.core.onnx.operators import OPERATORS
from nearfab.core.onnx.quantizers import integer_format, quant_of_constant, quant_range
from nearfab.core.onnx.tables import LOOKUP, read_lookup, with_lookup_nodes
from nearfab.core.onnx.tracer import Quantizers, Tracer, Unsupported, View, refuse_huge

_DOMAINS = (
    *("", "ai.onnx", "com.microsoft"),
    *(QUANT_DOMAIN, CHANNELS_LAST, "finn.custom_op.general", "onnx.brevitas"),
)
_MOVES = {
    *("Flatten", "Gather", "GatherND", "Pad", "Reshape", "Slice", "Squeeze", "Transpose"),
    *("Expand", "Unsqueeze"),
}
"""Operators that only move values around. They run on a View's index as they would on data."""
_ON_CONSTANTS = _MOVES | {
    *("Abs", "Add", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape"),
    *("Div", "Equal", "Floor", "Identity", "Max", "Min", "Mod", "Mul", "Neg", "Pow"),
    *("Reciprocal", "ReduceProd", "Round", "Shape", "Size", "Sqrt", "Sub", "Where"),
}
_BROADCASTS = ("Add", "Div", "Equal", "Max", "Min", "Mod", "Mul", "Pow", "Sub", "Where")
_QUANTIZE_CONSTANTS = QUANTIZERS | {"QuantizeLinear", "DequantizeLinear"}
_ADVICE = {
    "MultiThreshold": "give nearfab the model as Brevitas exports it, before FINN's steps",
    "ArgMax": "end the model at its logits",
}


def read_onnx(
    path: Path, shape: Shape | None = None, scale: Any = 1.0, offset: Any = 0.0
) -> Network:
    """The model as a function of raw pixels, given that it expects `scale * pixels + offset`.

    Each is one number, or one for each channel. `shape` is that of the data, if it is known: it
    settles a flat input, and one whose rows and columns the model leaves open.
    """
    model = load_model(path)
    with naming(path):
        return from_onnx(model, shape, scale, offset)


def from_onnx(
    model: onnx.ModelProto,
    shape: Shape | None = None,
    scale: Any = 1.0,
    offset: Any = 0.0,
    quantizers: Quantizers = "ignore",
    keeps_sigmoid: bool | None = None,
) -> Network:
    """`quantizers` is for ONNX's own. QONNX's always give a quantized network.

    Unless `keeps_sigmoid` says otherwise, only nearfab's own files keep a last sigmoid.
    """
    graph = _Graph(model)
    dims = graph.input_dims(shape)
    is_ours = model.producer_name == PRODUCER
    hint = cast(Shape, dims) if is_ours else shape
    keeps_sigmoid = is_ours if keeps_sigmoid is None else keeps_sigmoid
    quantizers = "round" if is_quantized(model) else quantizers
    return import_network(graph.trace, dims, hint, scale, offset, quantizers, keeps_sigmoid)


def has_integer_operators(model: onnx.ModelProto) -> bool:
    return any(node.op_type in INTEGER_OPERATORS for node in model.graph.node)


def input_range(model: onnx.ModelProto) -> tuple[float, float] | None:
    """The lowest and the highest input, if a quantizer is the first to see it."""
    graph = _Graph(model)
    tensor = graph.input
    for node in model.graph.node:
        if node.input[:1] != [tensor]:
            continue
        if node.op_type in _MOVES:
            tensor = node.output[0]
        elif node.op_type in ("Quant", "IntQuant") and graph.constants.keys() >= {*node.input[1:]}:
            with blamed(_label(node)):
                return quant_range(
                    [graph.constants[name] for name in node.input[1:]], _attributes(node)
                )
        elif node.op_type == "QuantizeLinear" and graph.constants.keys() >= {*node.input[1:]}:
            with blamed(_label(node)):
                scale, zero, *_ = *(graph.constants[name] for name in node.input[1:]), np.uint8(0)
                grid = integer_format(zero.dtype)
                low, high = (
                    float(scale.flat[0]) * (n - int(zero.flat[0])) for n in (grid.low, grid.high)
                )
                return low, high
    return None


def _label(node: onnx.NodeProto) -> str:
    return f"Node {node.name or ', '.join(map(str, node.output))!r} ({node.op_type})"


class _Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = graph = model.graph
        check_node_count(len(graph.node))
        self.steps: dict[str, Any] = {}
        """For each constant that was quantized, the real size of each value's integer step."""
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        try:
            self.constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        except (ValueError, TypeError, KeyError) as error:
            raise BadInput(f"Its weights are damaged ({error}): export it again.") from None
        inputs = [value for value in graph.input if value.name not in self.constants]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise Unsupported(
                f"has {len(inputs)} input(s) and {len(graph.output)} output(s): "
                "export it with one image in, and the logits out"
            )
        self.input = inputs[0].name
        self.batch, *self.dims = [d.dim_value for d in inputs[0].type.tensor_type.shape.dim] or [0]

    def input_dims(self, shape: Shape | None) -> tuple[int, ...]:
        if min(self.dims, default=1) > 0:
            return tuple(self.dims)
        if shape:
            rows, columns, channels = shape
            options = (shape, (channels, rows, columns), (columns, channels), (channels, columns))
            for dims in options if rows == 1 else options[:2]:
                pairs = zip(self.dims, dims, strict=False)
                if len(dims) == len(self.dims) and all(a <= 0 or a == b for a, b in pairs):
                    return dims
        raise Unsupported("leaves the size of its input open: export it for one size")

    def trace(self, tracer: Tracer, image: View) -> View:
        values: dict[str, Any] = {"": None, **self.constants, self.input: image}
        with blamed("The graph"):
            nodes = with_lookup_nodes(self.graph.node)
        for node in nodes:
            tracer.name = node.name or node.op_type.lower()
            with blamed(_label(node)):
                inputs = [values[name] for name in node.input]
                last = node.domain == CHANNELS_LAST
                steps = self.steps.get(node.input[1]) if len(inputs) > 1 else None
                call = Call(node.op_type, inputs, _attributes(node), tracer, last, steps)
                values[node.output[0]] = self._evaluate(node, call)
                if node.op_type == "DynamicQuantizeLinear":  # The tensor stays as it is.
                    values |= zip(node.output[1:], np.array([1, 0], np.float32), strict=True)
        logits = values.get(self.graph.output[0].name)
        if not isinstance(logits, View):
            raise Unsupported("has an output that does not depend on its input")
        return logits

    def _evaluate(self, node: onnx.NodeProto, call: Call) -> Any:
        operator = node.op_type if node.domain in _DOMAINS else None
        if not any(isinstance(value, View) for value in call.inputs):
            if operator in _ON_CONSTANTS or operator in _QUANTIZE_CONSTANTS:
                return self._constant(node, call)
        elif operator in INTEGER_OPERATORS:
            return INTEGER_OPERATORS[operator](call)
        elif operator in OPERATORS:
            return OPERATORS[operator](call)
        elif operator == LOOKUP:
            return read_lookup(call)
        elif operator in ("Shape", "Size"):
            return self._run(node, [call.data.index])
        elif operator == "CastLike":
            return call.inputs[0]
        elif operator in _MOVES:
            return self._move(node, call)
        advice = _ADVICE.get(node.op_type, USUAL_ADVICE)
        raise Unsupported(f"has no counterpart in hardware: {advice}")

    def _constant(self, node: onnx.NodeProto, call: Call) -> Any:
        name = node.output[0]
        if node.op_type == "QuantizeLinear":
            return quantize_constant(call)
        if node.op_type == "DequantizeLinear":
            values, self.steps[name] = dequantize_constant(call)
            return values
        if node.op_type in QUANTIZERS:
            values = quant_of_constant(call)
            self.steps[name] = np.broadcast_to(call.constant(1), values.shape)
            return values
        if node.op_type in _MOVES | {"Identity"} and node.input[0] in self.steps:
            self.steps[name] = self._run(node, [self.steps[node.input[0]], *call.inputs[1:]])
        return self._run(node, call.inputs)

    def _move(self, node: onnx.NodeProto, call: Call) -> View:
        rest = [call.constant(position) for position in range(1, len(call.inputs))]
        if node.op_type == "Reshape" and rest[0][0] == self.batch > 1:
            rest[0] = np.r_[1, rest[0][1:]]
        if node.op_type == "Pad":
            filler = call.attributes.get("value", call.constant(2, 0))
            # Integers are padded with their zero point, which stands for zero.
            is_zero = not np.any(filler) or (
                call.tracer.holds_integers and filler.dtype.kind in "iu"
            )
            if call.attributes.get("mode", "constant") != "constant" or not is_zero:
                raise Unsupported("pads with something other than zeros: use zeros")
            if len(rest) > 1:
                rest[1] = np.zeros((), np.int32)
        index = self._run(node, [call.data.index, *rest])
        return replace(call.data, index=index.astype(np.int32))

    def _run(self, node: onnx.NodeProto, inputs: list[Any]) -> Any:
        from onnx.reference import ReferenceEvaluator

        size = _result_size(node, inputs)
        if size > max((np.size(each) for each in inputs), default=0):
            refuse_huge(size)
        feeds = dict(zip(node.input, inputs, strict=True))
        untyped = [onnx.ValueInfoProto(name=name) for name in (*feeds, node.output[0]) if name]
        graph = onnx.helper.make_graph([node], "node", untyped[:-1], untyped[-1:])
        (result,) = ReferenceEvaluator(graph, self.opsets).run(None, feeds)
        return np.asarray(result)


def _result_size(node: onnx.NodeProto, inputs: list[Any]) -> float:
    """For the operators that can make a tensor far larger than their inputs; otherwise 0."""
    attributes, given = _attributes(node), [each for each in inputs if each is not None]
    match node.op_type:
        case "ConstantOfShape":
            return math.prod(inputs[0].tolist())
        case "Expand":
            return math.prod(np.broadcast_shapes(inputs[0].shape, inputs[1].tolist()))
        case "Concat":
            return sum(each.size for each in given)
        case "Gather":
            return inputs[0].size // inputs[0].shape[attributes.get("axis", 0)] * inputs[1].size
        case "GatherND":
            *picks, depth = inputs[1].shape
            return math.prod((*picks, *inputs[0].shape[depth + attributes.get("batch_dims", 0) :]))
        case "Pad":
            widths = np.reshape(attributes["pads"] if "pads" in attributes else inputs[1], (2, -1))
            sizes = np.array(inputs[0].shape, np.float64)
            axes = inputs[3] if len(inputs) > 3 and inputs[3] is not None else slice(None)
            sizes[axes] += widths.clip(min=0).sum(axis=0)
            return float(sizes.prod())
        case operator if operator in _BROADCASTS:
            return math.prod(np.broadcast_shapes(*map(np.shape, given)))
    return 0


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}
