"""Frames on both sides of the test for blank and noise."""

import numpy as np


def waves(count, shape, rng):
    """Smooth pictures, each of another contrast."""
    rows, columns, channels = np.indices(shape)
    pace, phase, contrast = rng.uniform([0.2, 0, 30], [0.6, 6, 120], (count, 3)).T[
        ..., None, None, None
    ]
    return (128 + contrast * np.sin(pace * (columns + rows / 2) + phase + channels)).astype(
        np.uint8
    )


def mixed_frames(count, shape, seed=0):
    """Half are pictures. The rest are blank, noise, and pictures under noise."""
    rng = np.random.default_rng(seed)
    frames = waves(count, shape, rng)
    frames[1::6] = rng.integers(0, 256, (len(frames[1::6]), 1, 1, shape[2]))
    frames[3::6] = rng.integers(0, 256, frames[3::6].shape)
    frames[5::6] = frames[5::6] // 2 + rng.integers(0, 60, frames[5::6].shape)
    return frames
