"""Keras, ONNX and TFLite files: as Networks, and as their own libraries run them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core import endings
from nearfab.core.dataset import Dataset
from nearfab.core.errors import BadInput
from nearfab.core.model_kinds import file_format
from nearfab.core.network import LINEAR, Conv, Network, Shape
from nearfab.core.onnx.execute import onnx_arrangements, qonnx_outputs
from nearfab.core.onnx.execute import onnx_outputs as onnx_outputs
from nearfab.core.onnx.importer import naming
from nearfab.core.onnx.load import is_quantized, load_model
from nearfab.core.onnx.read import from_onnx, has_integer_operators, input_range
from nearfab.core.onnx.tracer import Quantizers
from nearfab.core.settings.train import TrainSettings
from nearfab.nn.freeze import to_network
from nearfab.nn.load import load_keras
from nearfab.nn.scaling import Scaling
from nearfab.nn.tflite.interpreter import tflite_outputs
from nearfab.nn.tflite.load import load_tflite
from nearfab.nn.tflite.read import from_tflite

Array = NDArray[Any]

_ORDERS = ((0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 1, 3))
"""The arrangements of an image's axes that a model may take. Only Keras says which."""
_TRIAL_INPUTS = 8


class TrainedModel:
    """A model's file, which is opened once."""

    def __init__(self, path: Path) -> None:
        self.path, self.format = path, file_format(path)

    @cached_property
    def _model(self) -> Any:
        if self.format == "tflite":
            with naming(self.path):
                return load_tflite(self.path)
        return load_model(self.path) if self.format == "onnx" else load_keras(self.path)

    @property
    def is_qonnx(self) -> bool:
        return self.format == "onnx" and is_quantized(self._model)

    @property
    def is_int8(self) -> bool:
        """Whether TFLite's or ONNX's own quantizers made it: to any width, or the weights alone."""
        if self.format == "tflite":
            return self._model.is_quantized
        return self.format == "onnx" and not self.is_qonnx and has_integer_operators(self._model)

    @cached_property
    def input_range(self) -> tuple[float, float] | None:
        """The lowest and the highest value of a quantized input."""
        if self.format == "keras":
            return None
        model = self._model
        with naming(self.path):
            return model.input_range if self.format == "tflite" else input_range(model)

    def scaling(self, settings: TrainSettings, dataset: Dataset | None = None) -> Scaling:
        return Scaling.of(settings, dataset, self.input_range if self.is_int8 else None)

    def network(
        self,
        scaling: Scaling,
        shape: Shape | None = None,
        quantizers: Quantizers = "ignore",
        keeps_sigmoid: bool = False,
    ) -> Network:
        """The model as a function of raw pixels. `quantizers` matters for an int8 model alone."""
        if self.format == "keras":
            return scaling.ahead_of(to_network(self._model, shape, keeps_sigmoid))
        model, read = self._model, from_tflite if self.format == "tflite" else from_onnx
        if not (self.is_qonnx or quantizers == "round"):
            with naming(self.path):
                network = read(model, shape, quantizers=quantizers, keeps_sigmoid=keeps_sigmoid)
            return scaling.ahead_of(network)
        if scaling.reverse:
            raise BadInput(f"{self.path.name} is quantized, so its channels cannot be reversed.")
        with naming(self.path):
            return read(model, shape, scaling.scale, scaling.offset, quantizers, keeps_sigmoid)

    def outputs(self, inputs: Array, logits: Array) -> Array | None:
        """What the model's own library gives, or None if qonnx cannot run it.

        `logits` are nearfab's for the same inputs. They show how the model wants them arranged.
        """
        if self.format == "keras":
            return _keras_outputs(self._model, inputs)

        def distance(arranged: Array) -> float:
            found = self._run(arranged[:_TRIAL_INPUTS])
            return np.inf if found is None else difference(logits[:_TRIAL_INPUTS], found).mean()

        arrangements = list(self._arrangements(inputs))
        if not arrangements:
            raise BadInput(f"ONNX Runtime cannot run {self.path.name} on these images.")
        first, *others = arrangements
        return self._run(min(first, *others, key=distance) if others else first)

    def _arrangements(self, inputs: Array) -> Iterator[Array]:
        seen = set()
        for order in _ORDERS:
            # Moving an axis of one entry changes nothing, unless the model leaves its sizes open.
            moved = tuple(axis for axis in order if inputs.shape[axis] > 1)
            if self.format == "onnx" and not self.is_qonnx:
                yield from onnx_arrangements(self.path, inputs.transpose(order))
            elif moved not in seen:
                yield inputs.transpose(order)
            seen.add(moved)

    def _run(self, inputs: Array) -> Array | None:
        if self.format == "tflite":
            return tflite_outputs(self.path, inputs)
        return (
            qonnx_outputs(self._model, inputs) if self.is_qonnx else onnx_outputs(self.path, inputs)
        )


def read_scaled(path: Path, settings: TrainSettings, shape: Shape | None = None) -> Network:
    """The network in a file, with the scaling that `settings` state."""
    model = TrainedModel(path)
    return model.network(model.scaling(settings), shape)


def with_two_logits(network: Network) -> Network:
    """A lone yes-or-no score s as the logits 0 and s."""
    *others, last = network.layers
    if not (isinstance(last, Conv) and last.activation == LINEAR and last.groups == 1):
        name = f"{last.name}_answers"
        weights = np.array([0.0, 1.0]).reshape(1, 1, 1, 2)
        pair = Conv(name=name, inputs=(last.name,), weights=weights, bias=np.zeros(2))
        return replace(network, layers=(*network.layers, pair))
    weights, bias = np.insert(last.weights, 0, 0, axis=3), np.insert(last.bias, 0, 0)
    return replace(network, layers=(*others, replace(last, weights=weights, bias=bias)))


def comparable(logits: Array, outputs: Array) -> Array:
    """`logits` without the zero that `with_two_logits` put in front, if it did."""
    return logits[:, 1:] if (logits.shape[1], outputs.shape[1]) == (2, 1) else logits


def difference(logits: Array, outputs: Array) -> Array:
    return endings.errors(comparable(logits, outputs), outputs)


def _keras_outputs(model: Any, inputs: Array) -> Array:
    import keras

    from nearfab.nn.predict import predictor

    with keras.device("cpu"):  # A GPU multiplies with fewer bits than float32 has.
        return predictor(model)(inputs)[0].reshape(len(inputs), -1)
