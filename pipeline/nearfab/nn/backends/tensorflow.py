"""Training on TensorFlow: graphs that take many steps in one call, on any number of devices."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset, Images
from nearfab.core.recipe import Recipe
from nearfab.core.settings.train import Method
from nearfab.nn.learner import Learner, Tensor, cpu_dtype


def device_name() -> str:
    gpus = tf.config.get_visible_devices("GPU")
    details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    return " + ".join(each.get("device_name", "GPU") for each in details) or "CPU"


def forward(model: Any) -> Callable[[NDArray[np.float32]], list[Tensor]]:
    batch = tf.TensorSpec((None, *model.inputs[0].shape[1:]), tf.float32)

    @tf.function(input_signature=[batch], autograph=False)
    def outputs(images: Tensor) -> list[Tensor]:
        return tf.nest.flatten(model(images, training=False))

    return outputs


def _strategy() -> tf.distribute.Strategy:
    """The caller's scope, or every GPU. TensorFlow finds a lone GPU by itself."""
    gpus = tf.config.list_logical_devices("GPU")
    shared = len(gpus) > 1 and not tf.distribute.has_strategy()
    return tf.distribute.MirroredStrategy(gpus) if shared else tf.distribute.get_strategy()


class Trainer(Learner):
    def __init__(self, recipe: Recipe, dataset: Dataset, method: Method, seed: int) -> None:
        dtype = cpu_dtype(recipe, dataset) if device_name() == "CPU" else "float32"
        self._strategy = _strategy()
        with self._strategy.scope():
            super().__init__(recipe, dataset, method, seed, dtype)
        batches = (None, method.batch_size)
        self._steps = tf.function(
            self._many_steps,
            autograph=False,
            input_signature=[
                tf.TensorSpec((*batches, *dataset.shape), tf.uint8),
                tf.TensorSpec(batches, tf.int64),
                tf.TensorSpec([None], tf.float32),
                tf.TensorSpec([], tf.float32),
            ],
        )

    def steps(
        self, images: Images, labels: NDArray[np.int64], rates: NDArray[np.float32], alpha: float
    ) -> NDArray[np.float32]:
        return self._steps(images, labels, rates, np.float32(alpha)).numpy()

    def _many_steps(self, images: Tensor, labels: Tensor, rates: Tensor, alpha: Tensor) -> Tensor:
        def body(step: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
            self.optimizer.learning_rate = rates[step]
            each = self._strategy.run(self._step, (images[step], labels[step], alpha))
            return step + 1, sums + self._strategy.reduce("MEAN", each, axis=None)

        start = (0, tf.zeros(2 + len(self.kernels)))
        count = tf.shape(rates)[0]
        return tf.while_loop(lambda step, _: step < count, body, start, parallel_iterations=1)[1]

    def _step(self, images: Tensor, labels: Tensor, alpha: Tensor) -> Tensor:
        replicas = self._strategy.num_replicas_in_sync
        if replicas > 1:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            images, labels = images[replica::replicas], labels[replica::replicas]
        with tf.GradientTape() as tape:
            objective, scores = self.objective(images, labels, alpha)
            objective /= replicas  # The optimizer adds the replicas' gradients up.
        sizes = self.descend(tape.gradient(objective, self.model.trainable_variables))
        return tf.concat([scores, sizes * replicas**2], axis=0)
