"""The float network and its data, and what is measured on them once for all attempts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nearfab.core.dataset import Dataset, Images, Split
from nearfab.core.network import Network
from nearfab.core.settings.train import Method
from nearfab.quantize import calibration
from nearfab.quantize.fidelity import (
    ClassFidelity,
    Fidelity,
    Logits,
    ValueFidelity,
    fit_temperature,
)

BATCH_SIZE = 64
_CALIBRATION_IMAGES = 2048
_PROBES = 1024
_ENOUGH_TO_COUNT = 200


@dataclass(frozen=True)
class CalibrationSet:
    network: Network
    dataset: Dataset
    augmentation: Method
    seed: int

    @property
    def has_labels(self) -> bool:
        return bool(self.dataset.classes)

    @cached_property
    def logits(self) -> Logits:
        """Of the validation images."""
        return calibration.logits(self.network, self.dataset.validation.images)

    @cached_property
    def fidelity(self) -> Fidelity:
        if not self.has_labels:
            return ValueFidelity.of(self.logits)
        validation, train = self.dataset.validation, self.dataset.train
        errors = np.mean(self.logits.argmax(axis=1) != validation.labels)
        if len(validation) < _ENOUGH_TO_COUNT:
            # A few images can all be right by luck, and no model errs less than in training.
            some = np.random.default_rng(self.seed).permutation(len(train))[:_ENOUGH_TO_COUNT]
            answers = calibration.logits(self.network, train.images[some]).argmax(axis=1)
            errors = max(errors, np.mean(answers != train.labels[some]))
        return ClassFidelity(fit_temperature(self.logits, float(errors)))

    @cached_property
    def images(self) -> Images:
        """Training images to calibrate on."""
        return self._topped_up(self.dataset.train, _CALIBRATION_IMAGES)

    @cached_property
    def probes(self) -> Images:
        """Validation images: neither rounding nor training has been fitted to them."""
        return self._topped_up(self.dataset.validation, _PROBES)

    @cached_property
    def probe_logits(self) -> Logits:
        return calibration.logits(self.network, self.probes)

    def drift(self, network: Network) -> float:
        """On the probes, which is steadier than a small validation split alone."""
        return self.fidelity.drift(self.probe_logits, calibration.logits(network, self.probes))

    def batches(self, split: Split) -> Iterator[Images]:
        """Augmented images, without end."""
        from nearfab.nn.feed import Feeder

        method = self.augmentation.model_copy(update={"batch_size": BATCH_SIZE})
        # Unlabelled images count as one class.
        feeder = Feeder(replace(split, labels=split.labels.clip(min=0)), method, self.seed)
        for epoch in itertools.count():
            yield from (images for images, _ in feeder.batches(epoch))

    def _topped_up(self, split: Split, most: int) -> Images:
        """As many images as are affordable, with augmented ones in place of any missing."""
        from nearfab.nn.augmentation import moves_in_use

        count = calibration.affordable_images(self.network, most)
        chosen = [split.images[np.random.default_rng(self.seed).permutation(len(split))[:count]]]
        if (missing := count - len(split)) > 0 and moves_in_use(self.augmentation):
            chosen += itertools.islice(self.batches(split), -(-missing // BATCH_SIZE))
        return np.concatenate(chosen)[:count]
