"""Runs ONNX in ONNX Runtime, and QONNX in qonnx's executor."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from nearfab.core.errors import BadInput
from nearfab.core.network import Network
from nearfab.core.onnx.write import to_onnx

log = logging.getLogger(__name__)

Array = NDArray[Any]

_PROVIDERS = ("CPUExecutionProvider",)
_BATCH_VALUES = 1 << 17
_RUNTIME_ERRORS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.NotImplemented,
    runtime.RuntimeException,
)


def onnx_outputs(path: Path, inputs: Array) -> Array:
    return _run(_session(path), inputs)


def network_outputs(network: Network, images: Array) -> Array:
    """What `reference.logits` gives for a float network. On deep ones it is many times faster."""
    model = to_onnx(network).SerializeToString()
    return _run(onnxruntime.InferenceSession(model, _options(), providers=_PROVIDERS), images)


def onnx_arrangements(path: Path, images: Array) -> Iterator[Array]:
    """`images` in each shape that the model takes, with their values in the same order."""
    session, (_, a, b, c) = _session(path), images.shape
    wanted = session.get_inputs()[0].shape[1:]
    shapes = [(a, b, c), (a * b, c), (a, b * c), (a * b * c,)]
    for shape in [wanted] if all(isinstance(size, int) for size in wanted) else shapes:
        with suppress(*_RUNTIME_ERRORS):
            _run(session, images[:1].reshape(-1, *shape))
            yield images.reshape(-1, *shape)


def qonnx_outputs(model: onnx.ModelProto, inputs: NDArray[Any]) -> NDArray[np.float32] | None:
    """One row for each input, which is reshaped to the model's. None if qonnx cannot run it."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.transformation.infer_shapes import InferShapes

    try:
        with warnings.catch_warnings(action="ignore"):
            wrapped = ModelWrapper(model.SerializeToString())
            (source,) = (e for e in wrapped.graph.input if wrapped.get_initializer(e.name) is None)
            batch, *dims = wrapped.get_tensor_shape(source.name)
            shape = (batch or 1, *(dims if all(dims) else inputs.shape[1:]))
            wrapped.set_tensor_shape(source.name, shape)
            if not wrapped.check_all_tensor_shapes_specified():
                del wrapped.graph.value_info[:]
                wrapped.graph.output[0].type.tensor_type.ClearField("shape")
                wrapped = wrapped.transform(InferShapes())
            rows = []
            for start in range(0, len(inputs), shape[0]):
                fed = np.resize(inputs[start : start + shape[0]], shape).astype(np.float32)
                (result,) = execute_onnx(wrapped, {source.name: fed}).values()
                rows.append(result.reshape(shape[0], -1))
    except Exception as error:  # qonnx raises bare Exceptions.
        log.warning("qonnx cannot run the model, so it was not compared with it: %s", error)
        return None
    return np.concatenate(rows)[: len(inputs)]


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _session(path: Path) -> Any:
    try:
        return onnxruntime.InferenceSession(path, _options(), providers=_PROVIDERS)
    except _RUNTIME_ERRORS as error:
        raise BadInput(f"ONNX Runtime cannot run {path.name}: {error}") from None


def _run(session: Any, inputs: Array) -> Array:
    (entry,) = session.get_inputs()
    fixed = isinstance(entry.shape[0], int)
    size = entry.shape[0] if fixed else max(_BATCH_VALUES // inputs[0].size, 1)
    kind = "float32" if entry.type == "tensor(float)" else entry.type[len("tensor(") : -1]
    outputs = []
    for start in range(0, len(inputs), size):
        batch = inputs[start : start + size].astype(kind)
        full = np.resize(batch, (size, *batch.shape[1:])) if fixed else batch
        outputs.append(session.run(None, {entry.name: full})[0].reshape(len(full), -1))
    return np.concatenate(outputs)[: len(inputs)]
