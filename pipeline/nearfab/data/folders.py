"""Walks a folder once, and reads it as one folder of images for each class."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from nearfab.core.errors import BadInput
from nearfab.core.preparation import naming
from nearfab.data.arrays import IDX_NAME
from nearfab.data.parts import MAX_IMAGES, Source, Subset, faults

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".tif", ".tiff"),
)
TABLE_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_UNREADABLE_ENDINGS = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dcm", ".dng", ".cr2")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


@dataclass
class Folder:
    """A folder with data somewhere under it. Hidden and stray files are left out."""

    path: str
    name: str
    images: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """Images in formats that nearfab does not decode."""
    tables: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    folders: list["Folder"] = field(default_factory=list)
    index: str | None = None
    """The info.labels of an Edge Impulse export."""
    of_classes: bool = False
    """Whether the subfolders are known to be classes."""

    @property
    def is_class(self) -> bool:
        """Whether it holds images and nothing that could label them."""
        return bool(self.images or self.unreadable) and not (self.folders or self.tables)

    def tree(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders:
            yield from folder.tree()

    @property
    def pictured(self) -> list["Folder"]:
        """The subfolders that have images in or under them."""
        return [sub for sub in self.folders if any(f.images or f.unreadable for f in sub.tree())]


def walk(path: str) -> Folder:
    return _walk(Folder(path, ""), (os.path.realpath(path),), count())


def _walk(folder: Folder, above: tuple[str, ...], seen: Iterator[int]) -> Folder:
    with naming(folder.path), os.scandir(folder.path) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    if len(above) > 1 and any(entry.name == ".nearfab" for entry in entries):
        return folder  # a run folder that was put among the data
    for entry in entries:
        if next(seen) > MAX_IMAGES:
            raise BadInput(f"{above[0]} holds more than the limit of {MAX_IMAGES:,} files.")
        name = entry.name.lower()
        if name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            real = os.path.realpath(entry.path)
            if real not in above:  # a link back up would never end
                sub = _walk(Folder(entry.path, entry.name), (*above, real), seen)
                if sub != Folder(entry.path, entry.name):
                    folder.folders.append(sub)
        elif name.endswith(IMAGE_ENDINGS):
            folder.images.append(entry.path)
        elif name.endswith(_UNREADABLE_ENDINGS):
            folder.unreadable.append(entry.path)
        elif name == "info.labels":
            folder.index = entry.path
        elif name.endswith(TABLE_ENDINGS):
            folder.tables.append(entry.path)
        elif name.endswith((".npy", ".npz")) or IDX_NAME.search(name):
            folder.arrays.append(entry.path)
    return folder


def class_folders_source(folder: Folder) -> Source:
    files: list[str] = []
    labels: list[str] = []
    unreadable: list[str] = []
    for class_folder in folder.pictured:
        for sub in class_folder.tree():
            files += sub.images
            labels += [class_folder.name] * len(sub.images)
            unreadable += sub.unreadable
    require_readable(unreadable)
    warnings = []
    if folder.images:
        warnings.append(
            f"Images outside the class folders are left out: {len(folder.images):,}, "
            f"such as {folder.images[0]}."
        )
    subset = Subset(folder.path, files, labels, None, warnings, from_folders=True)
    return Source(files, lambda: {"train": subset})


def require_readable(unreadable: list[str]) -> None:
    if unreadable:
        advice = "Convert such files to JPEG or PNG, and move the originals away."
        sentences = [f"{file} is in a format that nearfab does not read." for file in unreadable]
        raise BadInput(f"{faults(sentences, 'files cannot be read')} {advice}")
