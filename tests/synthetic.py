"""Small datasets that a tiny network learns in seconds."""

import numpy as np

from nearfab.core.dataset import Dataset, Split


def patterns(count, shape=(8, 8, 1), classes=3, seed=0):
    """Noisy copies of one blocky pattern for each class."""
    height, width, channels = shape
    blocks = np.random.default_rng(1).integers(0, 2, (classes, height, width, channels))
    templates = blocks.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width] * 160 + 48
    labels = np.arange(count, dtype=np.int64) % classes
    noise = np.random.default_rng(seed).normal(0, 24, (count, *shape))
    return Split((templates[labels] + noise).clip(0, 255).astype(np.uint8), labels)


def make_dataset(shape=(8, 8, 1), classes=3, train=240, validation=60, test=60):
    sizes = (train, validation, test)
    splits = [patterns(size, shape, classes, seed) for seed, size in enumerate(sizes)]
    return Dataset(tuple(map(str, range(classes))), *splits)


def relit_copies(split, copies):
    """The images again and again, each time with a little less contrast."""
    images = [(split.images * (1 - copy / (5 * copies))).astype(np.uint8) for copy in range(copies)]
    return Split(np.concatenate(images), np.tile(split.labels, copies))


def write_npz(path, seed=0):
    train, test = patterns(300, seed=seed), patterns(60, seed=seed + 1)
    np.savez(
        path, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels
    )
    return path
