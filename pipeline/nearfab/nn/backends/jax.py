"""Training on JAX's first device. Its functions are pure, so variables go in and out as values."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import keras
import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset, Images
from nearfab.core.recipe import Recipe
from nearfab.core.settings.train import Method
from nearfab.nn.learner import Learner, Tensor


def device_name() -> str:
    device = jax.devices()[0]
    return "CPU" if device.platform == "cpu" else device.device_kind


def forward(model: Any) -> Callable[[NDArray[np.float32]], list[Tensor]]:
    @jax.jit
    def outputs(values: list[Tensor], images: Tensor) -> list[Tensor]:
        with _holding(model.variables, values):
            return keras.tree.flatten(model(images, training=False))

    size = 0

    def padded(images: NDArray[np.float32]) -> list[Tensor]:
        """Each new size of batch would be compiled again."""
        nonlocal size
        size = max(size, len(images))
        full = np.resize(images, (size, *images.shape[1:]))
        return [np.asarray(each)[: len(images)] for each in outputs(_values(model.variables), full)]

    return padded


class Trainer(Learner):
    def __init__(self, recipe: Recipe, dataset: Dataset, method: Method, seed: int) -> None:
        super().__init__(recipe, dataset, method, seed, "float32")
        self._compiled = jax.jit(self._step, donate_argnums=(0, 1))

    def steps(
        self, images: Images, labels: NDArray[np.int64], rates: NDArray[np.float32], alpha: float
    ) -> NDArray[np.float32]:
        values, sums = _values(self.variables), jax.numpy.zeros(2 + len(self.kernels))
        for batch in zip(images, labels, rates, strict=True):
            values, sums = self._compiled(values, sums, *batch, np.float32(alpha))
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)
        return np.asarray(sums)

    def _step(
        self,
        values: list[Tensor],
        sums: Tensor,
        images: Tensor,
        labels: Tensor,
        rate: Tensor,
        alpha: Tensor,
    ) -> tuple[list[Tensor], Tensor]:
        variables, trainable = self.variables, self.model.trainable_variables

        def objective(weights: list[Tensor]) -> tuple[Tensor, tuple[Tensor, list[Tensor]]]:
            with _holding([*variables, *trainable], [*values, *weights]):
                total, scores = self.objective(images, labels, alpha)
                return total, (scores, _values(variables))

        with _holding(variables, values):
            weights = _values(trainable)
        gradients, (scores, after) = jax.grad(objective, has_aux=True)(weights)
        with _holding(variables, after):
            self.optimizer.learning_rate = rate
            sizes = self.descend(gradients)
            return _values(variables), sums + jax.numpy.concatenate([scores, sizes])


def _holding(variables: Iterable[keras.Variable], values: Iterable[Tensor]) -> keras.StatelessScope:
    return keras.StatelessScope(list(zip(variables, values, strict=True)))


def _values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]
