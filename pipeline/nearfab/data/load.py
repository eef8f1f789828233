"""From a data source to a dataset that is ready to train on."""

import hashlib
import json
import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset, Split
from nearfab.core.duplicates import hashes
from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation, Shape, describe
from nearfab.core.settings.data import DataSettings
from nearfab.data import cache, splits
from nearfab.data.decode import Decoded, decode
from nearfab.data.parts import ROLES
from nearfab.data.sources import Sources

REVISION = 1
"""Raise it when a change to a reader makes cached datasets wrong."""
_LEAKY_SHARE = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedDataset(Dataset):
    preparation: Preparation
    test_names: list[str]
    """The file or row that each test image came from."""
    digest: str
    """A hash of the classes, images and labels."""
    warnings: list[str]

    @property
    def detail(self) -> dict[str, Any]:
        """The "data" section of report.json."""
        counts = {role: len(getattr(self, role)) for role in ROLES}
        shape, classes = list(self.shape), list(self.classes)
        return {"classes": classes, "shape": shape, **counts, "warnings": self.warnings}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for role in ROLES:
            np.save(folder / f"{role}_images.npy", getattr(self, role).images)
            np.save(folder / f"{role}_labels.npy", getattr(self, role).labels)
        self.preparation.save(folder / "preparation.json")
        about = {key: getattr(self, key) for key in ("classes", "test_names", "digest", "warnings")}
        (folder / "dataset.json").write_text(json.dumps(about))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """What `save` wrote. The images are mapped into memory, not read."""
        about = json.loads((folder / "dataset.json").read_text())
        for role in ROLES:
            images = np.asarray(np.load(folder / f"{role}_images.npy", mmap_mode="c"))
            about[role] = Split(images, np.load(folder / f"{role}_labels.npy"))
        about["classes"] = tuple(about["classes"])
        return cls(**about, preparation=Preparation.load(folder / "preparation.json"))


def load_dataset(
    source: DataSettings | Path | str | None = None,
    seed: int = 0,
    shape: Shape | None = None,
    outputs: int | None = None,
) -> LoadedDataset:
    """Reads, prepares, splits and shuffles a dataset: by default, the embedded sample.

    `shape` and `outputs` are an imported model's input shape and number of logits.
    """
    if not isinstance(source, DataSettings):
        source = DataSettings.parse({} if source is None else {"source": source}, "data")
    decoded = _decoded(source, shape, outputs)
    if decoded.original[:2] != decoded.preparation.shape[:2]:
        sizes = describe(decoded.original[:2]), describe(decoded.preparation.shape[:2])
        log.info("Images of about %s are resized to %s.", *sizes)
    for low, high in decoded.preparation.ranges[:8]:
        log.info("Values from %g to %g are mapped to 0-255.", low, high)

    marks = {role: hashes(split.images) for role, split in decoded.splits.items()}
    chosen = _choose(decoded, marks, source, np.random.default_rng(seed))
    digest = hashlib.sha256(json.dumps([decoded.classes, decoded.preparation.shape]).encode())
    final: dict[str, Split] = {}
    for origin, split in decoded.splits.items():
        groups = {role: rows for role, (taken, rows) in chosen.items() if taken == origin}
        final |= splits.divide(split, groups)
    final_marks = {role: marks[origin][rows] for role, (origin, rows) in chosen.items()}
    for role in ROLES:
        digest.update(role.encode() + final_marks[role].tobytes() + final[role].labels.tobytes())

    names = _names(decoded, *chosen["test"])
    warnings = decoded.warnings + _warnings(decoded, final, final_marks, names)
    for warning in warnings:
        log.warning("%s", warning)
    return LoadedDataset(
        decoded.classes,
        **final,
        preparation=decoded.preparation,
        test_names=names,
        digest=digest.hexdigest(),
        warnings=warnings,
    )


def _decoded(settings: DataSettings, shape: Shape | None, outputs: int | None) -> Decoded:
    sources = Sources(settings.model_copy(update={"test_share": None, "validation_share": None}))
    inputs = sources.fingerprint(), shape, outputs, REVISION, version("nearfab"), version("pillow")
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not (decoded := cache.fetch(key)):
        with sources.read() as parts:
            decoded = decode(parts, settings, shape, outputs)
        decoded.warnings = list(map(sources.as_given, decoded.warnings))
        cache.store(key, decoded)
    return decoded


def _choose(
    decoded: Decoded,
    marks: dict[str, NDArray[np.uint64]],
    settings: DataSettings,
    rng: np.random.Generator,
) -> dict[str, tuple[str, NDArray[np.intp]]]:
    """For each role, which of the source's splits its images come from, and their rows there."""
    # Ordering by content shuffles, and makes the result the same however the images were stored.
    chosen = {
        role: (role, np.lexsort((split.labels, marks[role])))
        for role, split in decoded.splits.items()
    }
    rows = chosen["train"][1]
    for role, share, default in (
        ("test", settings.test_share, splits.default_test_count),
        ("validation", settings.validation_share, splits.default_validation_count),
    ):
        if role not in chosen:
            count = round(share * len(rows)) if share else default(len(rows))
            rows, held = splits.hold_out(decoded.splits["train"], rows, count, rng)
            if not len(held):
                raise BadInput(
                    f"{len(marks['train'])} images of {len(decoded.classes)} classes are too few "
                    f"to hold some out for {role}. Each class needs three, and should have dozens."
                )
            chosen[role] = "train", held
    return chosen | {"train": ("train", rows)}


def _names(decoded: Decoded, origin: str, rows: NDArray[np.intp]) -> list[str]:
    if origin in decoded.names:
        return decoded.names[origin][rows].tolist()
    return [f"index {row}" for row in rows.tolist()]


def _warnings(
    decoded: Decoded,
    final: dict[str, Split],
    marks: dict[str, NDArray[np.uint64]],
    names: list[str],
) -> list[str]:
    warnings = []
    if len(repeats := np.flatnonzero(np.isin(marks["test"], marks["train"]))):
        warnings.append(
            f"Test images that are also training images flatter the accuracy: {len(repeats):,} of "
            f"{len(names):,}, such as {', '.join(names[at] for at in repeats[:3])}."
        )
    if (share := splits.near_duplicate_share(final["train"], final["validation"])) > _LEAKY_SHARE:
        warnings.append(
            f"{share:.0%} of the validation images have a near-duplicate in training, "
            "so validation accuracy will read too high. Give separately taken images as "
            "data.validation."
        )
    counts = np.bincount(final["train"].labels, minlength=len(decoded.classes))
    if len(rare := np.flatnonzero((counts > 0) & (counts < 5))):
        warnings.append(
            f"Classes with under five training images will hardly be learnt: {len(rare)}, "
            f"such as {decoded.classes[rare[0]]!r}."
        )
    return warnings
