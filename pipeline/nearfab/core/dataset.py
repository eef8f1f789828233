"""Labelled images, as every stage sees them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]
"""Raw 0-255 pixels, indexed by image, row, column and channel."""


@dataclass(frozen=True)
class Split:
    images: Images
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    original: tuple[int, int, int] | None = field(default=None, kw_only=True)
    """The usual shape of the source's images, if it is known."""
    validation_groups: NDArray[np.int64] | None = field(default=None, kw_only=True)
    """A number for each validation image, which its copies and fellow frames share."""
    outliers: Images | None = field(default=None, kw_only=True)
    """Images of none of the classes. Training teaches the network to favour no class for them."""

    @property
    def shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.train.images.shape
        return height, width, channels
