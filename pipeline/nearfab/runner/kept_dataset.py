"""Whether a source still holds the images of a dataset that another version stored.

Versions read and split images differently, so the dataset's digest cannot say.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput
from nearfab.runner.folder import DATASET
from nearfab.runner.run import Run
from nearfab.runner.stage import Stage

if TYPE_CHECKING:
    from nearfab.core.dataset import Dataset

log = logging.getLogger(__name__)


def compare_source(run: Run, reader: Stage, is_named: bool) -> bool | None:
    """Reads the source into `run.dataset`. None is a difference that may be the reader's own.

    That keeps the stored dataset too, unless the command names the data.
    """
    from nearfab.data import LoadedDataset

    stored = LoadedDataset.load(run.path(DATASET))
    try:
        reader.check(run)
    except BadInput as error:
        if is_named:
            raise
        log.warning("The run's own copy of the dataset is used, since its source fails: %s", error)
        return None
    before, now = _pooled(stored), _pooled(run.dataset)
    left_out = run.dataset.detail.get("left_out_of_test", 0)
    if not len(now) <= len(before) <= len(now) + left_out:
        return False
    if now <= before:
        return True
    if is_named:
        return False
    log.warning(
        "The images in %s are not quite those that this run stored: they have changed, or this "
        "version reads them differently. The stored ones are kept. Name --data to read it again.",
        run.settings.data.source,
    )
    return None


def _pooled(dataset: Dataset) -> set[tuple[int, str]]:
    return {
        (hash(image.tobytes()), dataset.classes[label])
        for split in (dataset.train, dataset.validation, dataset.test)
        for image, label in zip(split.images, split.labels, strict=True)
    }
