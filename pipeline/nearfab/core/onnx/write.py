"""A Network as ONNX or QONNX, for tools that know nothing of nearfab.

Both take float32 images, channels last, and return one row of logits for each. Plain ONNX takes a
batch of any size. qonnx's executor needs a fixed size, so QONNX is written for one image, and
qonnx's `ChangeBatchSize` changes that.
"""

from functools import reduce
from pathlib import Path
from typing import Any, assert_never

import numpy as np
import onnx
from numpy.typing import NDArray

from nearfab.core.integer import with_stored_tables
from nearfab.core.network import (
    INPUT,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    Shape,
    Table,
    Window,
)
from nearfab.core.onnx.builder import GraphBuilder
from nearfab.core.onnx.tables import write_table


def write_onnx(network: Network, path: Path) -> None:
    onnx.save(to_onnx(network), path, format="protobuf")


def to_onnx(network: Network, batch: int = 1) -> onnx.ModelProto:
    """`batch` is the number of images that a quantized model takes."""
    if network.input_format is None:
        return _Writer(network, "batch").model()
    return _Writer(with_stored_tables(network), batch).model()


def window_attributes(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.pads}


class _Writer:
    """Maps are channels first, as ONNX demands, except after a dense layer, where they are flat."""

    def __init__(self, network: Network, batch: int | str) -> None:
        self.network = network
        self.graph = GraphBuilder(INPUT, network.input_shape, batch)
        self.image = INPUT
        if network.input_format:
            self.image = self.graph.quant("input_quant", INPUT, network.input_format)
        self.tensors: dict[str, str] = {}

    def model(self) -> onnx.ModelProto:
        for layer in self.network.layers:
            tensor = self.graph.activation(layer.name, self._total(layer), layer.activation)
            if layer.output:
                tensor = self.graph.quant(f"{layer.name}_quant", tensor, layer.output)
            self.tensors[layer.name] = tensor
        return self.graph.model(self._flat(self.network.layers[-1].name))

    def _total(self, layer: Layer) -> str:
        graph, name, source = self.graph, layer.name, layer.inputs[0]
        dims = _channels_first(self.network.shapes[name])
        match layer:
            case Conv() if layer.is_dense(self.network.shapes[source]):
                weights = self._parameter(f"{name}_weights", layer.weights.reshape(-1, layer.units))
                product = graph.node("MatMul", name, [self._flat(source), weights], (layer.units,))
                bias = self._parameter(f"{name}_bias", layer.bias)
                return graph.node("Add", f"{name}_biased", [product, bias])
            case Conv():
                weights = self._parameter(f"{name}_weights", layer.weights.transpose(3, 2, 0, 1))
                inputs = [
                    self._planes(source),
                    weights,
                    self._parameter(f"{name}_bias", layer.bias),
                ]
                window = window_attributes(layer.window)
                return graph.node(
                    "Conv", name, inputs, dims, group=layer.groups, dilations=(1, 1), **window
                )
            case Pool(kind="max"):
                window = window_attributes(layer.window)
                return graph.node("MaxPool", name, [self._planes(source)], dims, **window)
            case Pool():
                window, counted = window_attributes(layer.window), int(not layer.skips_padding)
                return graph.node(
                    "AveragePool",
                    name,
                    [self._planes(source)],
                    dims,
                    count_include_pad=counted,
                    **window,
                )
            case Add():
                terms = map(self._planes, layer.inputs)
                return reduce(lambda total, term: graph.node("Add", name, [total, term]), terms)
            case Concat():
                parts = [self._planes(each) for each in layer.inputs]
                return graph.node("Concat", name, parts, dims, axis=1)
            case Product():
                return graph.node("Mul", name, [self._planes(each) for each in layer.inputs])
            case Table():
                return write_table(graph, layer, self._planes(source))
        assert_never(layer)

    def _parameter(self, name: str, values: NDArray[np.floating]) -> str:
        if self.network.input_format:
            return self.graph.quantized_constant(name, values)
        return self.graph.constant(name, values)

    def _planes(self, name: str) -> str:
        """A layer's output, channels first."""
        graph, dims = self.graph, _channels_first(self.network.shapes[name])
        if name == INPUT:
            return graph.node("Transpose", "planes", [self.image], dims, perm=(0, 3, 1, 2))
        if graph.dims[self.tensors[name]] == dims:
            return self.tensors[name]
        shape = graph.constant(f"{name}_shape", (-1, *dims), np.int64)
        return graph.node("Reshape", f"{name}_planes", [self.tensors[name], shape], dims)

    def _flat(self, name: str) -> str:
        """A layer's output as one row, channels last."""
        graph, shape = self.graph, self.network.shapes[name]
        if name == INPUT:
            tensor = self.image
        elif len(graph.dims[tensor := self.tensors[name]]) == 1:
            return tensor
        else:
            tensor = graph.node("Transpose", f"{name}_pixels", [tensor], shape, perm=(0, 2, 3, 1))
        return graph.node("Flatten", f"{name}_flat", [tensor], (int(np.prod(shape)),), axis=1)


def _channels_first(shape: Shape) -> Shape:
    return shape[2], shape[0], shape[1]
