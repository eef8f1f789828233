"""Runs a Keras model on many images, without the overhead of its own `predict`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images
from nearfab.nn.backends import backend

_BATCH_VALUES = 1 << 17

Predictor = Callable[[Images], list[NDArray[np.float32]]]


def predictor(model: Any) -> Predictor:
    """A function from images to each of the model's outputs."""
    shape, forward = tuple(model.inputs[0].shape[1:]), backend.forward(model)

    def predict(images: Images) -> list[NDArray[np.float32]]:
        size = max(_BATCH_VALUES // math.prod(shape), 16)
        images = images.reshape(-1, *shape)
        batches = (images[start : start + size] for start in range(0, len(images), size))
        outputs = [forward(batch.astype(np.float32)) for batch in batches]
        return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]

    return predict
