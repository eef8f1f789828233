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
_COUNTER = re.compile(r"(|.*\D)(\d{1,18})\)?")
# img_7_left, img_7b and img_7_3fa9c2, but not img_7_take2
_VARIANT = re.compile(r"(.*\d)[ _.-]+(?:[a-z]+|(?=\d*[a-f])[0-9a-f]{6,})|(.*\d)[a-z]")
_VIDEO_WORD = re.compile(
    r"frame|(?<![a-z])(?:vid(?:eo)?|clip|seq|track|burst|mp4|avi|mov)(?![a-z])"
)

_SUFFIX = re.compile(r"(.+?)[ _.-]+[^ _.-]+")
_SEPARATOR = re.compile(r"[ _.-]")

_MOST_COPIES = 128
_SHORT_SERIES = 32
# The shares of its class up to which a series is tied whatever it is.
_SMALL_IF_SHORT, _SMALL_IF_LONG = 0.3, 0.08
_COMPARED = 32


def originals(names: list[str]) -> tuple[list[str], set[str]]:
    """Each file's name without folder, ending and marks of editing; and those that had marks."""
    stems = [name.rpartition(os.sep)[2].rpartition(".")[0].lower() for name in names]
    bare, text = stems, "/".join(stems)
    # Most folders have a word or two in all their names, and no marks among them.
    if _MARK.search(" ".join(set(_WORD.findall(text)))):
        bare = [_EDIT_BEFORE.sub("", _EDIT_AFTER.sub("", _EXPORTED.sub("", s))) or s for s in stems]
    if _SEPARATOR.search(text):  # img_7_2 and "img_7 (1)", where there is an img_7
        present = set(bare)
        shorter = (_SUFFIX.fullmatch(stem) for stem in bare)
        bare = [
            cut[1] if cut and cut[1] in present else stem
            for stem, cut in zip(bare, shorter, strict=True)
        ]
    return bare, {original for original, stem in zip(bare, stems, strict=True) if original != stem}


def name_groups(names: list[str], split: Split, classes: tuple[str, ...]) -> Keys:
    """A key for each file that is tied to others, and zero for the rest."""
    stems, edited = originals(names)
    groups = np.zeros(len(names), np.uint64)
    for label, rows in enumerate(rows_by_class(split.labels, len(classes))):
        sizes = Counter(stems[row] for row in rows.tolist())
        # Where most of a class has one "original", the mark is just part of their names.
        most = min(_MOST_COPIES, len(rows) / 2.5)
        series: dict[str, list[tuple[int, int]]] = defaultdict(list)
        folders: dict[str, str] = {}
        first: dict[str, int] = {}
        copies = []
        for row in rows.tolist():
            if (stem := stems[row]) in edited and sizes[stem] <= most:
                groups[row] = text_key(stem)
                if first.setdefault(stem, row) != row:
                    copies.append(row)
                    continue
            if place := _place_in_series(stem):
                if (folder := names[row].rpartition(os.sep)[0]) not in folders:
                    parts = PurePath(folder).parts
                    folders[folder] = "/".join(part for part in parts if part != classes[label])
                series[f"{folders[folder]}/{place[0]}"].append((place[1], row))
        # One copy stands for each photo in its series, and the others follow it.
        _tie_series(series, split.images, np.setdiff1d(rows, copies), groups)
        groups[copies] = groups[[first[stems[row]] for row in copies]]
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


def _place_in_series(stem: str) -> tuple[str, int] | None:
    """What a name shares with the others of its series, and its number there."""
    if stem.isdecimal() and len(stem) <= 18:
        return "#", int(stem)
    if "frame" in stem and (found := _FRAME.fullmatch(stem)):
        return f"{found[1]}#{found[3]}", int(found[2])
    if found := _VARIANT.fullmatch(stem):
        return f"{found[1] or found[2]}*", 0
    found = _COUNTER.fullmatch(stem)
    return (f"{found[1]}#", int(found[2])) if found else None


def _tie_series(
    series: dict[str, list[tuple[int, int]]], images: Images, rows: NDArray[np.intp], groups: Keys
) -> None:
    """Numbered files may be a video's frames, or unrelated photos such as IMG_0001.

    They are tied if they are named as frames or look like them, or if they are so few that
    keeping them together costs nothing.
    """
    longer = sum(len(members) > 1 for members in series.values())
    for title, members in series.items():
        if len(members) == 1 and 2 * longer < len(series):
            continue
        members.sort()
        share = len(members) / len(rows)
        harmless = share <= (_SMALL_IF_SHORT if len(members) <= _SHORT_SERIES else _SMALL_IF_LONG)
        whole = len(series) >= 3 and share <= 0.6
        named = whole and _VIDEO_WORD.search(title)
        if not (harmless or named or _is_footage(images, [row for _, row in members], rows)):
            continue
        if harmless or whole:
            groups[[row for _, row in members]] = text_key(title)
            continue
        # A video that is too much of its class for one split is cut into 8 to 16 runs of frames.
        run = 2 ** max((members[-1][0] - members[0][0]).bit_length() - 4, 0)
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
