"""From a data source to a dataset that is ready to train on."""

import hashlib
import json
import logging
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset, Split
from nearfab.core.duplicates import without_duplicates
from nearfab.core.neighbours import class_by_class
from nearfab.core.preparation import Preparation, Shape, describe, with_channels
from nearfab.core.settings.data import DataSettings
from nearfab.core.sizes import SAMPLE, Sizer, SizeTrial
from nearfab.data import cache, splits
from nearfab.data.decode import Decoded, decode, prepare
from nearfab.data.parts import ROLES
from nearfab.data.selection import Selection, select
from nearfab.data.sizes import BACKBONE_SIDES, choose_size, resized, sizes_for
from nearfab.data.sources import Sources

REVISION = 3
"""Raise it when a change to a reader makes cached datasets wrong."""
_DESCRIBED = ("classes", "test_names", "digest", "warnings", "left_out_of_test", "clipped_values")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedDataset(Dataset):
    """The fields with defaults are unknown for a dataset that nearfab 0.2.0 stored."""

    preparation: Preparation
    test_names: list[str]
    """The file or row that each test image came from."""
    digest: str
    """A hash of the classes, images and labels."""
    warnings: list[str]
    left_out_of_test: int = 0
    """How many test images were dropped as copies of training or validation images."""
    clipped_values: int = 0
    sizes: list[SizeTrial] = field(default_factory=list)
    """False labels at each size that was considered, if the size was chosen."""

    @property
    def detail(self) -> dict[str, Any]:
        """The "data" section of report.json."""
        return {
            "classes": list(self.classes),
            "shape": list(self.shape),
            **{role: len(getattr(self, role)) for role in ROLES},
            "left_out_of_test": self.left_out_of_test,
            "clipped_values": self.clipped_values,
            "warnings": self.warnings,
            **({"sizes": self.sizes} if self.sizes else {}),
        }

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for role in ROLES:
            np.save(folder / f"{role}_images.npy", getattr(self, role).images)
            np.save(folder / f"{role}_labels.npy", getattr(self, role).labels)
        if self.validation_groups is not None:
            np.save(folder / "validation_groups.npy", self.validation_groups)
        self.preparation.save(folder / "preparation.json")
        about = {key: getattr(self, key) for key in (*_DESCRIBED, "original", "sizes")}
        (folder / "dataset.json").write_text(json.dumps(about))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """What `save` wrote. The images are mapped into memory, not read."""
        about = json.loads((folder / "dataset.json").read_text())
        for role in ROLES:
            images = np.asarray(np.load(folder / f"{role}_images.npy", mmap_mode="c"))
            about[role] = Split(images, np.load(folder / f"{role}_labels.npy"))
        if (groups := folder / "validation_groups.npy").exists():
            about["validation_groups"] = np.load(groups)
        about["classes"] = tuple(about["classes"])
        about["original"] = tuple(about["original"]) if about.get("original") else None
        return cls(**about, preparation=Preparation.load(folder / "preparation.json"))


def load_dataset(
    source: DataSettings | Path | str | None = None,
    seed: int = 0,
    shape: Shape | None = None,
    outputs: int | None = None,
    sizer: Sizer | None = None,
) -> LoadedDataset:
    """Reads, prepares, splits and shuffles a dataset: by default, the embedded sample.

    `shape` and `outputs` are an imported model's input shape and number of logits. Such a model's
    samples may come without labels: there are then no classes, and every label is -1.
    Where large images are shrunk, `sizer` may choose their size.
    """
    if not isinstance(source, DataSettings):
        source = DataSettings.parse({} if source is None else {"source": source}, "data")
    decoded = _decoded(source, shape, outputs)
    selection = select(decoded, source, seed)
    sizes = [] if shape or source.size else _try_sizes(source, decoded, selection, sizer)
    if sizes and (size := _chosen(sizes)) != decoded.preparation.shape[:2]:
        decoded = _decoded(source.model_copy(update={"size": size}), shape, outputs)
    return replace(_assembled(decoded, selection), sizes=sizes)


def _chosen(trials: list[SizeTrial]) -> tuple[int, int]:
    height, width = next(trial["size"] for trial in trials if trial["chosen"])
    return height, width


def _try_sizes(
    settings: DataSettings, decoded: Decoded, selection: Selection, sizer: Sizer | None
) -> list[SizeTrial]:
    """Only training images have a say, and only if they had to be shrunk."""
    *size, channels = decoded.preparation.shape
    height, width, _ = decoded.original
    if size == [height, width] or not decoded.classes:
        return []
    original, images = (height, width, channels), sum(map(len, decoded.splits.values()))
    sizes, larger = sizes_for(original, images), sizes_for(original, images, BACKBONE_SIDES)
    if len(sizes) < 2:
        return []
    _, rows = selection.rows["train"]
    order = class_by_class(decoded.splits["train"].labels[rows], np.random.default_rng(0))
    largest = max(sizes[-1], larger[-1])
    # A copy is its original's nearest neighbour at any size.
    sample = without_duplicates(_training_sample(settings, decoded, rows[order[:SAMPLE]], largest))

    def at(size: tuple[int, int]) -> Split:
        return Split(resized(sample.images, size), sample.labels)

    usual = choose_size(at(sizes[-1]), sizes)
    if not (sizer and decoded.preparation.is_picture):
        return usual
    return sizer(at(_chosen(usual)), map(at, larger), len(rows), len(decoded.classes)) or usual


def _training_sample(
    settings: DataSettings, decoded: Decoded, rows: NDArray[np.intp], size: tuple[int, int]
) -> Split:
    """Some rows of the source's training split, read again at another size."""
    preparation = replace(
        decoded.preparation, shape=(*size, decoded.preparation.shape[2]), clip=True
    )
    with Sources(settings).read() as parts:
        samples = parts["train"].samples
        some = [samples[row] for row in rows] if isinstance(samples, list) else samples[rows]
        images = prepare(
            replace(parts["train"], samples=some), preparation, decoded.original
        ).images
    return Split(with_channels(images, preparation.shape[2]), decoded.splits["train"].labels[rows])


def _decoded(settings: DataSettings, shape: Shape | None, outputs: int | None) -> Decoded:
    sources = Sources(settings.model_copy(update={"test_share": None, "validation_share": None}))
    inputs = sources.fingerprint(), shape, outputs, REVISION, version("nearfab"), version("pillow")
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not (decoded := cache.fetch(key)):
        with sources.read(labels_needed=outputs is None) as parts:
            decoded = decode(parts, settings, shape, outputs)
        decoded.warnings = list(map(sources.as_given, decoded.warnings))
        cache.store(key, decoded)
    return decoded


def _assembled(decoded: Decoded, selection: Selection) -> LoadedDataset:
    """Moves the selected rows into their splits. It uses up `decoded`, whatever size that has."""
    preparation = decoded.preparation
    if decoded.original[:2] != preparation.shape[:2]:
        sizes = describe(decoded.original[:2]), describe(preparation.shape[:2])
        log.info("Images of about %s are resized to %s.", *sizes)
    for low, high in preparation.ranges[:8]:
        log.info("Values from %g to %g are mapped to 0-255.", low, high)

    final: dict[str, Split] = {}
    for origin, split in decoded.splits.items():
        parts = {role: rows for role, (taken, rows) in selection.rows.items() if taken == origin}
        final |= splits.divide(split, parts)
    digest = hashlib.sha256(json.dumps([decoded.classes, preparation.shape]).encode())
    if not preparation.is_picture:  # an imported model takes the values, not the pixels
        digest.update(np.array(preparation.channel_ranges).tobytes())
    for role in ROLES:
        digest.update(role.encode() + selection.hashes[role].tobytes())
        digest.update(final[role].labels.tobytes())

    warnings = (
        decoded.warnings + selection.warnings + _rare_classes(final["train"], decoded.classes)
    )
    for warning in warnings:
        log.warning("%s", warning)
    return LoadedDataset(
        decoded.classes,
        final["train"],
        final["validation"],
        final["test"],
        preparation=preparation,
        test_names=decoded.named(*selection.rows["test"]),
        digest=digest.hexdigest(),
        warnings=warnings,
        left_out_of_test=selection.left_out_of_test,
        clipped_values=decoded.clipped,
        original=decoded.original,
        validation_groups=selection.validation_groups,
    )


def _rare_classes(train: Split, classes: tuple[str, ...]) -> list[str]:
    counts = np.bincount(train.labels[train.labels >= 0], minlength=len(classes))
    if not len(rare := np.flatnonzero((counts > 0) & (counts < 5))):
        return []
    return [
        f"Classes with under five training images will hardly be learnt: {len(rare)}, "
        f"such as {classes[rare[0]]!r}."
    ]
