"""A recipe as Keras models: one that trains fast, and the plain one that users get.

Both have the same layers under the same names. The one for training runs each max-pool straight
after its conv, so that batch norm and the activation see a quarter of the values. They are rising
functions, since the norm's scale is kept from going negative, so the result is the same. A
hard-swish dips before it rises, so it keeps the recipe's order.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import layers

from nearfab.core import recipe as steps
from nearfab.core.dataset import Dataset
from nearfab.core.network import INPUT, Window
from nearfab.core.recipe import ACTIVATIONS, AnyStep, Recipe
from nearfab.nn.layers import ResponseNorm

Tensor = Any

_NORM_MOMENTUM = 0.9
_COMPANION_SIDE = 8
"""A larger map is averaged down to this before its companion, to bound the companion's size."""
_PIXEL_SAMPLE = 1 << 22


def companion_steps(recipe: Recipe, classes: int) -> list[AnyStep]:
    """Where companions sit: as marked, or else on each pool, or else on each hidden layer."""
    every = recipe.steps(classes)
    classifier = max(n for n, step in enumerate(every) if isinstance(step, steps.Weighted))
    hidden = every[:classifier]
    return (
        [step for step in every if step.companion]
        or [step for step in hidden if isinstance(step, steps.Pool)]
        or [step for step in hidden if isinstance(step, steps.Weighted)]
    )


def training_model(
    recipe: Recipe, dataset: Dataset, seed: int, companions: list[AnyStep], dtype: str
) -> keras.Model:
    """Raw pixels in; a list out, of the logits and then each companion's."""
    builder = _Builder(seed, dtype, for_training=True)
    image, logits = builder.build(recipe, dataset, {step.name for step in companions})
    heads = [builder.companion(step.name, len(dataset.classes)) for step in companions]
    return keras.Model(image, [logits, *heads])


def plain_model(recipe: Recipe, dataset: Dataset, trained: keras.Model) -> keras.Model:
    """The recipe as written, in float32 and without companions, with `trained`'s weights."""
    model = keras.Model(*_Builder(0, "float32", for_training=False).build(recipe, dataset, set()))
    for layer in model.layers:
        if layer.weights:
            layer.set_weights(trained.get_layer(layer.name).get_weights())
    return model


class _SplitConv2D(layers.Conv2D):
    """One conv for each group. Keras's own grouped conv trains ten times slower on the CPU."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        convolve = super().convolution_op
        parts = (keras.ops.split(each, self.groups, axis=-1) for each in (inputs, kernel))
        return keras.ops.concatenate(list(map(convolve, *parts)), axis=-1)


@dataclass
class _Builder:
    seed: int
    dtype: str
    for_training: bool
    taps: dict[str, Tensor] = field(default_factory=dict)
    """What each step's companion would read: a weighted layer's total, or another's output."""

    def build(self, recipe: Recipe, dataset: Dataset, tapped: set[str]) -> tuple[Tensor, Tensor]:
        todo = recipe.steps(len(dataset.classes))
        shared = tapped | {step.skip for step in todo if isinstance(step, steps.Add)}
        shared |= {step.input for step in todo if step.input}
        image = keras.Input(dataset.shape, name=INPUT)
        x = self._scaled(image, dataset, todo)
        outputs = {INPUT: x}
        while todo:
            step = todo.pop(0)
            x = outputs[step.input] if step.input else x
            if isinstance(step, steps.Weighted):
                x = self._total(step, x)
                rises = step.activation != "hard_swish"
                early = self.for_training and rises and step.name not in shared
                pool = todo.pop(0) if early and _max_pool_next(todo) else None
                x = self._finish(step, self._unweighted(pool, x, outputs) if pool else x)
                step = pool or step
            elif isinstance(step, steps.Excite):
                x = self._excited(step, self._as_map(x))
            else:
                x = self._unweighted(step, x, outputs)
            outputs[step.name] = x
            self.taps.setdefault(step.name, x)
        return image, layers.Flatten(name="logits_flat", dtype="float32")(x)

    def companion(self, name: str, classes: int) -> Tensor:
        x = self.taps[name]
        if x.ndim == 4 and max(x.shape[1:3]) > _COMPANION_SIDE:
            size = [math.ceil(side / _COMPANION_SIDE) for side in x.shape[1:3]]
            x = layers.AveragePooling2D(size, dtype=self.dtype)(x)
        head = layers.Dense(classes, kernel_initializer="zeros", name=f"{name}_companion")
        return head(layers.Flatten()(x))

    def _scaled(self, image: Tensor, dataset: Dataset, todo: list[AnyStep]) -> Tensor:
        images = dataset.train.images
        sample = images[:: max(images.size // _PIXEL_SAMPLE, 1)].astype(np.float32)
        # An offset would cost a layer in hardware, unless the first layer can absorb it.
        first = next(step for step in todo if not isinstance(step, steps.Dropout))
        absorbs = isinstance(first, steps.Weighted) and getattr(first, "padding", 0) in ("valid", 0)
        mean = float(sample.mean()) if absorbs else 0.0
        scale = 1 / max(float(np.sqrt(np.mean((sample - mean) ** 2))), 1.0)
        return layers.Rescaling(scale, -mean * scale, name="input_scale", dtype="float32")(image)

    def _total(self, step: steps.Weighted, x: Tensor) -> Tensor:
        gain = 1.0 if step.activation == "linear" else 2.0
        initializer = keras.initializers.VarianceScaling(
            gain, distribution="uniform", seed=self._next_seed()
        )
        common = {"name": step.name, "dtype": self.dtype, "use_bias": step.batch_norm != "before"}
        if not isinstance(step, steps.Conv):
            x = layers.Flatten(dtype=self.dtype)(x) if x.ndim > 2 else x
            return layers.Dense(step.units, kernel_initializer=initializer, **common)(x)
        x = self._as_map(x)
        if isinstance(step.padding, int):
            x = self._padded(x, step.window(x.shape[1:]))
        common |= {"strides": step.stride, "padding": "same" if step.padding == "same" else "valid"}
        if step.groups == x.shape[3] == step.units and step.stride[0] == step.stride[1]:
            return layers.DepthwiseConv2D(step.kernel, depthwise_initializer=initializer, **common)(
                x
            )
        conv = _SplitConv2D if self.for_training and step.groups > 1 else layers.Conv2D
        return conv(
            step.units, step.kernel, groups=step.groups, kernel_initializer=initializer, **common
        )(x)

    def _finish(self, step: steps.Weighted, x: Tensor) -> Tensor:
        norm = layers.BatchNormalization(
            momentum=_NORM_MOMENTUM,
            gamma_constraint=keras.constraints.NonNeg(),
            name=f"{step.name}_norm",
            dtype=self.dtype,
        )
        x = self.taps[step.name] = norm(x) if step.batch_norm == "before" else x
        x = self._activated(x, step.activation or "linear", step.name)
        return norm(x) if step.batch_norm == "after" else x

    def _excited(self, step: steps.Excite, x: Tensor) -> Tensor:
        def dense(part: str, units: int, inputs: Tensor) -> Tensor:
            initializer = keras.initializers.HeUniform(self._next_seed())
            name = f"{step.name}_{part}"
            conv = layers.Conv2D(
                units, 1, kernel_initializer=initializer, name=name, dtype=self.dtype
            )
            return conv(inputs)

        pool = layers.AveragePooling2D(x.shape[1:3], name=f"{step.name}_mean", dtype=self.dtype)
        hidden = self._activated(dense("reduce", step.units, pool(x)), "relu", step.name)
        gate = layers.Activation("hard_sigmoid", name=f"{step.name}_gate", dtype=self.dtype)
        gates = gate(dense("expand", x.shape[3], hidden))
        return layers.Multiply(name=step.name, dtype=self.dtype)([x, gates])

    def _unweighted(self, step: AnyStep, x: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        common: dict[str, Any] = {"name": step.name, "dtype": self.dtype}
        match step:
            case steps.Pool():
                x = self._as_map(x)
                window = step.window(x.shape[1:])
                if step.kind == "max":
                    pool = layers.MaxPooling2D(window.kernel, window.stride, step.padding, **common)
                    return pool(x)
                pool = layers.AveragePooling2D(window.kernel, window.stride, **common)
                return pool(self._padded(x, window))
            case steps.Add():
                total = layers.Add(**common)([self._as_map(x), self._as_map(outputs[step.skip])])
                return self._activated(total, step.activation, step.name)
            case steps.Dropout():
                return layers.Dropout(step.rate, seed=self._next_seed(), **common)(x)
            case steps.ResponseNorm():
                norm = ResponseNorm(step.size, step.alpha, step.beta, step.bias, **common)
                return norm(self._as_map(x))
        raise NotImplementedError(step.type)

    def _activated(self, x: Tensor, kind: str, name: str) -> Tensor:
        if kind == "linear":
            return x
        if kind == "hard_swish":
            return layers.Activation("hard_silu", name=f"{name}_{kind}", dtype=self.dtype)(x)
        ceiling, slope = ACTIVATIONS[kind].ceiling, ACTIVATIONS[kind].slope
        return layers.ReLU(ceiling, slope, name=f"{name}_{kind}", dtype=self.dtype)(x)

    def _padded(self, x: Tensor, window: Window) -> Tensor:
        if not any(window.pads):
            return x
        return layers.ZeroPadding2D((window.pads[::2], window.pads[1::2]), dtype=self.dtype)(x)

    def _as_map(self, x: Tensor) -> Tensor:
        return x if x.ndim == 4 else layers.Reshape((1, 1, x.shape[1]), dtype=self.dtype)(x)

    def _next_seed(self) -> int:
        self.seed = int(np.random.default_rng(self.seed).integers(1 << 30))
        return self.seed


def _max_pool_next(todo: list[AnyStep]) -> bool:
    after = todo[0] if todo else None
    return isinstance(after, steps.Pool) and after.kind == "max" and not after.input
