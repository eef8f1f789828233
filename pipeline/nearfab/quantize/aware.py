"""Fine-tuning with tfmot, towards the frozen model's own logits: pruning, and quantization."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras

from nearfab.core.integer import lower
from nearfab.core.network import Conv, Format, Network
from nearfab.core.progress import task
from nearfab.quantize import calibration, qat_model
from nearfab.quantize.calibration_set import CalibrationSet
from nearfab.quantize.channels import Reals, with_layers
from nearfab.quantize.fidelity import ClassFidelity, Fidelity
from nearfab.quantize.pixels import pixel_layers
from nearfab.quantize.posttraining import Quantized, with_exact_bias

_LEARNING_RATE, _SMALL_NETWORK = 0.025, 20_000
"""The noise of a step grows with the number of weights, so past this many the rate falls."""
_LARGEST_UNIT = 4
"""In steps of a weight. The learning rate must shrink with the rounding error that it is to mend,
or its own noise makes wide weights worse than they started."""
_SOFTENING = 2.5
"""Softer targets also teach what the frozen model thinks of the wrong classes."""
_FREEZING = 0.9
"""The share of the steps after which every weight is frozen, and only biases still learn."""
_CLOSENESS = 0.25
"""How much a weight's turn to freeze follows from its being near an integer, not from chance."""
_PRUNING = 0.6
_MASK_UPDATES = 20
_TYPICAL_IMAGES = 128


def prune(
    network: Network, sparsity: dict[str, float], calibration_set: CalibrationSet, steps: int
) -> Network:
    """Fine-tunes a float network, while the named convs' smallest weights go to zero."""
    layers, kept = _float_layers(network, calibration_set), pixel_layers(network)
    for name in kept:
        layers[name].trainable = False
    every = max(int(steps * _PRUNING / _MASK_UPDATES), 1)
    end = min(every * _MASK_UPDATES, steps)
    wrappers = {
        name: tfmot.sparsity.keras.prune_low_magnitude(
            layers[name], tfmot.sparsity.keras.PolynomialDecay(0.0, share, 0, end, frequency=every)
        )
        for name, share in sparsity.items()
        if share
    }
    model = qat_model.build(network, layers | wrappers)
    for wrapper in wrappers.values():
        wrapper.pruning_step.assign(0)
    _distil("Pruning", model, calibration_set, steps, [])
    for wrapper in wrappers.values():
        wrapper.pruning_obj.weight_mask_op()
    trained = [layer.as_conv(layer.kernel) for name, layer in layers.items() if name not in kept]
    return with_layers(network, trained)


def train(start: Quantized, calibration_set: CalibrationSet, steps: int) -> Network:
    """Quantization-aware training. Formats and scales stay, and the weights adapt to them.

    They start from their rounded values: a large network cannot make up the whole rounding again.
    """
    random, grids = np.random.default_rng(calibration_set.seed), lower(start.network).grids
    originals = {conv.name: conv for conv in start.original.convs}
    layers, freezers = {}, {}
    for conv, inputs in _typical_inputs(start.network, calibration_set):
        name, step, original = conv.name, start.steps[conv.name], originals[conv.name]
        # A power of two, so that scaling by it is exact.
        size = 2.0 ** round(math.log2(np.clip(_rms(original.weights / step), 1, _LARGEST_UNIT)))
        bias_steps = step * 2.0 ** grids[conv.inputs[0]].exponent
        layers[name] = qat_model.Convolution(conv, size * step, inputs, original, bias_steps)
        if name in pixel_layers(start.original):
            layers[name].trainable = False
            continue
        turns = random.random(conv.weights.shape, np.float32)
        freezers[name] = _Freezer(layers[name].kernel, size, start.formats[name], turns)
    wrappers = {name: qat_model.quantized(layers[name], freezers[name]) for name in freezers}
    model = qat_model.build(start.network, layers | wrappers)
    _distil("Quantization-aware training", model, calibration_set, steps, list(freezers.values()))

    trained = [layers[name].as_conv(freezer.rounded) for name, freezer in freezers.items()]
    exact = [with_exact_bias(c, start.steps[c.name], grids[c.inputs[0]]) for c in trained]
    return with_layers(start.network, exact)


class _Freezer(qat_model.Quantizer):
    """Rounds a kernel for good, a few weights at a time, while the rest learn to make up for it.

    Rounding them all at every step leaves weights flipping between two integers to the end, and
    did no better than quantizing without training.
    """

    def __init__(self, kernel: tf.Variable, size: float, grid: Format, turns: Reals) -> None:
        self._kernel, self._size, self._grid, self._turns = kernel, size, grid, turns
        self._frozen = tf.Variable(tf.zeros(kernel.shape, tf.bool), trainable=False)
        self._values = tf.Variable(tf.zeros(kernel.shape), trainable=False)

    @property
    def rounded(self) -> tf.Tensor:
        return self._values.read_value()

    def advance(self, progress: tf.Tensor) -> None:
        # Most freeze early, since the last few have little left to make up for them.
        due = 1 - tf.square(tf.maximum(1 - progress / _FREEZING, 0))
        steps = tf.clip_by_value(self._kernel * self._size, self._grid.low, self._grid.high)
        nearest = tf.round(steps)
        turns = _CLOSENESS * 2 * tf.abs(steps - nearest) + (1 - _CLOSENESS) * self._turns
        self._kernel.assign(steps * (1 / self._size))
        self._values.assign(tf.where(self._frozen, self._values, nearest * (1 / self._size)))
        self._frozen.assign(self._frozen | (turns <= due))

    def build(self, tensor_shape: Any, name: str, layer: Any) -> dict:
        return {}

    def __call__(self, inputs: tf.Tensor, training: bool, weights: dict, **_: Any) -> tf.Tensor:
        return tf.where(self._frozen, self._values, inputs)

    def get_config(self) -> dict:
        return {}


def _rms(values: Reals) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) or 1.0


def _float_layers(
    network: Network, calibration_set: CalibrationSet
) -> dict[str, qat_model.Convolution]:
    return {
        conv.name: qat_model.Convolution(conv, _rms(conv.weights), inputs)
        for conv, inputs in _typical_inputs(network, calibration_set)
    }


def _typical_inputs(
    network: Network, calibration_set: CalibrationSet
) -> Iterator[tuple[Conv, Reals]]:
    for layer, maps in calibration.walk(network, calibration_set.images[:_TYPICAL_IMAGES]):
        if isinstance(layer, Conv):
            yield layer, maps[layer.inputs[0]]


def _loss(fidelity: Fidelity, wanted: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    if not isinstance(fidelity, ClassFidelity):
        return tf.reduce_mean(tf.square(logits - wanted)) / fidelity.variance
    sharpness = 1 / (fidelity.temperature * _SOFTENING)
    chances = tf.nn.softmax(wanted * sharpness)
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(chances, logits * sharpness))


def _distil(
    title: str,
    model: tf_keras.Model,
    calibration_set: CalibrationSet,
    steps: int,
    freezers: list[_Freezer],
) -> None:
    teacher = qat_model.build(
        calibration_set.network, _float_layers(calibration_set.network, calibration_set)
    )
    rate = _LEARNING_RATE * min(math.sqrt(_SMALL_NETWORK / calibration_set.network.weight_count), 1)
    schedule = tf_keras.optimizers.schedules.CosineDecay(rate, steps)
    optimizer = tf_keras.optimizers.legacy.Adam(schedule, beta_2=0.99)
    variables = model.trainable_weights

    @tf.function(autograph=False)
    def step(images: tf.Tensor) -> None:
        images = tf.cast(images, tf.float32)
        wanted = teacher(images)
        with tf.GradientTape() as tape:
            loss = _loss(calibration_set.fidelity, wanted, model(images, training=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        for freezer in freezers:
            freezer.advance(tf.cast(optimizer.iterations, tf.float32) / steps)

    with task(title, steps) as advance:
        for images in itertools.islice(
            calibration_set.batches(calibration_set.dataset.train), steps
        ):
            step(images)
            advance()
