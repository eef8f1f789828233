"""Trained models in files, Keras or ONNX: as Networks, and as their own libraries run them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from nearfab.core.errors import BadInput
from nearfab.core.network import LINEAR, Conv, Network, Shape
from nearfab.core.onnx import read_onnx
from nearfab.core.onnx.load import is_quantized, load_model
from nearfab.core.settings.train import TrainSettings
from nearfab.nn.freeze import to_network
from nearfab.nn.load import load_keras
from nearfab.nn.scaling import Scaling

Array = NDArray[Any]

_BATCH_VALUES = 1 << 17
_RUNTIME_ERRORS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.NotImplemented,
    runtime.RuntimeException,
)


def read_scaled(path: Path, settings: TrainSettings, shape: Shape | None = None) -> Network:
    """The network in a .keras, .h5 or .onnx file, with the scaling that `settings` state."""
    scaling = Scaling.of(settings)
    if _is_onnx(path) and is_quantized(load_model(path)):
        if scaling.reverse:
            raise BadInput(f"{path.name} is quantized, so its channels cannot be reversed.")
        return read_onnx(path, shape, scaling.scale, scaling.offset)
    network = read_onnx(path, shape) if _is_onnx(path) else to_network(load_keras(path), shape)
    return scaling.ahead_of(_with_two_logits(network, path) if network.classes == 1 else network)


def _with_two_logits(network: Network, path: Path) -> Network:
    """A lone yes-or-no score s as the logits 0 and s."""
    *others, last = network.layers
    if not isinstance(last, Conv) or last.activation != LINEAR:
        raise BadInput(
            f"{path.name} has one output, so it must end with a linear or sigmoid Dense."
        )
    weights, bias = np.insert(last.weights, 0, 0, axis=3), np.insert(last.bias, 0, 0)
    return replace(network, layers=(*others, replace(last, weights=weights, bias=bias)))


def difference(path: Path, inputs: Array, logits: Array) -> float:
    """How far `logits` are from the outputs of the model in `path`, as a share of their size.

    The model may end in a softmax or a sigmoid, which `logits` have not been through.
    """
    from scipy.special import expit, log_softmax, softmax

    size = np.maximum(np.abs(logits).max(axis=1, keepdims=True), 1)
    endings = [logits, softmax(logits, axis=1), log_softmax(logits, axis=1), expit(logits)]
    candidates = _onnx_readings(path, inputs) if _is_onnx(path) else [_keras_outputs(path, inputs)]
    errors = (
        np.max(np.abs(ending[:, -outputs.shape[1] :] - outputs) / size)
        for outputs in candidates
        if outputs.shape[1] in (1, logits.shape[1])
        for ending in endings
    )
    return float(min(errors, default=math.inf))


def onnx_outputs(path: Path, inputs: Array) -> Array:
    return _run(_session(path), inputs)


def _keras_outputs(path: Path, inputs: Array) -> Array:
    import keras

    from nearfab.nn.predict import predictor

    with keras.device("cpu"):  # A GPU multiplies with fewer bits than float32 has.
        return predictor(load_keras(path))(inputs)[0].reshape(len(inputs), -1)


def _onnx_readings(path: Path, inputs: Array) -> Iterator[Array]:
    """The outputs for each arrangement of the images that the model takes: ONNX names none."""
    session = _session(path)
    wanted = session.get_inputs()[0].shape[1:]
    for order in ((0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 1, 3)):
        arranged = inputs.transpose(order)
        _, a, b, c = arranged.shape
        shapes = [(a, b, c), (a * b, c), (a, b * c), (a * b * c,)]
        for shape in [wanted] if all(isinstance(size, int) for size in wanted) else shapes:
            with suppress(*_RUNTIME_ERRORS):
                yield _run(session, arranged.reshape(-1, *shape))


def _session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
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


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"
