"""Turns a source's parts into pixels and label indices."""

import math
import os
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images, Split
from nearfab.core.duplicates import hashes
from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation, Shape, describe, naming, oriented, with_channels
from nearfab.core.settings.data import DataSettings
from nearfab.data import units
from nearfab.data.image_files import Prepared, read_files
from nearfab.data.inspection import survey
from nearfab.data.keys import Keys, pixel_keys, sample_keys, text_key
from nearfab.data.labels import encode
from nearfab.data.parts import MAX_IMAGES, Subset, Subsets, check_size, faults
from nearfab.data.ties import name_groups, shared_originals

MAX_SAMPLE_VALUES = 512 * 512 * 3
_BATCH = 128


@dataclass
class Decoded:
    """A source's own splits, before any more are held out. The dicts are by role."""

    classes: tuple[str, ...]
    splits: dict[str, Split]
    names: dict[str, NDArray[np.str_]]
    """Each image's file, for the splits that came from files."""
    hashes: dict[str, Keys]
    keys: dict[str, Keys]
    ties: dict[str, Keys]
    """Each image's group within its split, or zero."""
    kin: dict[str, Keys]
    """Each image's group where that means the same in every split, or zero."""
    preparation: Preparation
    original: Shape
    clipped: int
    """How many of the training values were outside the ranges."""
    warnings: list[str]

    def named(self, role: str, rows: NDArray[np.intp]) -> list[str]:
        if role in self.names:
            return self.names[role][rows].tolist()
        return [f"index {row}" for row in rows.tolist()]


def decode(
    parts: Subsets, settings: DataSettings, shape: Shape | None, outputs: int | None
) -> Decoded:
    classes, labels = encode(parts, settings.classes, outputs)
    preparation, original = survey(parts["train"], settings, shape)
    _check_limits(sum(map(len, labels.values())), preparation.shape)

    # The training images define the units, so they are not checked against them.
    prepared = {"train": prepare(parts["train"], replace(preparation, clip=True), original)}
    if not (shape or settings.channels) and _is_grey(prepared["train"].images):
        if (train := prepared["train"]).images.shape[3] > 1:
            train.images, train.hashes = np.ascontiguousarray(train.images[..., :1]), None
        preparation = replace(preparation, shape=(*preparation.shape[:2], 1))
    for role in sorted(parts.keys() - {"train"}):
        prepared[role] = prepare(parts[role], preparation, original)
    if damaged := [fault for each in prepared.values() for fault in each.faults]:
        raise faults(damaged, "files cannot be read. Replace or remove them")

    channels = preparation.shape[2]
    splits = {
        role: Split(with_channels(prepared[role].images, channels), labels[role]) for role in parts
    }
    names = {role: _names(p.samples) for role, p in parts.items() if isinstance(p.samples, list)}
    warnings = [warning for part in parts.values() for warning in part.warnings]
    if (clipped := prepared["train"].clipped) and not preparation.clip:
        ranges = ", ".join(f"{low:.4g} to {high:.4g}" for low, high in preparation.ranges[:8])
        warnings.append(f"Wild values, outside the range of {ranges}, are clipped: {clipped:,}.")
    return Decoded(
        classes,
        splits,
        {role: np.array(files) for role, files in names.items()},
        {role: _hashes(splits[role].images, each) for role, each in prepared.items()},
        {role: each.keys for role, each in prepared.items()},
        *_groups(parts, names, splits, classes, settings),
        preparation,
        original,
        clipped,
        warnings,
    )


def prepare(part: Subset, preparation: Preparation, original: Shape) -> Prepared:
    if isinstance(part.samples, list):
        return read_files(part.samples, preparation, original)
    with naming(part.origin):
        images = preparation.arrays(part.samples, tolerated=0.5)
    layout = preparation.stored_shape or preparation.shape
    samples = oriented(part.samples, layout, preparation.planar)
    if samples.dtype == np.uint8 and samples.shape == images.shape:
        hashed = hashes(images)
        return Prepared(images, pixel_keys(images, hashed), hashes=hashed)
    clipped = units.clipped_count(samples, preparation)
    return Prepared(images, sample_keys(samples, preparation), clipped)


def _hashes(images: Images, prepared: Prepared) -> Keys:
    known = prepared.hashes if images is prepared.images else None
    return hashes(images) if known is None else known


def _groups(
    parts: Subsets,
    names: dict[str, list[str]],
    splits: dict[str, Split],
    classes: tuple[str, ...],
    settings: DataSettings,
) -> tuple[dict[str, Keys], dict[str, Keys]]:
    """`Decoded.ties` and `Decoded.kin`."""
    ties = {role: np.zeros(len(split), np.uint64) for role, split in splits.items()}
    if settings.group_column is None:
        for role in names.keys() - {"test"} if classes else ():
            ties[role] = name_groups(names[role], splits[role], classes)
        return ties, shared_originals(names, splits)
    if parts["train"].groups is None:
        raise BadInput(
            f"{parts['train'].origin} has no column or array {settings.group_column!r}; "
            "correct or unset data.group_column."
        )
    for role, part in parts.items():
        if part.groups is not None:
            distinct, which = np.unique(np.ravel(part.groups), return_inverse=True)
            if len(which) != len(splits[role]):
                raise BadInput(
                    f"{part.origin} has {len(splits[role]):,} images but {len(which):,} groups."
                )
            ties[role] = np.array([text_key(str(name)) for name in distinct], np.uint64)[which]
    return ties, ties


def _check_limits(count: int, shape: Shape) -> None:
    if count > MAX_IMAGES:
        raise BadInput(f"{count:,} images are more than the limit of {MAX_IMAGES:,}.")
    if math.prod(shape) > MAX_SAMPLE_VALUES:
        raise BadInput(
            f"An input of {describe(shape)} is over the limit of {MAX_SAMPLE_VALUES:,} values. "
            "Set a smaller data.size."
        )
    check_size(count * math.prod(shape), f"{count:,} images of {describe(shape)}")


def _is_grey(images: Images) -> bool:
    _, height, _, channels = images.shape
    if channels != 3 or height == 1:
        return channels == 1
    batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
    return all((batch == batch[..., :1]).all() for batch in batches)


def _names(files: list[str]) -> list[str]:
    """The paths without the folders that they share, which are nobody else's business."""
    shared = os.path.commonprefix(files).rfind(os.sep) + 1  # noqa: RUF071 (cut at a separator)
    names = os.fsencode("\0".join(file[shared:] for file in files)).decode(errors="replace")
    return names.split("\0")
