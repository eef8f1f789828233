"""A TFLite model as a Network. Each operation is read as the ONNX operator that it is."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.network import Network, Shape
from nearfab.core.onnx.call import Call
from nearfab.core.onnx.importer import USUAL_ADVICE, blamed, import_network
from nearfab.core.onnx.operators import OPERATORS
from nearfab.core.onnx.quantizers import dequantized, requantized
from nearfab.core.onnx.tracer import Quantizers, Tracer, Unsupported, View, refuse_huge
from nearfab.nn.tflite.load import Model, Operation, Tensor

_SAME_IN_ONNX = {
    "ADD": "Add",
    "ADD_N": "Sum",
    "SUB": "Sub",
    "MUL": "Mul",
    "DIV": "Div",
    "NEG": "Neg",
    "MINIMUM": "Min",
    "MAXIMUM": "Max",
    "PRELU": "PRelu",
    "LOGISTIC": "Sigmoid",
    "TANH": "Tanh",
    "HARD_SWISH": "HardSwish",
    "ELU": "Elu",
    "EXP": "Exp",
    "LOG": "Log",
    "ABS": "Abs",
    "SQRT": "Sqrt",
    "POW": "Pow",
    "LOG_SOFTMAX": "LogSoftmax",
}
_CLIPS = {"RELU": (0, np.inf), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1)}
_FUSED = {0: None, 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}
"""The schema's ActivationFunctionType."""
_PADDINGS = {0: "SAME_UPPER", 1: "VALID"}
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_KEEP_INTEGERS = (*_RESHAPES, "TRANSPOSE", "PAD", "MAX_POOL_2D", "DEQUANTIZE")


def from_tflite(
    model: Model,
    shape: Shape | None = None,
    scale: Any = 1.0,
    offset: Any = 0.0,
    quantizers: Quantizers = "ignore",
    keeps_sigmoid: bool = False,
) -> Network:
    """The arguments are those of `from_onnx`. An integer input stands for its real values."""
    dims = model.input.shape[1:]
    if not all(model.input.shape):
        raise Unsupported("has an input with no values: convert it again")
    return import_network(
        partial(_walk, model), dims, shape, scale, offset, quantizers, keeps_sigmoid
    )


def _walk(model: Model, tracer: Tracer, image: View) -> View:
    with blamed("The input"):
        values: dict[Tensor, Any] = {model.input: _stored(tracer, image, model.input)}
    for operation in _needed(model):
        # The converter joins the names of all that it fused, each as model/layer/operation.
        scopes = operation.output.name.split(";")[0].split("/")
        tracer.name = scopes[-2] if len(scopes) > 1 else operation.kind.lower()
        with blamed(f"Operation {tracer.name!r} ({operation.kind})"):
            values[operation.output] = _Reader(operation, values, tracer).result()
    if not isinstance(result := values.get(model.output), View):
        raise Unsupported("has an output that does not depend on its input")
    return result


def _needed(model: Model) -> list[Operation]:
    """The file has each tensor's shape, so what only computes a shape for a reshape is left out."""
    wanted, needed = {model.output}, []
    for operation in reversed(model.operations):
        if operation.output in wanted:
            if operation.kind in _RESHAPES:
                operation = replace(operation, inputs=operation.inputs[:1])
            wanted.update(filter(None, operation.inputs))
            needed.append(operation)
    return needed[::-1]


def _stored(tracer: Tracer, view: View, tensor: Tensor) -> View:
    if tensor.scale is None:
        return view
    return requantized(tracer, view, tensor.scale.item(), tensor.zero.item(), tensor.dtype)


def _constant(tensor: Tensor) -> tuple[NDArray, NDArray | None]:
    """Its real values and, if it is quantized, the step of each."""
    if tensor.data is None:
        raise ValueError(f"nothing gives {tensor.name!r}")
    values = tensor.data.view(tensor.dtype.newbyteorder("<")).reshape(tensor.shape)
    if tensor.scale is None:
        return values.astype(np.float32) if values.dtype.kind == "f" else values, None
    return dequantized(values, tensor.scale, tensor.zero, tensor.axis)


@dataclass
class _Reader:
    operation: Operation
    values: dict[Tensor, Any]
    tracer: Tracer

    def result(self) -> Any:
        operation, operands = self.operation, [self._operand(t) for t in self.operation.inputs]
        inputs = [value for value, _ in operands]
        if not any(isinstance(value, View) for value in inputs):
            if operation.kind != "DEQUANTIZE":
                raise Unsupported("computes with constants alone: convert the model again")
            return inputs[0]
        view = self._computed(inputs, operands[1][1] if len(operands) > 1 else None)
        fused = getattr(operation.options, "fusedActivationFunction", 0)
        if fused not in _FUSED:
            raise Unsupported("has a tanh or a sign as its activation: use ReLU or ReLU6")
        if clip := _FUSED[fused]:
            view = self.tracer.clip(view, *_CLIPS[clip])
        view = view.moved(view.index.reshape(-1, *operation.output.shape[1:]))
        keeps = operation.kind in _KEEP_INTEGERS
        return view if keeps else _stored(self.tracer, view, operation.output)

    def _operand(self, tensor: Tensor | None) -> tuple[Any, NDArray | None]:
        if tensor is None:
            return None, None
        return (self.values[tensor], None) if tensor in self.values else _constant(tensor)

    def _computed(self, inputs: list[Any], steps: NDArray | None) -> View:
        kind, options, view = self.operation.kind, self.operation.options, inputs[0]

        def call(operator: str, *operands: Any, **attributes: Any) -> View:
            given = list(operands) or inputs
            return OPERATORS[operator](Call(operator, given, attributes, self.tracer, True, steps))

        match kind:
            case "CONV_2D" | "DEPTHWISE_CONV_2D":
                weights = inputs[1]
                if kind == "DEPTHWISE_CONV_2D":
                    weights, steps = weights.swapaxes(0, 3), _swapped(steps)
                return call(
                    "Conv",
                    *(view, weights, *inputs[2:]),
                    group=max(view.index.shape[3] // weights.shape[3], 1),
                    dilations=[options.dilationHFactor, options.dilationWFactor],
                    **_window(options),
                )
            case "FULLY_CONNECTED" if not getattr(options, "weightsFormat", 0):
                rows = view.moved(view.index.reshape(-1, inputs[1].shape[1]))
                return call("Gemm", rows, *inputs[1:], transB=1)
            case "MAX_POOL_2D" | "AVERAGE_POOL_2D":
                operator = "MaxPool" if kind == "MAX_POOL_2D" else "AveragePool"
                size = [options.filterHeight, options.filterWidth]
                return call(operator, kernel_shape=size, **_window(options))
            case "MEAN" | "REDUCE_MAX":
                operator = "ReduceMean" if kind == "MEAN" else "ReduceMax"
                return call(operator, view, inputs[1].ravel())
            case "CONCATENATION":
                return call("Concat", axis=options.axis)
            case "GELU":
                return call(
                    "Gelu", approximate="tanh" if options and options.approximate else "none"
                )
            case "SQUARE":
                return call("Mul", view, view)
            case "LEAKY_RELU":
                return call("LeakyRelu", alpha=options.alpha)
            case "SOFTMAX":
                logits = view if options.beta == 1 else self.tracer.scale(view, options.beta)
                return call("Softmax", logits, axis=-1)
            case "PAD":
                refuse_huge(np.prod(inputs[1].sum(axis=1, dtype=float) + view.index.shape))
                return view.moved(np.pad(view.index, inputs[1]))
            case "TRANSPOSE":
                return view.moved(view.index.transpose(inputs[1]))
            case "CAST" if self.operation.output.type == "float32":
                return view
            case _ if kind in (*_RESHAPES, "QUANTIZE", "DEQUANTIZE"):
                return view
            case _ if kind in _CLIPS:
                return self.tracer.clip(view, *_CLIPS[kind])
            case _ if kind in _SAME_IN_ONNX:
                return call(_SAME_IN_ONNX[kind])
        raise Unsupported(f"has no counterpart in hardware: {USUAL_ADVICE}")


def _swapped(steps: NDArray | None) -> NDArray | None:
    return None if steps is None else steps.swapaxes(0, 3)


def _window(options: Any) -> dict[str, Any]:
    return {"strides": [options.strideH, options.strideW], "auto_pad": _PADDINGS[options.padding]}
