"""What the two choosers of an image size share: the data's own, and a pretrained backbone's."""

from collections.abc import Callable, Iterable
from typing import TypedDict

from nearfab.core.dataset import Split

SAMPLE = 600
"""Training images to judge by."""


class SizeTrial(TypedDict):
    size: list[int]
    false_labels: float
    chosen: bool


Sizer = Callable[[Split, Iterable[Split], int, int], list[SizeTrial]]
"""Overrules the usual size, unless it returns nothing.

It takes a sample at that size, the same images at each size that it may choose, and the numbers of
training images and of classes.
"""
