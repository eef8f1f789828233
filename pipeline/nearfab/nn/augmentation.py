"""Chooses the augmentation by false labels: images whose neighbours belong to another class.

A shift, turn or zoom is used unless moved images land among another class. A flip or a crop is a
larger change, and is used only if changed images are as much at home in their class as the rest.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from nearfab.core.dataset import Images, Split
from nearfab.core.duplicates import without_duplicates
from nearfab.core.neighbours import class_by_class, reduced
from nearfab.core.settings.train import Method
from nearfab.nn.feed import augment

Array = NDArray[Any]

NONE = Method(shift=0, rotation=0, zoom=0, crop=1, flip="none")
"""The settings that move images, with the values that turn them off."""

_SMALLEST_TO_WARP = 16
"""Interpolation blurs away too much of a smaller image, and a signal has no angle."""
_LEAST_CORRELATION = 0.05
_MOST_IMAGES, _MOST_VALUES = 1_000, 1 << 21
_NEIGHBOURS, _DRAWS = 5, 6
_BLUR = 1.0
_CROP = 0.6
_SURE = 3.0
"""Standard errors. There is a test for each class, so two would often be passed by luck."""
_HARM_TO_ALL, _HARM_TO_A_CLASS = 0.02, 0.15
"""Smaller rises in false labels are no reason to go without a shift, turn or zoom."""
_ASYMMETRY = 0.2
"""The share of the neighbours' lead over chance that a flip or a crop may cost."""


@dataclass(frozen=True)
class Trial:
    setting: str
    value: float | str
    false_labels: float
    """With the change."""
    unchanged: float
    """The same without it."""
    passed: bool


def choose_augmentation(
    method: Method, train: Split, scarcity: float
) -> tuple[Method, list[Trial]]:
    """`method` with its unset moves filled in, and the evidence for them.

    `scarcity` runs from 0 with plenty of images to 1 with few, where more has to be made up.
    """
    if all(getattr(method, name) is not None for name in NONE.model_fields_set):
        return method, []
    random = np.random.default_rng(0)
    sample = _sample(train, random)
    if not _is_spatial(sample.images):
        return method.over(NONE), []
    warp = scarcity if min(train.images.shape[1:3]) >= _SMALLEST_TO_WARP else 0
    sample = without_duplicates(sample)
    if warp:
        # Where things are should decide, and not how sharp a move has left them.
        sample = Split(gaussian_filter(sample.images, _BLUR, axes=(1, 2)), sample.labels)
    evidence = _Evidence(sample, random)
    chosen: dict[str, Any] = {}
    limits = {"shift": 0.04 + 0.035 * scarcity, "rotation": 10 * warp, "zoom": 0.1 * warp}
    for name, limit in limits.items():
        if getattr(method, name) is None:
            chosen[name] = evidence.harmless_extent(name, round(limit, 4))
    if chosen.get("shift", 0) * max(train.images.shape[1:3]) < 1:  # Shifts are whole pixels.
        chosen["shift"] = 0
    # Where a small move changes labels, so does a larger one.
    if min(train.images.shape[1:3]) >= _SMALLEST_TO_WARP and all(t.passed for t in evidence.trials):
        if method.flip is None and evidence.is_symmetry("flip", "horizontal"):
            chosen["flip"] = "horizontal"
        crop = round(1 - (1 - _CROP) * scarcity, 2)
        if method.crop is None and crop < 1 and evidence.is_symmetry("crop", crop):
            chosen["crop"] = crop
    return method.over(Method(**chosen)).over(NONE), evidence.trials


def moves_in_use(method: Method) -> list[str]:
    """The settings by which `method` moves images."""
    off = NONE.model_dump(exclude_none=True)
    return [name for name in off if getattr(method, name) not in (None, off[name])]


def _sample(train: Split, random: np.random.Generator) -> Split:
    rows = class_by_class(train.labels, random)
    values = reduced(train, rows[:1]).images.size
    return reduced(train, rows[: min(_MOST_IMAGES, max(_MOST_VALUES // values, 300))])


def _is_spatial(images: Images) -> bool:
    """Whether neighbours vary together. In a table of features they do not, and must not move."""
    sample = images.astype(np.float32)
    sample -= sample.mean(axis=0)
    lines = [np.moveaxis(sample, axis, 0) for axis in (1, 2) if sample.shape[axis] > 1]
    together = max((np.mean(line[1:] * line[:-1]) for line in lines), default=0)
    return bool(together >= _LEAST_CORRELATION * np.mean(sample**2))


class _Evidence:
    """Compares changed images of a sample with all of its other images, unchanged."""

    def __init__(self, sample: Split, random: np.random.Generator) -> None:
        self._sample, self._random = sample, random
        self.trials: list[Trial] = []
        self._known = self._vectors(sample.images)
        self._own = self._distances(sample.images)
        sizes = np.unique(sample.labels, return_counts=True)[1]
        self._neighbours = int(np.clip(np.median(sizes) // 4, 1, _NEIGHBOURS))
        self._false = self._false_labels(self._own)
        self._chance = 1 - float(np.square(sizes / len(sample)).sum())

    def harmless_extent(self, name: str, limit: float) -> float:
        """`limit` if that does no harm; otherwise half of the largest halving that does none."""
        if not limit or self._is_harmless(name, limit):
            return limit
        halves = (limit / 2, limit / 4)
        return next((round(half / 2, 4) for half in halves if self._is_harmless(name, half)), 0)

    def _is_harmless(self, name: str, extent: float) -> bool:
        """Two images count as near if some move brings them together, as it may in training."""
        # Turns and zooms soften edges, so the sharp original would always be nearest. Some draw
        # comes close to it anyway, which is not so among the many shifts in two directions.
        nearest = self._own.copy() if name == "shift" else np.full_like(self._own, np.inf)
        for _ in range(_DRAWS):
            np.minimum(nearest, self._distances(self._changed(name, extent)), out=nearest)
        false = self._false_labels(nearest)
        rise = false - self._false
        allowed = _HARM_TO_ALL + self._false.mean() / 10
        harms = _exceeds(rise, allowed) or self._harms_a_class(rise)
        return self._note(name, extent, false, not harms)

    def is_symmetry(self, name: str, value: float | str) -> bool:
        """Whether changed images find their class as well as unchanged ones, and that is well."""
        changes = (
            [self._sample.images[:, :, ::-1]]
            if name == "flip"
            else [self._changed(name, value) for _ in range(2)]
        )
        false = np.mean([self._false_labels(self._distances(each)) for each in changes], axis=0)
        lead, rise = self._chance - self._false, false - self._false
        # Neighbours that know nothing of the classes would approve of any change.
        keeps = _exceeds(lead, 0) and rise.mean() <= _ASYMMETRY * lead.mean()
        return self._note(name, value, false, bool(keeps) and not self._harms_a_class(rise))

    def _harms_a_class(self, rise: Array) -> bool:
        labels = self._sample.labels
        return any(_exceeds(rise[labels == label], _HARM_TO_A_CLASS) for label in np.unique(labels))

    def _note(self, name: str, value: float | str, false: Array, passed: bool) -> bool:
        self.trials.append(
            Trial(name, value, float(false.mean()), float(self._false.mean()), passed)
        )
        return passed

    def _changed(self, name: str, value: float | str) -> Images:
        return augment(self._sample.images, Method.model_validate({name: value}), self._random)

    def _false_labels(self, distances: Array) -> Array:
        """For each image, the share of its neighbours that belong to another class."""
        labels = self._sample.labels
        nearest = np.argpartition(distances, self._neighbours - 1)[:, : self._neighbours]
        return (labels[nearest] != labels[:, None]).mean(axis=1)

    def _distances(self, images: Images) -> Array:
        asked = self._vectors(images)
        distances = -2 * asked @ self._known.T
        distances += np.einsum("ij,ij->i", asked, asked)[:, None]
        distances += np.einsum("ij,ij->i", self._known, self._known)
        np.fill_diagonal(distances, np.inf)
        return distances

    @staticmethod
    def _vectors(images: Images) -> Array:
        return images.reshape(len(images), -1).astype(np.float32) - 128


def _exceeds(values: Array, level: float) -> bool:
    """Whether the mean is above `level`, and above zero by more than noise."""
    return bool(values.mean() > level and values.sum() > _SURE * math.sqrt(values @ values))
