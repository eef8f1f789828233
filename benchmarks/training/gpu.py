"""Training speed on JAX's first device, against a plain Keras `fit` of the same network there.

    pip install --no-deps nearfab-*.whl
    pip install keras 'jax[cuda12]' amaranth filelock numba platformdirs pydantic tomli-w
    python gpu.py [--mnist FILE.npz] [--cifar FILE.npz] [--quick]

This one file is all that it needs of the repository. It downloads nothing, and without the files
it makes up images of the same sizes. A file holds x_train and y_train, as Keras's datasets do.
Rates leave out the first epoch, which compiles. Both sides take the same batch size, and score the
validation images after each epoch. Only nearfab augments.
"""

import argparse
import os
import time
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

from nearfab.core.board import load_board
from nearfab.core.dataset import Dataset, Split
from nearfab.core.network import Shape
from nearfab.core.recipe import Recipe, load_recipe
from nearfab.core.settings.train import Method
from nearfab.estimate import estimate
from nearfab.nn.backends import backend
from nearfab.nn.feed import Feeder
from nearfab.nn.train import Trained, train

CLASSES = 10
AUGMENTED = Method(shift=0.1, rotation=10, zoom=0.1, flip="horizontal")


def dataset(file: Path | None, shape: Shape, count: int) -> Dataset:
    if file:
        with np.load(file) as arrays:
            images = arrays["x_train"][:count].reshape(-1, *shape)
            labels = arrays["y_train"][:count].ravel().astype(np.int64)
    else:
        random = np.random.default_rng(0)
        labels = np.arange(count) % CLASSES
        blocks = (shape[0] // 4, shape[1] // 4, shape[2])
        coarse = random.integers(0, 64, (CLASSES, *blocks), np.uint8)[labels]
        coarse += random.integers(0, 160, coarse.shape, np.uint8)
        images = coarse.repeat(4, axis=1).repeat(4, axis=2)
        images += random.integers(0, 32, images.shape, np.uint8)
    held = len(labels) // 10
    rest, validation = Split(images[held:], labels[held:]), Split(images[:held], labels[:held])
    return Dataset(tuple(map(str, range(CLASSES))), rest, validation, validation)


def feed_rate(data: Dataset, method: Method) -> float:
    """Images a second from the input pipeline, with nothing to feed."""
    feeder = Feeder(data.train, method, 0)
    next(feeder.chunks(0))  # Compiles the warp.
    started = time.perf_counter()
    count = sum(labels.size for epoch in range(3) for _, labels in feeder.chunks(epoch))
    return count / (time.perf_counter() - started)


def plain_fit(trained: Trained, data: Dataset) -> tuple[list[float], float]:
    """Each epoch's seconds, and the last validation accuracy."""
    keras.utils.set_random_seed(0)
    model = keras.models.clone_model(trained.model)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    marks = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append(time.perf_counter())
    )
    history = model.fit(
        data.train.images,
        data.train.labels,
        batch_size=trained.method.batch_size,
        epochs=trained.method.epochs,
        validation_data=(data.validation.images, data.validation.labels),
        callbacks=[clock],
        verbose=0,
    )
    return np.diff(marks).tolist(), history.history["val_accuracy"][-1]


def measure(name: str, recipe: Recipe, data: Dataset, method: Method) -> None:
    trained = train(recipe, data, method)
    ours = [epoch.seconds for epoch in trained.history], trained.history[-1].validation_accuracy
    for side, (seconds, accuracy) in (("nearfab", ours), ("Keras fit", plain_fit(trained, data))):
        rate = len(data.train) / float(np.median(seconds[1:]))
        print(f"| {name} | {side} | {rate:,.0f} | {seconds[0]:.1f} | {accuracy:.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--quick", action="store_true", help="a few images, to try the set-up")
    parser.add_argument("--feed-only", action="store_true", help="only the input pipeline")
    arguments = parser.parse_args()
    count = 100 if arguments.quick else 50_000
    method = Method(epochs=2, batch_size=16) if arguments.quick else Method(epochs=4)
    grey = dataset(arguments.mnist, (28, 28, 1), count)
    colour = dataset(arguments.cifar, (32, 32, 3), count)
    print(f"Keras {keras.__version__} on {keras.backend.backend()}: {backend.device_name()}")
    print("Images:", arguments.mnist or "made up", "and", arguments.cifar or "made up")
    for name, data in (("28x28x1", grey), ("32x32x3", colour)):
        shifted, warped = feed_rate(data, Method(shift=0.1)), feed_rate(data, AUGMENTED)
        print(f"Input pipeline, {name}: {shifted:,.0f} images/s shifted, {warped:,.0f} warped")
    if arguments.feed_only:
        return
    print("\n| Network | Trainer | Images/s | First epoch, s | Validation accuracy |")
    print("|---|---|--:|--:|--:|")
    measure("lenet5", load_recipe("lenet5"), grey, method)
    measure("dsn-nin", load_recipe("dsn-nin"), colour, method)
    measure("estimated", estimate(colour, load_board("ulx3s-85f").chip).recipe, colour, method)


if __name__ == "__main__":
    main()
