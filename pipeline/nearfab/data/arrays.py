"""Images and labels that are stored as arrays: .npz, .npy and IDX."""

import gzip
import math
import os
import re
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearfab.core.errors import BadInput
from nearfab.core.preparation import describe, naming
from nearfab.data.parts import Source, Subset, Subsets, check_size, role_of, unlabelled, words

IDX_NAME = re.compile(r"(idx\d|ubyte|\.idx)(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "inputs", "features", "signals"}
_NAME_KEYS = ("class_names", "label_names", "target_names", "classes")
# What np.savez calls the arrays of `np.savez(file, x_train, y_train, x_test, y_test)`.
_UNNAMED = {"arr_0": "x_train", "arr_1": "y_train", "arr_2": "x_test", "arr_3": "y_test"}
_PICKLED = "it holds Python objects, which could run code; save it as `.astype(str)` or as numbers"


def open_npz(path: Path | str) -> np.lib.npyio.NpzFile:
    """Unlike np.load, this takes nothing but an .npz, whatever the file holds."""
    with naming(path):
        return np.lib.npyio.NpzFile(path)  # type: ignore[arg-type]


def npz_source(path: str, group_key: str | int | None = None) -> Source:
    def read() -> Subsets:
        with open_npz(path) as archive:
            members = archive.zip.infolist() if archive.zip else []
            check_size(sum(member.file_size for member in members), path)

            def array(key: str) -> NDArray[Any]:
                with naming(f"{key} in {path}"):
                    _check_header(archive, key)
                    try:
                        return np.asarray(archive[key])
                    except ValueError as error:
                        if "allow_pickle" not in str(error):
                            raise
                        raise BadInput(_PICKLED) from None

            names = next((array(key) for key in _NAME_KEYS if key in archive.files), None)
            classes = None if names is None else tuple(map(_text, names.ravel().tolist()))
            keys, groups = _without_groups(archive.files, group_key)
            if lone := _lone_images(keys):
                raise unlabelled(_unpaired(keys, path), f"{lone} in {path}", array(lone))
            parts = {}
            for role, (x, y) in _pairs(keys, path).items():
                group = array(groups[role]) if role in groups else None
                parts[role] = Subset(f"{x} in {path}", array(x), array(y), classes, groups=group)
            return parts

    return Source([path], read)


def array_files_source(files: list[str], folder: str, group_key: str | int | None = None) -> Source:
    """IDX or .npy files, paired by their names."""
    by_name = {Path(file).name: file for file in files if f"{file}.gz" not in files}
    names, groups = _without_groups(by_name, group_key)
    if lone := _lone_images(names):
        return lone_array_source(by_name[lone])
    pairs = {role: (by_name[x], by_name[y]) for role, (x, y) in _pairs(names, folder).items()}

    def read() -> Subsets:
        grouped = {role: _read(by_name[name]) for role, name in groups.items()}
        return {
            role: Subset(x, _read(x), _read(y), groups=grouped.get(role))
            for role, (x, y) in pairs.items()
        }

    paired = [file for pair in pairs.values() for file in pair]
    return Source([*paired, *map(by_name.__getitem__, groups.values())], read)


def lone_array_source(path: str) -> Source:
    def read() -> Subsets:
        problem = f"{path} is one array. Pass the folder with the images and the labels."
        raise unlabelled(problem, path, _read(path))

    return Source([path], read)


def save_arrays(path: Path, **arrays: ArrayLike | None) -> Path:
    """Stores x_train=, y_train=, x_test=, classes= and so on as an .npz for `load_dataset`.

    A file that already holds the same arrays is left alone, and so keeps its fingerprint.
    """
    plain = {key: _plain(key, value) for key, value in arrays.items() if value is not None}
    if path.exists():
        with np.load(path) as old:
            if set(old) == set(plain) and all(_same(old[key], plain[key]) for key in plain):
                return path
    draft = path.with_name(f".{os.getpid()}-{path.name}")
    with draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **plain)
    return draft.replace(path)


def _plain(key: str, value: ArrayLike) -> NDArray[Any]:
    with naming(key):
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array
        if array.dtype == object:
            raise BadInput("it holds something other than numbers or text")
        return array


def _same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return one.dtype == other.dtype and np.array_equal(one, other)


def _text(name: object) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _check_header(archive: np.lib.npyio.NpzFile, key: str) -> None:
    """NumPy allocates what a header declares before it reads anything."""
    assert archive.zip
    member = archive.zip.getinfo(f"{key}.npy")
    with archive.zip.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    size = math.prod(shape) * max(dtype.itemsize, 1)
    check_size(size, f"its {describe(shape)} values ({size / 2**30:,.0f} GiB)")
    if size > member.file_size and not dtype.hasobject:
        raise BadInput(f"it does not hold the {size:,} bytes that its header promises")


def _without_groups(
    names: Iterable[str], key: str | int | None
) -> tuple[list[str], dict[str, str]]:
    """The other names, and by role those such as user, user_train and train_user.npy."""
    others, groups = [], {}
    for name in names:
        said = [word for word in words(name.removesuffix(".npy")) if not role_of(word)]
        if isinstance(key, str) and (name == key or said == words(key)):
            groups[role_of(name) or "train"] = name
        else:
            others.append(name)
    return others, groups


def _lone_images(names: list[str]) -> str | None:
    """The array of images, where no array could be their labels."""
    if len(names) == 1:
        return names[0]
    all_images = all(_IMAGE_WORDS.intersection(words(n)) for n in names)
    unlabelled_only = all_images and not any(_LABEL_WORDS.intersection(words(n)) for n in names)
    return next((n for n in names if unlabelled_only and role_of(n) == "train"), None)


def _unpaired(names: Iterable[str], where: str) -> str:
    return (
        f"Cannot pair images with labels in {where}, which has {', '.join(names) or 'nothing'}"
        ". Name them x_train and y_train (and x_test and y_test), one of each."
    )


def _pairs(names: Iterable[str], where: str) -> dict[str, tuple[str, str]]:
    """The names of the images and of the labels, for each role."""
    names = sorted(name for name in names if name not in _NAME_KEYS)
    found: dict[tuple[str, str], list[str]] = {}
    for name in names:
        meaning = _UNNAMED.get(name, name)
        said = set(words(re.sub(r"(?i)^([xy])(?=train|val|test)", r"\1_", meaning)))
        role = role_of(" ".join(said))
        kind = "y" if said & _LABEL_WORDS else "x" if said & _IMAGE_WORDS else "other"
        found.setdefault((role or "any", kind), []).append(name)
    pairs: dict[str, tuple[str, str]] = {}
    for role in sorted({role for role, kind in found if kind != "other"}):
        images = found.get((role, "x")) or found.get((role, "other"), [])
        labels = found.get((role, "y"), [])
        if role == "test" and not labels:
            continue
        if len(images) != 1 or len(labels) != 1:
            pairs.clear()
            break
        pairs[role] = images[0], labels[0]
    if "any" in pairs:
        pairs.setdefault("train", pairs.pop("any"))
    if not pairs:
        raise BadInput(_unpaired(names, where))
    return pairs


def open_maybe_gzipped(path: str) -> Callable[..., Any]:
    return gzip.open if path.lower().endswith(".gz") else open


def _read(path: str) -> NDArray[Any]:
    with naming(path):
        if path.lower().endswith(".npy"):
            check_size(Path(path).stat().st_size, "it")
            return np.lib.format.open_memmap(path, mode="r")
        with open_maybe_gzipped(path)(path, "rb") as file:
            zeros, code, rank = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
            if zeros or code not in _IDX_TYPES:
                raise BadInput("it does not begin as an IDX file does")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
            check_size(size, "it")
            content = file.read(size)
            if len(content) < size or file.read(1):
                raise BadInput(f"it does not hold the {size:,} bytes that its header promises")
            return np.frombuffer(content, _IDX_TYPES[code]).reshape(shape)
