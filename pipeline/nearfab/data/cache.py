"""Keeps decoded datasets, so that another run folder or seed does not decode them again."""

import json
import logging
import os
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nearfab.core.dataset import Split
from nearfab.core.errors import BadInput
from nearfab.core.files import cache_folder
from nearfab.core.preparation import Preparation
from nearfab.data.arrays import open_npz
from nearfab.data.decode import Decoded

MAX_CACHE_BYTES = 4 * 2**30
MAX_ENTRIES = 32
_BY_ROLE = ("hashes", "keys", "ties", "kin")

log = logging.getLogger(__name__)


def fetch(key: str) -> Decoded | None:
    try:
        path = _folder() / f"{key}.npz"
        with open_npz(path) as entry:
            about = json.loads(entry["about"].item())
            roles = about["roles"]
            decoded = Decoded(
                tuple(about["classes"]),
                {role: Split(entry[f"{role}_images"], entry[f"{role}_labels"]) for role in roles},
                preparation=Preparation.from_json(about["preparation"]),
                original=tuple(about["original"]),
                clipped=about["clipped"],
                warnings=about["warnings"],
                names={r: entry[f"{r}_names"] for r in roles if f"{r}_names" in entry.files},
                **{field: {r: entry[f"{r}_{field}"] for r in roles} for field in _BY_ROLE},
            )
        path.touch()
    except (BadInput, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
    return decoded


def store(key: str, decoded: Decoded) -> None:
    """A cache that cannot be written, on a full disk for one, only costs time."""
    about = {
        "roles": list(decoded.splits),
        "classes": decoded.classes,
        "preparation": asdict(decoded.preparation),
        "original": decoded.original,
        "clipped": decoded.clipped,
        "warnings": decoded.warnings,
    }
    arrays: dict[str, Any] = {
        f"{role}_{field}": values
        for field in ("names", *_BY_ROLE)
        for role, values in getattr(decoded, field).items()
    }
    for role, split in decoded.splits.items():
        arrays |= {f"{role}_images": split.images, f"{role}_labels": split.labels}
    if (size := sum(array.nbytes for array in arrays.values())) > MAX_CACHE_BYTES:
        return
    try:
        _make_room(size)
        draft = _folder() / f"{key}-{os.getpid()}.npz"
        try:
            np.savez(draft, about=json.dumps(about), **arrays)
            draft.replace(draft.with_stem(key))
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        log.debug("The decoded images were not cached: %s", error)


def _folder() -> Path:
    folder = cache_folder() / "datasets"
    folder.mkdir(mode=0o700, exist_ok=True)  # the images may be private
    return folder


def _make_room(size: int) -> None:
    newest_first = sorted(_folder().glob("*.npz"), key=lambda path: -path.stat().st_mtime)
    for count, path in enumerate(newest_first, start=2):
        size += path.stat().st_size
        if size > MAX_CACHE_BYTES or count > MAX_ENTRIES:
            path.unlink(missing_ok=True)
