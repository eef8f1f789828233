"""Finds the files that names tie together: augmented copies of a photo, and frames of a video."""

import os
import re
from collections import Counter, defaultdict
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Images, Split
from nearfab.core.duplicates import thumbnails
from nearfab.data.keys import Keys, text_key

_EDITS = (
    r"(?:aug(?:ment(?:ed|ation)?)?|copy(?: of)?|[hv]?flip(?:ped|lr|ud|[hv])?|mirror(?:ed)?"
    r"|rot(?:ated?|ation)?|crop(?:ped)?|shift(?:ed)?|translated?|zoom(?:ed)?|scaled|shear(?:ed)?"
    r"|blur(?:red)?|nois[ey]|bright(?:ness|er)?|darker|contrast|jitter(?:ed)?|orig(?:inal)?)"
)
_EXPORTED = re.compile(r"(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.\w+$")  # Roboflow
_EDIT_AFTER = re.compile(rf"(?:[ _.-]+|(?<=\d)){_EDITS}(?![a-z]).*")
_EDIT_BEFORE = re.compile(rf"^(?:{_EDITS}(?:[_-]?\d+(?=[_-]+[a-z])|\d*)[ _.-]+)+")
_WORD, _MARK = re.compile(r"[a-z]+"), re.compile(rf"\b(?:rf|{_EDITS})\b")
_FRAME = re.compile(r"(.*frame[ _-]*)(\d{1,18})(\D.*|)")
_COUNTER = re.compile(r"(|.*\D)(\d{1,18})(\)?)")
_VIDEO_WORD = re.compile(
    r"frame|(?<![a-z])(?:vid(?:eo)?|clip|seq|track|burst|mp4|avi|mov)(?![a-z])"
)

_MOST_COPIES = 128
_SHORT_SERIES, _SOME_SERIES, _MANY_SERIES = 32, 5, 20
_COMPARED = 32


def originals(names: list[str]) -> tuple[list[str], set[str]]:
    """Each file's name without folder, ending and marks of editing; and those that had marks."""
    stems = [name.rpartition(os.sep)[2].rpartition(".")[0].lower() for name in names]
    # Most folders have a word or two in all their names, and no marks among them.
    if not _MARK.search(" ".join(set(_WORD.findall(" ".join(stems))))):
        return stems, set()
    bare = [_EDIT_BEFORE.sub("", _EDIT_AFTER.sub("", _EXPORTED.sub("", s))) or s for s in stems]
    return bare, {original for original, stem in zip(bare, stems, strict=True) if original != stem}


def name_groups(names: list[str], split: Split, classes: tuple[str, ...]) -> Keys:
    """A key for each file that is tied to others, and zero for the rest."""
    stems, edited = originals(names)
    groups = np.zeros(len(names), np.uint64)
    for label, rows in enumerate(rows_by_class(split.labels, len(classes))):
        sizes = Counter(stems[row] for row in rows.tolist())
        series: dict[str, list[tuple[int, int]]] = defaultdict(list)
        folders: dict[str, str] = {}
        for row in rows.tolist():
            stem = stems[row]
            # With under three originals, the "mark" is part of a name that the whole class has.
            if stem in edited and sizes[stem] <= _MOST_COPIES and len(sizes) >= 3:
                groups[row] = text_key(stem)
            if numbered := ("frame" in stem and _FRAME.fullmatch(stem)) or _COUNTER.fullmatch(stem):
                if (folder := names[row].rpartition(os.sep)[0]) not in folders:
                    parts = PurePath(folder).parts
                    folders[folder] = "/".join(part for part in parts if part != classes[label])
                title = f"{folders[folder]}/{numbered[1]}#{numbered[3]}"
                series[title].append((int(numbered[2]), row))
        _tie_series(series, split.images, rows, groups)
    return groups


def shared_originals(names: dict[str, list[str]], splits: dict[str, Split]) -> dict[str, Keys]:
    """For splits that came with the data: the key of the photo that each file is a copy of.

    All are zero if a name comes in two splits, since each split then numbers its files afresh.
    """
    keys = {role: np.zeros(len(split), np.uint64) for role, split in splits.items()}
    found = {role: originals(files) for role, files in names.items()} if len(names) > 1 else {}
    if not (edited := set[str]().union(*(marked for _, marked in found.values()))):
        return keys
    labels = {role: splits[role].labels.tolist() for role in names}
    files = [
        set(zip(labels[role], map(os.path.basename, names[role]), strict=True)) for role in names
    ]
    if len(set[tuple[int, str]]().union(*files)) < sum(map(len, files)):
        return keys
    for role, (stems, _) in found.items():
        photos = list(zip(labels[role], stems, strict=True))
        per_class = Counter(label for label, _ in set(photos))
        keys[role][:] = [
            text_key(f"{label}/{stem}") if stem in edited and per_class[label] >= 3 else 0
            for label, stem in photos
        ]
    return keys


def rows_by_class(labels: NDArray[np.int64], classes: int) -> list[NDArray[np.intp]]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, classes)))


def _tie_series(
    series: dict[str, list[tuple[int, int]]], images: Images, rows: NDArray[np.intp], groups: Keys
) -> None:
    """Numbered files may be a video's frames, or unrelated photos such as IMG_0001.

    They are tied if they are named as frames or look like them, or if the series are so many
    that keeping each together costs nothing.
    """
    longer = sum(len(members) > 1 for members in series.values())
    for title, members in series.items():
        if len(members) == 1 and 2 * longer < len(series):
            continue
        # One of each frame, since its edited copies have the same number.
        frames = list(dict(sorted(members)).items())
        harmless = len(series) >= (_SOME_SERIES if len(frames) <= _SHORT_SERIES else _MANY_SERIES)
        named = len(series) >= 3 and _VIDEO_WORD.search(title)
        if not (harmless or named or _is_footage(images, [row for _, row in frames], rows)):
            continue
        if len(series) >= 3:
            groups[[row for _, row in members]] = text_key(title)
            continue
        # Too few videos for one to a split: each is cut into 8 to 16 runs of frames.
        run = 2 ** max((frames[-1][0] - frames[0][0]).bit_length() - 4, 0)
        for number, row in members:
            groups[row] = text_key(f"{title}{number // run}")


def _is_footage(images: Images, in_order: list[int], rows: NDArray[np.intp]) -> bool:
    """Whether one image is far more like the next than like the others of its class."""
    if len(in_order) < 8:
        return False
    starts = np.unique(np.linspace(0, len(in_order) - 2, _COMPARED).astype(int))
    ordered = np.array(in_order)
    others = np.random.default_rng(0).choice(rows, len(starts))
    first, following, other = (
        thumbnails(images[chosen]) for chosen in (ordered[starts], ordered[starts + 1], others)
    )
    step, usual = (np.median(((first - second) ** 2).sum(axis=1)) for second in (following, other))
    return bool(step < 0.4 * usual and (len(starts) == _COMPARED or step < 0.25 * usual))
