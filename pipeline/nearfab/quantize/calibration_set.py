"""The float network and its data, and what is measured on them once for all attempts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nearfab.core import reference
from nearfab.core.dataset import Dataset, Images
from nearfab.core.network import Network
from nearfab.core.settings.train import Method
from nearfab.quantize import calibration, fidelity
from nearfab.quantize.fidelity import Logits

BATCH_SIZE = 64
_CALIBRATION_IMAGES = 2048
_PROBES = 1024


@dataclass(frozen=True)
class CalibrationSet:
    network: Network
    dataset: Dataset
    augmentation: Method
    seed: int

    @cached_property
    def logits(self) -> Logits:
        """Of the validation images."""
        return reference.logits(self.network, self.dataset.validation.images)

    @cached_property
    def temperature(self) -> float:
        return fidelity.fit_temperature(self.logits, self.dataset.validation.labels)

    @cached_property
    def images(self) -> Images:
        """Training images to calibrate on."""
        count = calibration.affordable_images(self.network, _CALIBRATION_IMAGES)
        return self._topped_up(self.dataset.train.images, count)

    @cached_property
    def probes(self) -> Images:
        """Images that rounding has not been fitted to."""
        count = calibration.affordable_images(self.network, _PROBES)
        return self._topped_up(self.dataset.validation.images, count, first_epoch=_PROBES)

    def drift(self, network: Network) -> float:
        """On the probes, which is steadier than a small validation split alone."""
        after = reference.logits(network, self.probes)
        return fidelity.drift(self._probe_logits, after, self.temperature)

    def batches(self, first_epoch: int = 0) -> Iterator[Images]:
        """Augmented training images, without end."""
        from nearfab.nn.feed import Feeder

        method = self.augmentation.model_copy(update={"batch_size": BATCH_SIZE})
        feeder = Feeder(self.dataset.train, method, self.seed)
        for epoch in itertools.count(first_epoch):
            yield from (images for images, _ in feeder.batches(epoch))

    @cached_property
    def _probe_logits(self) -> Logits:
        return reference.logits(self.network, self.probes)

    def _topped_up(self, images: Images, count: int, first_epoch: int = 0) -> Images:
        """`count` of `images`, with augmented training images in place of any that are missing."""
        chosen = [images[np.random.default_rng(self.seed).permutation(len(images))[:count]]]
        if (missing := count - len(images)) > 0:
            chosen += itertools.islice(self.batches(first_epoch), -(-missing // BATCH_SIZE))
        return np.concatenate(chosen)[:count]
