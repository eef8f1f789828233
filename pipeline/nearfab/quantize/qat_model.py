"""A Network as a tf_keras model, the only kind that tfmot takes, computing just what it does."""

from dataclasses import replace
from typing import Any, TypeAlias, assert_never

import numpy as np
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras

from nearfab.core.functions import Formula
from nearfab.core.network import (
    INPUT,
    LINEAR,
    Add,
    Concat,
    Conv,
    Format,
    Layer,
    Network,
    Pads,
    Pool,
    Product,
    Table,
)
from nearfab.core.reference import Maps
from nearfab.quantize import calibration
from nearfab.quantize.channels import Reals, with_layers

Quantizer: TypeAlias = tfmot.quantization.keras.quantizers.Quantizer


class Convolution(tf_keras.layers.Layer, tfmot.sparsity.keras.PrunableLayer):
    """A conv whose variables are easy to train without the batch norm that was folded into it.

    They start at a size of about one, so one learning rate suits them all. And `mean` stands for
    the bias, which follows the kernel so that a weight's move does not shift the mean total.
    """

    def __init__(
        self,
        conv: Conv,
        unit: Reals | float,
        inputs: Maps,
        unrounded: Conv | None = None,
        bias_steps: Reals | None = None,
    ) -> None:
        """The kernel counts in multiples of `unit`. `inputs` is a typical batch.

        Zero weights stay zero, unless they are not zero in `unrounded`. A quantized conv's bias
        must stay on `bias_steps`: the least error below a step would floor a whole step lower.
        """
        super().__init__()
        self.conv, self.unit = conv, np.float32(unit)
        self.bias_steps = None if bias_steps is None else bias_steps.astype(np.float32)
        self.mask = ((unrounded or conv).weights != 0).astype(np.float32)
        patches = calibration.patches(conv, inputs)
        centre = patches.mean(axis=1).T.repeat(conv.units // conv.groups, axis=1)
        self.centre = centre.reshape(conv.weights.shape)
        self.mean_unit = self.unit * np.float32(4 * patches.std() or 1)
        mean = conv.bias + (conv.weights * self.centre).sum(axis=(0, 1, 2))
        self.kernel = self._variable("kernel", conv.weights / unit)
        self.mean = self._variable("mean", mean / self.mean_unit)

    def _variable(self, name: str, start: Reals) -> tf.Variable:
        return self.add_weight(name, start.shape, initializer=lambda *_, **__: np.float32(start))

    def get_prunable_weights(self) -> list[tf.Variable]:
        return [self.kernel]

    def parameters(self, kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Real weights and biases. The mask stops training from regrowing pruned weights."""
        weights = kernel * (self.unit * self.mask)
        bias = self.mean * self.mean_unit - tf.reduce_sum(weights * self.centre, (0, 1, 2))
        if self.bias_steps is not None:
            rounded = tf.round(bias / self.bias_steps) * self.bias_steps
            bias = tf.stop_gradient(rounded) + (bias - tf.stop_gradient(bias))
        return weights, bias

    def as_conv(self, kernel: tf.Tensor) -> Conv:
        weights, bias = (each.numpy().astype(np.float64) for each in self.parameters(kernel))
        return replace(self.conv, weights=weights, bias=bias)

    def call(self, values: tf.Tensor) -> tf.Tensor:
        conv = self.conv
        kernel, bias = self.parameters(self.kernel)
        values = _pad(values, conv.pads, 0)
        rows, columns, inputs, units = conv.weights.shape
        if conv.groups == 1 and values.shape[1:3] == (rows, columns):
            flat = tf.reshape(values, (-1, rows * columns * inputs))
            total = (flat @ tf.reshape(kernel, (-1, units)))[:, None, None]
        elif conv.groups > 1 and inputs == 1 and conv.stride[0] == conv.stride[1]:
            kernel = tf.reshape(kernel, (rows, columns, conv.groups, -1))
            total = tf.nn.depthwise_conv2d(values, kernel, (1, *conv.stride, 1), "VALID")
        else:
            # TensorFlow has no gradient for groups on a CPU.
            parts = zip(
                *(tf.split(each, conv.groups, -1) for each in (values, kernel)), strict=True
            )
            total = tf.concat([tf.nn.conv2d(*part, conv.stride, "VALID") for part in parts], -1)
        return tf.nn.bias_add(total, bias)


class _Config(tfmot.quantization.keras.QuantizeConfig):
    """Weights only: `build` rounds outputs, after a max-pool where it can."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def get_weights_and_quantizers(self, layer: Convolution) -> list:
        return [(layer.kernel, self.quantizer)]

    def set_quantize_weights(self, layer: Convolution, quantize_weights: list) -> None:
        (layer.kernel,) = quantize_weights

    def get_activations_and_quantizers(self, layer: Convolution) -> list:
        return []

    def set_quantize_activations(self, layer: Convolution, quantize_activations: list) -> None:
        pass

    def get_output_quantizers(self, layer: Convolution) -> list:
        return []

    def get_config(self) -> dict:
        return {}


def quantized(layer: Convolution, quantizer: Quantizer) -> tf_keras.layers.Layer:
    # quantize_apply would swap this config for one that leaves the weights float.
    return tfmot.quantization.keras.QuantizeWrapperV2(layer, _Config(quantizer))


def build(network: Network, convs: dict[str, tf_keras.layers.Layer]) -> tf_keras.Model:
    """Raw pixels to logits. `convs` computes each conv's total."""
    images = tf_keras.Input(network.input_shape)
    maps = {INPUT: _round(network.input_format, images)}
    for layer in _round_after_pools(network).layers:
        inputs = [maps[name] for name in layer.inputs]
        match layer:
            case Conv():
                total = convs[layer.name](*inputs)
            case Pool():
                total = _pool(layer, *inputs)
            case Add():
                total = sum(inputs[1:], inputs[0])
            case Concat():
                total = tf.concat(inputs, axis=-1)
            case Product():
                total = inputs[0] * inputs[1]
            case Table():
                total = _table(layer, *inputs)
            case _:
                assert_never(layer)
        maps[layer.name] = _round(layer.output, _activate(layer, total))
    return tf_keras.Model(images, tf_keras.layers.Flatten()(maps[network.layers[-1].name]))


def _round_after_pools(network: Network) -> Network:
    """The same function with a quarter of the values to round, and no ties to split gradients."""
    changed: list[Layer] = []
    for conv in network.convs:
        match [layer for layer in network.layers if conv.name in layer.inputs]:
            case [Pool(kind="max", output=None) as pool] if pool.activation == LINEAR:
                changed.append(replace(conv, activation=LINEAR, output=None))
                changed.append(replace(pool, activation=conv.activation, output=conv.output))
    return with_layers(network, changed)


def _pad(values: tf.Tensor, pads: Pads, fill: float) -> tf.Tensor:
    top, left, bottom, right = pads
    sides = ((0, 0), (top, bottom), (left, right), (0, 0))
    return tf.pad(values, sides, constant_values=fill) if any(pads) else values


def _pool(pool: Pool, values: tf.Tensor) -> tf.Tensor:
    window = pool.window
    if pool.skips_padding:
        areas = window.areas(*values.shape[1:3])[..., None].astype(np.float32)
        # Whole sums first: the least error below a step would floor a whole step lower.
        ones = tf.ones((*window.kernel, values.shape[3], 1))
        padded = _pad(values, window.pads, 0)
        sums = tf.nn.depthwise_conv2d(padded, ones, (1, 1, 1, 1), "VALID")
        return sums[:, :: window.stride[0], :: window.stride[1]] / areas
    combine, fill = (tf.nn.max_pool2d, -1e30) if pool.kind == "max" else (tf.nn.avg_pool2d, 0.0)
    return combine(_pad(values, window.pads, fill), window.kernel, window.stride, "VALID")


class _Operators:
    """TensorFlow's functions, under the names that a Formula uses."""

    def __getattr__(self, name: str) -> Any:
        return tf.math.pow if name == "power" else getattr(tf.math, name)


def _table(table: Table, values: tf.Tensor) -> tf.Tensor:
    assert isinstance(table.function, Formula), "Only a quantized model's file stores results."
    inner = table.function.evaluate(values / table.input_gains.astype(np.float32), _Operators())
    return inner * table.output_gains.astype(np.float32)


def _activate(layer: Layer, total: tf.Tensor) -> tf.Tensor:
    slope, ceiling = layer.activation.slope, layer.activation.ceiling
    if slope != 1:
        total = tf.nn.leaky_relu(total, slope) if slope else tf.nn.relu(total)
    return total if ceiling is None else tf.minimum(total, ceiling)


def _round(grid: Format | None, values: tf.Tensor) -> tf.Tensor:
    if grid is None:
        return values
    step = 2.0**grid.exponent
    if grid.rounding == "even":
        steps = tf.clip_by_value(values / step, grid.low, grid.high)
        return (tf.stop_gradient(tf.round(steps)) + (steps - tf.stop_gradient(steps))) * step
    # This fused operation rounds half up, and stops the gradient of saturated values.
    return tf.quantization.fake_quant_with_min_max_args(
        values - step / 2, grid.low * step, grid.high * step, grid.bits
    )
