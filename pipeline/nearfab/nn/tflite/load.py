"""Opens a .tflite file with TensorFlow's own schema, reading no more than the model needs."""

import importlib.util
import math
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput
from nearfab.core.onnx.importer import check_node_count
from nearfab.core.onnx.quantizers import integer_format
from nearfab.core.onnx.tracer import Unsupported

_IDENTIFIER = b"TFL3"
_MOST_AXES = 8
_MOST_OPERANDS = 64
_NUMBER_TYPES = ("float16", "float32", "int8", "uint8", "int16", "int32", "int64")


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: str
    data: NDArray[np.uint8] | None
    scale: NDArray[np.float32] | None
    """Set if it is quantized: one number, or one for each entry along `axis`."""
    zero: NDArray[np.int64]
    axis: int

    @property
    def dtype(self) -> np.dtype:
        if self.type not in _NUMBER_TYPES:
            raise Unsupported(f"has {self.type} values: convert the model in float32 or int8")
        return np.dtype(self.type)


@dataclass(frozen=True)
class Operation:
    kind: str
    inputs: list[Tensor | None]
    output: Tensor
    options: Any
    """The schema's object, such as a Conv2DOptionsT."""


@dataclass(frozen=True)
class Model:
    input: Tensor
    output: Tensor
    operations: list[Operation]

    @property
    def input_range(self) -> tuple[float, float] | None:
        """The lowest and highest real value of the input, or of what it is quantized to first."""
        first = [
            op.output for op in self.operations if op.kind == "QUANTIZE" and self.input in op.inputs
        ]
        tensor = next((each for each in (self.input, *first) if each.scale is not None), None)
        if tensor is None or tensor.scale is None:
            return None
        grid, scale, zero = (
            integer_format(tensor.dtype),
            float(tensor.scale[0]),
            int(tensor.zero[0]),
        )
        return (grid.low - zero) * scale, (grid.high - zero) * scale

    @property
    def is_quantized(self) -> bool:
        tensors = (tensor for each in self.operations for tensor in each.inputs if tensor)
        return any(tensor.scale is not None for tensor in tensors)


def load_tflite(path: Path) -> Model:
    """Its errors do not name the file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read it: {error.strerror}.") from None
    try:
        if content[4:8] != _IDENTIFIER:
            raise ValueError("it does not start as one")
        return _parse(content)
    except (
        struct.error,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
    ) as error:
        raise BadInput(
            f"It is damaged, or is no TFLite model ({error}): convert or copy it again."
        ) from None


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


def _vector(table: Any, field: str, most: int) -> NDArray[Any]:
    length = getattr(table, f"{field}Length")() if table else 0
    if length > most:
        raise ValueError(f"a list of {length:,} for {field}")
    return getattr(table, f"{field}AsNumpy")() if length else np.zeros(0, np.int64)


def _checked(index: int, length: int) -> int:
    """The schema's accessors read whatever lies beyond the end of a list."""
    if not 0 <= index < length:
        raise ValueError(f"entry {index} of a list of {length}")
    return index


@cache
def _schema() -> Any:
    """The generated module alone: importing it by name would import TensorFlow, for seconds."""
    package = importlib.util.find_spec("tensorflow")
    assert package and package.origin
    path = Path(package.origin).parent / "lite/python/schema_py_generated.py"
    spec = importlib.util.spec_from_file_location("tflite_schema", path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _parse(content: bytes) -> Model:
    schema = _schema()
    model = schema.Model.GetRootAs(content)
    graph = model.Subgraphs(_checked(0, model.SubgraphsLength()))
    kinds, types = _names(schema.BuiltinOperator), _names(schema.TensorType)
    tensors: dict[int, Tensor] = {}

    def tensor(index: int) -> Tensor:
        if index not in tensors:
            entry = graph.Tensors(_checked(index, graph.TensorsLength()))
            buffer = model.Buffers(_checked(entry.Buffer(), model.BuffersLength()))
            data = _vector(buffer, "Data", len(content))
            if buffer.Offset() > 1:  # The data lies after the flatbuffer.
                data = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
            tensors[index] = _tensor(entry, types[entry.Type()].lower(), data)
        return tensors[index]

    check_node_count(graph.OperatorsLength())
    operations = []
    for entry in map(graph.Operators, range(graph.OperatorsLength())):
        code = model.OperatorCodes(_checked(entry.OpcodeIndex(), model.OperatorCodesLength()))
        kind = kinds.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "UNKNOWN")
        inputs, outputs = (
            _vector(entry, f, _MOST_OPERANDS).tolist() for f in ("Inputs", "Outputs")
        )
        options = schema.BuiltinOptionsCreator(entry.BuiltinOptionsType(), entry.BuiltinOptions())
        operands = [None if index == -1 else tensor(index) for index in inputs]
        operations.append(Operation(kind, operands, tensor(outputs[0]), options))
    if (graph.InputsLength(), graph.OutputsLength()) != (1, 1):
        raise Unsupported(
            f"has {graph.InputsLength()} input(s) and {graph.OutputsLength()} output(s): "
            "convert it with one sample in, and one tensor out"
        )
    return Model(tensor(graph.Inputs(0)), tensor(graph.Outputs(0)), operations)


def _tensor(entry: Any, kind: str, data: NDArray[np.uint8]) -> Tensor:
    name = (entry.Name() or b"")[:200].decode(errors="replace")
    shape = tuple(_vector(entry, "Shape", _MOST_AXES).tolist())
    if min(shape, default=0) < 0:
        raise ValueError(f"a size of {min(shape)}")
    if entry.Sparsity():
        raise Unsupported("has sparse weights: convert it without EXPERIMENTAL_SPARSITY")
    parameters = entry.Quantization()
    scale, zero = (_vector(parameters, f, math.prod(shape)) for f in ("Scale", "ZeroPoint"))
    if not (np.isfinite(scale) & (scale >= 0)).all() or (np.abs(zero) > 1 << 31).any():
        raise ValueError("a scale or a zero point that makes no sense")
    return Tensor(
        name,
        shape,
        kind,
        data if len(data) else None,
        scale if len(scale) and "int" in kind else None,
        zero if len(zero) else np.zeros(1, np.int64),
        parameters.QuantizedDimension() if parameters else 0,
    )
