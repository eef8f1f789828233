"""A folder of images whose labels are in their names, or in Edge Impulse's info.labels."""

import json
import re
from collections import Counter
from pathlib import Path

from nearfab.core.errors import BadInput
from nearfab.core.preparation import naming
from nearfab.data.folders import Folder, require_readable
from nearfab.data.parts import Source, Subset, Subsets, role_of, unlabelled, words
from nearfab.data.ties import originals

# cat.12 and lamp.2fk1; then cat_012, big cat (3) and cat12; then 0012_cat.
_PATTERNS = (
    re.compile(r"([^.]+)\..+"),
    re.compile(r"(.+?)[ _-]+\(?\d+\)?"),
    re.compile(r"(\D+?)[ _-]*\(?\d+(?:[ _-].*|\))?"),
    re.compile(r"\d+[ _-]+(\D+)"),
)
_NO_LABEL = {
    *("img", "image", "photo", "pic", "picture", "dsc", "dscn", "dscf", "pxl", "screenshot"),
    *("frame", "video", "vid", "clip", "cam", "camera", "scan", "capture", "sample", "file"),
    *("jpg", "png", "day", "batch", "session"),
}


def flat_folder_source(folder: Folder) -> Source:
    require_readable(folder.unreadable)

    def read() -> Subsets:
        labels = _listed(folder.index, folder) if folder.index else _named(folder.images)
        if labels is None:
            raise unlabelled(
                f"{folder.path} has images but no labels: it needs a folder for each class, or "
                "names such as cat.1.jpg.",
                folder.path,
                folder.images,
            )
        return {"train": Subset(folder.path, folder.images, labels)}

    return Source([*folder.images, *filter(None, [folder.index])], read)


def _listed(index: str, folder: Folder) -> list[str] | None:
    with naming(index):
        entries = json.loads(Path(index).read_bytes())["files"]
        found = {Path(entry["path"]).name: entry.get("label", {}).get("label") for entry in entries}
    labels = [found.get(Path(file).name) for file in folder.images]
    if not any(labels):
        return None
    if not all(labels):
        raise BadInput(f"{index} has no label for {folder.images[labels.index(None)]}.")
    return list(map(str, labels))


def _named(files: list[str]) -> list[str] | None:
    """By the first pattern that finds, in every name, a word that several files share."""
    stems = [Path(file).stem for file in files]
    if len(set(originals(files)[0])) < len(set(map(str.lower, stems))) * 0.75:
        return None  # what the files share is the name of the photo that they are copies of
    for pattern in _PATTERNS:
        labels = [match[1] for match in map(pattern.fullmatch, stems) if match]
        counts = Counter(labels)
        if len(labels) == len(stems) >= 2 * len(counts) and all(map(_is_label, counts)):
            return labels
    return None


def _is_label(text: str) -> bool:
    splits = role_of(text) and text.lower() not in ("train", "valid")
    return any(map(str.isalpha, text)) and not splits and not _NO_LABEL.intersection(words(text))
