"""Small datasets whose classes lie in an angle, a position, a colour or a fine detail."""

import numpy as np
from scipy.ndimage import gaussian_filter

from nearfab.core.dataset import Dataset, Split


def _split(images, labels):
    return Split(np.clip(images, 0, 255).astype(np.uint8), labels.astype(np.int64))


def dataset_of(make, train, held, **options):
    splits = [make(count, seed=seed, **options) for seed, count in enumerate((train, held, held))]
    return Dataset(tuple(map(str, range(splits[0].labels.max() + 1))), *splits)


def dials(count, seed=0):
    """A needle on a disc, at one of 16 readings that are 10 degrees apart."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 16
    angles = np.radians(10 * labels + random.uniform(-2, 2, count))[:, None, None]
    y, x = np.indices((24, 24)) - 11.5
    along, across = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
    faces = np.clip(11 - np.hypot(y, x), 0, 1) * (1 - np.exp(-(across**2)) * (along > 0))
    return _split((30 + 190 * faces + random.normal(0, 6, faces.shape))[..., None], labels)


def spectra(count, peaks=(96, 104, 112, 120, 128), seed=0):
    random, labels = np.random.default_rng(seed), np.arange(count) % len(peaks)
    centres = np.array(peaks)[labels, None] + random.normal(0, 0.5, (count, 1))
    lines = random.uniform(100, 200, (count, 1)) * np.exp(-((np.arange(256) - centres) ** 2) / 8)
    return _split((30 + lines + random.normal(0, 8, lines.shape))[:, None, :, None], labels)


def textures(count, classes=3, side=16, seed=0):
    """Clouds in the tint of their class, which no move changes."""
    random, labels = np.random.default_rng(seed), np.arange(count) % classes
    tints = 100 + 50 * (labels[:, None] >> np.arange(3) & 1)
    clouds = gaussian_filter(random.normal(0, 120, (count, side, side, 3)), (0, 2, 2, 0))
    return _split(tints[:, None, None] + clouds, labels)


def strokes(count, seed=0):
    """A short stroke anywhere on a noisy ground, leaning one way or the other."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    images, steps = random.normal(60, 10, (count, 16, 16, 1)), np.arange(5)
    for image, label, (y, x) in zip(
        images, labels, random.integers(1, 10, (count, 2)), strict=True
    ):
        columns = x + (steps[::-1] if label else steps)
        image[y + steps, columns] = image[y + steps, columns + 1] = 230
    return _split(images, labels)


def specks(count, size, speck=1, seed=0):
    """Patchy plates, half of which have a dark speck somewhere."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    patches = random.normal(130, 12, (count, 8, 8, 1))
    images = patches.repeat(size[0] // 8, axis=1).repeat(size[1] // 8, axis=2)
    for image in images[1::2]:
        y, x = random.integers(4, np.array(size) - 4 - speck)
        image[y : y + speck, x : x + speck] = 0
    return _split(images + random.normal(0, 2, images.shape), labels)
