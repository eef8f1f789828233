"""A recipe's model and optimizer, and one step of training, in backend-neutral operations."""

from abc import ABC, abstractmethod
from typing import Any

import keras
import numpy as np
from keras import ops
from llvmlite.binding import get_host_cpu_features
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset, Images
from nearfab.core.recipe import Recipe, Weighted
from nearfab.core.settings.train import Method
from nearfab.nn.build import companion_steps, training_model
from nearfab.nn.optimize import companion_loss, make_optimizer, mean_loss
from nearfab.nn.pretrained import start

Tensor = Any

_BFLOAT16_MACS = 3_000_000
"""Below this, the casts cost more than the narrower products save."""


def cpu_dtype(recipe: Recipe, dataset: Dataset) -> str:
    """What oneDNN trains this recipe fastest in."""
    network = recipe.network(dataset.shape, len(dataset.classes))
    # Depthwise convs train over twice as slowly in bfloat16.
    is_depthwise = any(1 < conv.groups == conv.units for conv in network.convs)
    large = network.macs >= _BFLOAT16_MACS and not is_depthwise
    return "mixed_bfloat16" if large and get_host_cpu_features().get("avx512bf16") else "float32"


class Learner(ABC):
    def __init__(
        self, recipe: Recipe, dataset: Dataset, method: Method, seed: int, dtype: str
    ) -> None:
        classes = len(dataset.classes)
        self.method = method
        self.companions = companion_steps(recipe, classes) if method.deep_supervision else []
        self.model = training_model(recipe, dataset, seed, self.companions, dtype)
        names = [step.name for step in recipe.steps(classes) if isinstance(step, Weighted)]
        share = 1 if method.fine_tune is None else method.fine_tune
        started = start(self.model, recipe, dataset, share)
        weighted = (self.model.get_layer(name) for name in names)
        self.kernels = {layer.name: layer.kernel for layer in weighted if layer.trainable}
        pretrained = [v for name in started for v in self.model.get_layer(name).trainable_variables]
        hidden = [*self.kernels.values()][:-1]
        self.optimizer = make_optimizer(method, self.model, hidden, pretrained)

    @property
    def variables(self) -> list[keras.Variable]:
        """All that changes in training, the state of dropout's generators included."""
        return [*self.model.variables, *self.optimizer.variables]

    @abstractmethod
    def steps(
        self, images: Images, labels: NDArray[np.int64], rates: NDArray[np.float32], alpha: float
    ) -> NDArray[np.float32]:
        """Take a step for each batch, and return the sums over those steps of the loss, the
        accuracy, and each kernel's mean squared gradient."""

    def objective(self, images: Tensor, labels: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """What to minimise; and beside it, the output's loss and accuracy."""
        outputs = keras.tree.flatten(self.model(ops.cast(images, "float32"), training=True))
        loss, *losses = (mean_loss(self.method, labels, logits) for logits in outputs)
        objective = loss
        for step, its_loss in zip(self.companions, losses, strict=True):
            kernel = self.model.get_layer(f"{step.name}_companion").kernel
            gamma = self.method.gamma if step.gamma is None else step.gamma
            objective += alpha * companion_loss(its_loss, kernel, gamma or 0.0)
        right = ops.equal(ops.argmax(outputs[0], axis=1), labels)
        return objective, ops.stack([loss, ops.mean(ops.cast(right, "float32"))])

    def descend(self, gradients: list[Tensor]) -> Tensor:
        """Update the trainable variables, and return each kernel's mean squared gradient."""
        variables = self.model.trainable_variables
        self.optimizer.apply(gradients, variables)
        by_variable = dict(zip(map(id, variables), gradients, strict=True))
        kernels = self.kernels.values()
        return ops.stack([ops.mean(ops.square(by_variable[id(kernel)])) for kernel in kernels])
