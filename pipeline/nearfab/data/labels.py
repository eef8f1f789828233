"""Labels in any usual form become class names, and the names become indices."""

import re
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput
from nearfab.data.parts import MAX_CLASSES, MAX_IMAGES, Subset, Subsets

Labels = NDArray[np.int64]

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_FEW_VALUES = 20


def encode(
    parts: Subsets, given: tuple[str, ...] | None, outputs: int | None
) -> tuple[tuple[str, ...], dict[str, Labels]]:
    """The classes, and each part's labels as indices into them.

    `given` are the user's names, in order. `outputs` is the logit count of an imported model.
    """
    if parts["train"].labels is None:
        return (), {role: np.full(_count(part), -1) for role, part in parts.items()}
    given = tuple(map(_name, given)) if given else None
    found = {role: _names(part, given or parts["train"].classes) for role, part in parts.items()}
    trained = set(found["train"][0])
    origin = parts["train"].origin
    if len(trained) < 2:
        raise BadInput(f"{origin} has only one class, {min(trained)!r}; at least two are needed.")
    if not (given or outputs or parts["train"].classes):
        _refuse_measurements(*found["train"], parts["train"])
    classes = given or _in_order(trained, parts["train"].classes, outputs)
    if outputs and outputs != len(classes):
        raise BadInput(
            f"The model has {outputs} outputs, but {origin} has {len(classes)} classes. "
            "Name the model's classes, in order, in data.classes."
        )
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"{len(classes):,} classes are more than the limit of {MAX_CLASSES:,}.")
    index = {name: at for at, name in enumerate(classes)}
    for role, (names, _) in found.items():
        for name in names:
            if name not in index or not (name in trained or outputs):
                lacking = "data.classes" if given and name not in index else "the training images"
                raise BadInput(f"The class {name!r} is in {parts[role].origin} but not {lacking}.")
    return classes, {
        role: np.array([index[name] for name in names], np.int64)[which]
        for role, (names, which) in found.items()
    }


def _names(part: Subset, known: tuple[str, ...] | None) -> tuple[list[str], NDArray[np.intp]]:
    """The part's distinct class names, and which of them each image has."""
    distinct, which = np.unique(_one_each(part), return_inverse=True)
    if len(distinct) > MAX_CLASSES:
        if all(_NUMBER.fullmatch(str(name)) and "." in str(name) for name in distinct[1:4]):
            raise _measurements(part, distinct[1:4].tolist())
        raise BadInput(
            f"{part.origin} has {len(distinct):,} classes, more than the limit of {MAX_CLASSES:,}."
        )
    names = [_name(label) for label in distinct.tolist()]
    known = tuple(map(_name, known or part.classes or ()))
    if known and not set(names) <= set(known) and all(name.isdecimal() for name in names):
        if (most := max(map(int, names))) >= len(known):
            raise BadInput(
                f"{part.origin} has the label {most}, but only {len(known)} class names."
            )
        names = [known[int(name)] for name in names]
    return names, which


def _refuse_measurements(names: list[str], which: NDArray[np.intp], part: Subset) -> None:
    """Angles, ages and prices have an order that classes lack. Folders are classes by design."""
    if part.from_folders or not all(map(_NUMBER.fullmatch, names)):
        return
    fractions = [name for name in names if re.search(r"[.,]\d*[1-9]|[eE]-", name)]
    negative = [name for name in names if name.startswith("-")]
    counts = np.bincount(which)
    scattered = len(names) > _FEW_VALUES and np.mean(counts < 3) > 0.2
    if fractions or len(negative) > 2 or scattered:
        raise _measurements(part, (fractions or negative or names)[:3])


def _measurements(part: Subset, examples: list[str]) -> BadInput:
    return BadInput(
        f"The labels of {part.origin}, such as {', '.join(examples)}, look like measurements, not "
        "classes. Sort them into a few named ranges; or, if each is a class, list them in "
        "data.classes."
    )


def _count(part: Subset) -> int:
    count = len(part.samples) if getattr(part.samples, "ndim", 1) else 0
    if not count:
        raise BadInput(f"{part.origin} has no images.")
    if count > MAX_IMAGES:
        raise BadInput(f"{count:,} images are more than the limit of {MAX_IMAGES:,}.")
    return count


def _one_each(part: Subset) -> NDArray[Any]:
    labels, count = np.atleast_1d(np.asarray(part.labels)), _count(part)
    if len(labels) != count:
        raise BadInput(f"{part.origin} has {count:,} images but {len(labels):,} labels.")
    if labels.size > count:
        numeric = labels.ndim == 2 and labels.dtype.kind in "buif"
        if not (numeric and np.allclose(labels.sum(axis=1), 1, atol=0.01)):
            raise BadInput(f"The labels of {part.origin} must give each image exactly one class.")
        return labels.argmax(axis=1)
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise BadInput(f"Some labels of {part.origin} are missing (NaN) or infinite.")
        if (labels == labels.round()).all():
            return labels.astype(np.int64).ravel()
        return np.char.mod("%g", labels.ravel())
    return labels.ravel()


def _name(label: object) -> str:
    raw = label if isinstance(label, bytes) else str(label).encode(errors="surrogateescape")
    # macOS stores the é of a folder's name as two characters.
    name = unicodedata.normalize("NFC", raw.decode(errors="backslashreplace"))
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], name)


def _in_order(
    names: set[str], listed: tuple[str, ...] | None, outputs: int | None
) -> tuple[str, ...]:
    if listed and names <= set(listed := tuple(map(_name, listed))):
        every = len(listed) == outputs
        return tuple(name for name in dict.fromkeys(listed) if every or name in names)
    if outputs and names <= set(counted := tuple(map(str, range(outputs)))):
        return counted  # the model has a logit even for a label that never occurs
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        return tuple(sorted(names, key=lambda name: (int(name), name)))
    return tuple(sorted(names))
