"""The losses and optimizers, in Keras's backend-neutral operations."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from nearfab.core.settings.train import Method

Tensor = Any

_COMPANION_MARGIN = 5e-4
"""The weight of |w|^2 in a companion's objective, which the paper leaves to weight decay."""
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
"""Jordan's quintic (Muon, 2024): it pushes every singular value towards one."""
_NEWTON_SCHULZ_STEPS = 3
_LARGEST_TO_ORTHOGONALISE = 256
"""The work grows with the square of a matrix's shorter side."""
_PRETRAINED_KERNEL, _PRETRAINED_BIAS = 0.03, 0.02
"""The shares of the learning rate that pretrained weights take."""


def mean_loss(method: Method, labels: Tensor, logits: Tensor) -> Tensor:
    classes = logits.shape[1]
    truth = ops.one_hot(labels, classes)
    # An outlier's label is negative, and matches no class: the hinge pushes all its logits down.
    if method.loss == "hinge":
        return ops.mean(ops.sum(ops.square(ops.relu(1 - (2 * truth - 1) * logits)), axis=1))
    smoothing = method.label_smoothing or 0.0
    target = truth * (1 - smoothing)
    target += (1 - ops.sum(target, axis=1, keepdims=True)) / classes
    return ops.mean(ops.categorical_crossentropy(target, logits, from_logits=True))


def companion_loss(loss: Tensor, kernel: Tensor, gamma: float) -> Tensor:
    """Zero, with no gradient, once the companion is good enough."""
    return ops.relu(_COMPANION_MARGIN * ops.sum(ops.square(kernel)) + loss - gamma)


def make_optimizer(
    method: Method,
    model: keras.Model,
    hidden: list[keras.Variable],
    pretrained: Sequence[keras.Variable] = (),
) -> Any:
    """`hidden` are the kernels that feed another layer's weights."""
    if method.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(
            momentum=0.9, nesterov=True, weight_decay=method.weight_decay
        )
        optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    else:
        orthogonal = hidden * (method.optimizer == "muon")
        optimizer = ScaledAdam(method.weight_decay or 0.0, orthogonal, pretrained)
    optimizer.build(model.trainable_variables)
    return optimizer


class ScaledAdam(keras.optimizers.Adam):
    """AdamW whose rate is a share of each filter's length, so one rate suits every size of layer.

    The kernels in `orthogonal` take Muon's step: their momentum, made nearly orthogonal. The
    `pretrained` variables take far smaller steps, in proportion to their size, and do not decay.
    """

    def __init__(
        self,
        decay: float,
        orthogonal: list[keras.Variable],
        pretrained: Sequence[keras.Variable] = (),
    ) -> None:
        super().__init__(beta_2=0.99)
        self._decay = decay
        self._orthogonal = {
            self._var_key(kernel)
            for kernel in orthogonal
            if 1 < min(math.prod(kernel.shape[:-1]), kernel.shape[-1]) <= _LARGEST_TO_ORTHOGONALISE
        }
        self._gentle = {self._var_key(each): _gentle_rate(each.numpy()) for each in pretrained}

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if (share := self._gentle.get(self._var_key(variable))) is not None:
            super().update_step(gradient, variable, learning_rate * share)
            return
        if len(variable.shape) == 1:
            super().update_step(gradient, variable, learning_rate * 0.25)
            return
        self.assign(variable, variable * (1 - self._decay * learning_rate))
        inputs, units = math.prod(variable.shape[:-1]), variable.shape[-1]
        if self._var_key(variable) not in self._orthogonal:
            inputs = math.prod(variable.shape[:2]) if units == 1 else inputs  # Depthwise.
            super().update_step(gradient, variable, learning_rate / math.sqrt(inputs))
            return
        momentum = self._momentums[self._get_variable_index(variable)]
        average = momentum * self.beta_1 + gradient
        self.assign(momentum, average)
        step = _orthogonalised(ops.reshape(gradient + self.beta_1 * average, (inputs, units)))
        length = learning_rate * math.sqrt(max(units / inputs, 1))
        self.assign_sub(variable, ops.reshape(step, variable.shape) * length)


def _gentle_rate(values: Tensor) -> Tensor:
    """For each filter, as folding a batch norm in leaves some far larger than others."""
    if values.ndim == 1:
        return _PRETRAINED_BIAS
    # A depthwise kernel has its filters on the third axis. A classifier's all count as one.
    filters = (0, 1) if values.shape[-1] == 1 or values.ndim == 2 else (0, 1, 2)
    return _PRETRAINED_KERNEL * np.sqrt(np.mean(values**2, axis=filters, keepdims=True))


def _orthogonalised(matrix: Tensor) -> Tensor:
    wide = matrix.shape[0] < matrix.shape[1]
    x = ops.transpose(matrix) if wide else matrix
    x = x * ops.rsqrt(ops.sum(ops.square(x)) + 1e-20)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = ops.matmul(ops.transpose(x), x)
        x = a * x + ops.matmul(x, b * gram + c * ops.matmul(gram, gram))
    return ops.transpose(x) if wide else x
