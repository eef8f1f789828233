"""Inputs for an int8 model that came with none, made to suit the ranges in its file."""

import numpy as np

from nearfab.core.dataset import Images
from nearfab.core.network import PIXELS, Network, Shape
from nearfab.core.onnx.ranges import Ranges
from nearfab.quantize import calibration
from nearfab.quantize.channels import Reals

_CONTRASTS = (20, 80)
_SLOPES = (1.0, 1.7)
"""Of the spectrum's fall with frequency. Photos lie near 1, and smooth signals above it."""
_LEVELS = np.linspace(0, PIXELS.high, 33)
_CALM = 0.35
"""The share of their ranges that maps may take, in the mean, for an input that is flat."""
_PASSES = 2


def synthetic_images(network: Network, ranges: Ranges, count: int, seed: int) -> Images:
    """Noise with the spectrum of natural signals, as strong as the model's ranges allow.

    It lies around mid-grey, or the nearest level that the network is used to.
    """
    random = np.random.default_rng(seed)
    flat = np.broadcast_to(_LEVELS[:, None, None, None], (len(_LEVELS), *network.input_shape))
    stir = _shares(network, ranges, flat).mean(axis=0)
    calm = _LEVELS[stir <= max(stir.min(), _CALM)]
    level = calm[np.abs(calm - PIXELS.high / 2).argmin()]
    noise = _pink_noise(network.input_shape, count, random)
    noise *= random.uniform(*_CONTRASTS, (count, 1, 1, 1))
    for _ in range(_PASSES):
        excess = _shares(network, ranges, (level + noise).clip(0, PIXELS.high)).max(axis=0)
        noise /= excess.clip(min=1)[:, None, None, None]
    return np.rint(level + noise).clip(0, PIXELS.high).astype(np.uint8)


def _shares(network: Network, ranges: Ranges, images: Reals) -> Reals:
    """By map and image, how much of the map's range it takes."""
    shares = [np.zeros(len(images))]
    for layer, maps in calibration.walk(network, images.astype(np.uint8)):
        if layer.name in ranges:
            peaks = np.abs(maps[layer.name]).reshape(len(images), -1).max(axis=1)
            shares.append(peaks / np.abs(ranges[layer.name]).max())
    return np.array(shares)


def _pink_noise(shape: Shape, count: int, random: np.random.Generator) -> Reals:
    """Each image has a mean square of one, and channels that are alike to a degree of its own."""
    rows, columns, channels = shape
    frequencies = np.hypot(np.fft.fftfreq(rows)[:, None], np.fft.rfftfreq(columns))
    frequencies[0, 0] = 1 / max(rows, columns)
    colour = random.uniform(0, 1 if channels <= 3 else 4, (count, 1, 1, 1))
    white = random.normal(size=(count, rows, columns, 1)) + colour * random.normal(
        size=(count, *shape)
    )
    fall = frequencies[:, :, None] ** -random.uniform(*_SLOPES, (count, 1, 1, 1))
    pink = np.fft.irfft2(np.fft.rfft2(white, axes=(1, 2)) * fall, (rows, columns), axes=(1, 2))
    return pink / np.sqrt(np.square(pink).mean(axis=(1, 2, 3), keepdims=True))
