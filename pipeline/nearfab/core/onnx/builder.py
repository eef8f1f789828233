"""Assembles an ONNX graph, one node at a time."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from nearfab.core.errors import BadInput
from nearfab.core.integer import Span, exponents
from nearfab.core.network import Activation, Format

QUANT_DOMAIN = "qonnx.custom_op.general"
CHANNELS_LAST = "qonnx.custom_op.channels_last"
PRODUCER = "nearfab"
OPSET = 13
IR_VERSION = 8

Dims = tuple[int, ...]


def exact_format(values: NDArray[np.floating]) -> Format:
    """The narrowest signed format that holds every value."""
    exponent = int(exponents(values).min()) if values.any() else 0
    span = Span.around(np.ldexp(values.astype(np.float64), -exponent))
    # QONNX takes one signed bit to mean -1 and +1.
    return Format(max(span.signed_bits, 2), True, exponent, "even")


class GraphBuilder:
    """Tensors are named after the nodes that make them. Their dims leave out the batch."""

    def __init__(self, source: str, dims: Dims, batch: int | str) -> None:
        self._batch = batch
        self._source = source
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._infos = {source: self._info(source, (batch, *dims))}
        self.dims = {source: dims}

    def constant(self, name: str, values: ArrayLike, dtype: type = np.float32) -> str:
        name = self._unused(name)
        tensor = numpy_helper.from_array(np.asarray(values, dtype), name)
        self._constants.append(tensor)
        self._infos[name] = self._info(name, tuple(tensor.dims), tensor.data_type)
        return name

    def node(
        self,
        op: str,
        name: str,
        inputs: list[str],
        dims: Dims | None = None,
        kind: type = np.float32,
        **attributes: Any,
    ) -> str:
        """Adds a node. Without `dims`, its result has the shape of its first input."""
        name = self._unused(name)
        self._nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        if dims is None and inputs[0] not in self.dims:
            self._infos[name] = onnx.ValueInfoProto(name=name, type=self._infos[inputs[0]].type)
        else:
            self.dims[name] = dims or self.dims[inputs[0]]
            self._infos[name] = self._info(
                name,
                (self._batch, *self.dims[name]),
                helper.np_dtype_to_tensor_dtype(np.dtype(kind)),
            )
        return name

    def quant(self, name: str, tensor: str, grid: Format) -> str:
        if grid.signed and grid.bits == 1:
            raise BadInput(f"QONNX has no signed format of one bit, which {name!r} asks for.")
        parameters = {"scale": 2.0**grid.exponent, "zero": 0, "bits": grid.bits}
        return self.node(
            "Quant",
            name,
            [tensor, *(self.constant(f"{name}_{key}", v) for key, v in parameters.items())],
            domain=QUANT_DOMAIN,
            signed=int(grid.signed),
            narrow=int(grid.narrow),
            rounding_mode="FLOOR" if grid.rounding == "floor" else "ROUND",
        )

    def quantized_constant(self, name: str, values: NDArray[np.floating]) -> str:
        """One scale serves the whole tensor, because hls4ml fails on a scale for each channel."""
        return self.quant(f"{name}_quant", self.constant(name, values), exact_format(values))

    def activation(self, name: str, tensor: str, activation: Activation) -> str:
        if activation.slope == 0:
            tensor = self.node("Relu", f"{name}_relu", [tensor])
        elif activation.slope != 1:
            tensor = self.node(
                "LeakyRelu", f"{name}_leaky", [tensor], alpha=float(activation.slope)
            )
        if activation.ceiling is not None:
            limit = self.constant(f"{name}_ceiling", activation.ceiling)
            tensor = self.node("Min", f"{name}_capped", [tensor, limit])
        return tensor

    def model(self, result: str) -> onnx.ModelProto:
        ends = (self._source, result)
        graph = helper.make_graph(
            self._nodes,
            "nearfab",
            [self._infos[self._source]],
            [self._infos[result]],
            self._constants,
            value_info=[info for name, info in self._infos.items() if name not in ends],
        )
        domains = sorted({node.domain for node in self._nodes} - {""})
        opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(d, 1) for d in domains)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name=PRODUCER
        )

    def _unused(self, name: str) -> str:
        while name in self._infos:
            name += "_"
        return name

    @staticmethod
    def _info(
        name: str, shape: tuple[int | str, ...], kind: int = TensorProto.FLOAT
    ) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, shape)
