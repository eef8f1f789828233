"""Decides which reader a path needs. A new format is added in `_file_source` and `folders.walk`."""

import difflib
import hashlib
import os
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from stat import S_ISREG

import numpy as np

from nearfab.core.errors import BadInput
from nearfab.core.settings.data import NAMES, DataSettings
from nearfab.data.archives import ARCHIVE_ENDINGS, unpack
from nearfab.data.arrays import IDX_NAME, array_files_source, lone_array_source, npz_source
from nearfab.data.file_labels import flat_folder_source
from nearfab.data.folders import TABLE_ENDINGS, Folder, class_folders_source, walk
from nearfab.data.listings import listing_source
from nearfab.data.named import named_source
from nearfab.data.parts import (
    Source,
    Subsets,
    Unlabelled,
    combined,
    faults,
    only_part,
    role_of,
    with_warnings,
)
from nearfab.data.pixel_tables import pixel_table_source
from nearfab.data.split_folders import split_folders
from nearfab.data.tables import Table

_FORMS = "class folders of images, a zip or tar of them, a CSV, IDX files or an .npz"


class Sources:
    """The source in the settings, with the test and validation sources that replace its own."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._scratch = ExitStack()
        self._unpacked: dict[str, str] = {}
        self._main = self._open(settings.source)
        given = {"validation": settings.validation, "test": settings.test}
        self._others = {role: self._open(str(path)) for role, path in given.items() if path}

    def fingerprint(self) -> str:
        """Changes when a setting or any file does. Only the files' sizes and times are read.

        The change time is among them because, unlike the other, no copy or program can keep it.
        """
        files = [file for source in (self._main, *self._others.values()) for file in source.files]
        marks, problems = array("q"), []
        for file in files:
            try:
                status = os.stat(file)  # noqa: PTH116 (a Path for each would triple the time)
            except OSError as error:
                problems.append(f"Cannot read {file}: {error.strerror}.")
                continue
            if not S_ISREG(status.st_mode):
                problems.append(f"Cannot read {file}: it is not a regular file.")
            marks.extend((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        if problems:
            raise faults(problems, "files cannot be read")
        # Runs that were stored before a setting existed keep their fingerprint while it is unset.
        settings = repr(self._settings).replace(" group_column=None,", "")
        names = os.fsencode("\0".join([settings, *files]))
        return hashlib.sha256(names + marks.tobytes()).hexdigest()

    @contextmanager
    def read(self, labels_needed: bool = True) -> Iterator[Subsets]:
        """The parts by role. Files out of archives exist until the block ends."""
        with self._scratch:
            try:
                parts = self._read_main(labels_needed or bool(self._others))
                parts = {"train": only_part(parts, "train"), **(parts if len(parts) > 1 else {})}
                for role, source in self._others.items():
                    parts[role] = only_part(source.read(), role)
                yield parts
            except BadInput as error:
                raise BadInput(self.as_given(str(error))) from None

    def _read_main(self, labels_needed: bool) -> Subsets:
        try:
            return self._main.read()
        except Unlabelled as error:
            if labels_needed or not error.subset:
                raise
            return {"train": error.subset}

    def as_given(self, text: str) -> str:
        """Names files as photos.zip/cat/1.png, rather than by where they were unpacked."""
        for folder, archive in self._unpacked.items():
            text = text.replace(folder, archive)
        return text

    def _open(self, name: str) -> Source:
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (raises for ~nobody)
        if path.is_dir():
            return self._folder_source(walk(str(path)))
        if path.exists():
            return self._file_source(str(path))
        if name in NAMES:
            return named_source(name)
        close = difflib.get_close_matches(name.lower(), NAMES, n=1, cutoff=0.8)
        raise BadInput(f"{name} does not exist" + (f"; did you mean {close[0]}?" if close else "."))

    def _file_source(self, path: str) -> Source:
        name = path.lower()
        if name.endswith(ARCHIVE_ENDINGS):
            return Source([path], lambda: self._read_archive(path))
        if name.endswith(".npz"):
            return npz_source(path, self._settings.group_column)
        if name.endswith((*TABLE_ENDINGS, ".txt")):
            table = Table.open(path, self._settings)
            return self._listing(table) or pixel_table_source(table)
        if name.endswith(".npy") or IDX_NAME.search(name):
            return lone_array_source(path)
        raise BadInput(f"{path} is not a dataset that nearfab reads. Pass {_FORMS}.")

    def _read_archive(self, path: str) -> Subsets:
        folder = self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="nearfab-"))
        self._unpacked[folder] = path
        unpack(path, Path(folder))
        return self._folder_source(walk(folder)).read()

    def _listing(self, table: Table) -> Source | None:
        unpacked = (folder for folder in self._unpacked if table.path.startswith(folder))
        return listing_source(table, inside=next(unpacked, None))

    def _folder_source(self, folder: Folder) -> Source:
        """A table that labels the images outranks the folders that they happen to be in."""
        images = sum(len(sub.images) for sub in folder.tree())
        listings, unused = {}, []
        for path in folder.tables if images else ():
            try:
                if source := self._listing(Table.open(path, self._settings)):
                    listings[path] = source
            except BadInput as error:
                if not self._has_classes(folder):
                    raise
                unused.append(f"{error} The folders' names are used as the labels instead.")
        listed = sum(len(source.files) - 1 for source in listings.values())
        if listed and not self._has_classes(folder):
            return _by_role(listings, folder)
        if 2 * listed > images:
            note = f"The labels come from {next(iter(listings))}, not from the folders' names."
            return with_warnings(_by_role(listings, folder), [note])
        return with_warnings(self._layout_source(folder), unused)

    def _layout_source(self, folder: Folder) -> Source:
        pictured = folder.pictured
        if folder.of_classes:
            return class_folders_source(folder)
        if splits := self._splits(folder):
            outer = not splits[next(iter(splits))].of_classes
            left = [sub.path for sub in pictured if outer and not role_of(sub.name)]
            return with_warnings(
                combined({role: self._folder_source(sub) for role, sub in splits.items()}),
                [f"{path} is left out: it is not named train, val or test." for path in left],
            )
        if len(pictured) > 1:
            return class_folders_source(folder)
        wrapped = len(folder.folders) == 1 and not folder.folders[0].is_class
        named = any(role_of(Path(path).name) for path in folder.tables)
        if wrapped and not (folder.arrays or named) and self._has_classes(folder.folders[0]):
            return self._folder_source(folder.folders[0])
        if loose := [path for path in folder.arrays if not path.lower().endswith(".npz")]:
            return array_files_source(loose, folder.path, self._settings.group_column)
        if files := folder.arrays or folder.tables:
            return _by_role({path: self._file_source(path) for path in _with_roles(files)}, folder)
        if wrapped:
            return self._folder_source(folder.folders[0])
        if len(pictured) == 1 and not folder.images:
            return _one_class_or_named(folder)
        if pictured:
            return class_folders_source(folder)
        if folder.images or folder.unreadable:
            return flat_folder_source(folder)
        raise BadInput(f"{folder.path} holds no dataset. Pass {_FORMS}.")

    def _splits(self, folder: Folder) -> dict[str, Folder]:
        return {} if folder.of_classes else split_folders(folder, self._settings.classes or ())

    def _has_classes(self, folder: Folder) -> bool:
        try:
            return all(len(sub.pictured) > 1 for sub in self._splits(folder).values() or [folder])
        except BadInput:  # a table may yet settle it
            return False


def fingerprint(settings: DataSettings) -> str:
    return Sources(settings).fingerprint()


def _one_class_or_named(folder: Folder) -> Source:
    """A single subfolder is a class, as in a test set, unless its files name several."""
    one_class, flat = class_folders_source(folder), flat_folder_source(folder.pictured[0])

    def read() -> Subsets:
        try:
            parts = flat.read()
        except Unlabelled:
            return one_class.read()
        return parts if len(np.unique(np.asarray(parts["train"].labels))) > 1 else one_class.read()

    return Source(list(dict.fromkeys(one_class.files + flat.files)), read)


def _with_roles(files: list[str]) -> list[str]:
    """Those named train, test and so on, if there are any, without sample_submission.csv."""
    named = [path for path in files if role_of(Path(path).name)]
    return named if any(role_of(Path(path).name) == "train" for path in named) else files


def _by_role(sources: dict[str, Source], folder: Folder) -> Source:
    paths = _with_roles(list(sources))
    if len(paths) == 1:
        return sources[paths[0]]
    roles = {role_of(Path(path).name) or "train": sources[path] for path in paths}
    if len(roles) < len(paths):
        names = ", ".join(Path(path).name for path in paths)
        raise BadInput(f"{folder.path} has several datasets ({names}). Pass one of them.")
    return combined(roles)
