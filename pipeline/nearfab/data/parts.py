"""What every reader returns, and the limits that they all keep to."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from nearfab.core.errors import BadInput

MAX_IMAGES = 2_000_000
MAX_CLASSES = 1_000
MAX_BYTES = 8 * 2**30
"""For an unpacked archive, for one array or table, and for the prepared images."""

_MOST_NAMED = 1000

ROLES = ("train", "validation", "test")
_ROLE_WORDS = {
    "train": {"train", "training", "trainset"},
    "validation": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "testset", "t10k"},
}


@dataclass
class Subset:
    """The training, validation or test images of a source, not decoded yet."""

    origin: str
    samples: NDArray[Any] | list[str]
    """An array, or the paths of image files."""
    labels: NDArray[Any] | list[str] | None
    classes: tuple[str, ...] | None = None
    """The names of numeric labels, where the source has them."""
    warnings: list[str] = field(default_factory=list)
    groups: NDArray[Any] | list[str] | None = None
    """Each sample's entry in data.group_column."""
    from_folders: bool = False
    """Whether the labels are the names of folders."""


Subsets = dict[str, Subset]
"""By role. A source with no splits of its own has just "train"."""


@dataclass(frozen=True)
class Source:
    files: list[str]
    """Every file that `read` opens, so that a change shows without reading any."""
    read: Callable[[], Subsets]


class Unlabelled(BadInput):
    """Images that come with no labels, as a competition's test set does."""

    def __init__(self, message: str, subset: Subset | None = None) -> None:
        super().__init__(message)
        self.subset = subset
        """The images, which are enough to calibrate an imported model."""


def unlabelled(message: str, origin: str, samples: NDArray[Any] | list[str]) -> Unlabelled:
    return Unlabelled(message, Subset(origin, samples, None))


def faults(sentences: list[str], what: str) -> BadInput:
    """One error for every fault of a kind, so that one round of repairs is enough."""
    if len(sentences) == 1:
        return BadInput(sentences[0])
    rest = [f"... and {len(sentences) - _MOST_NAMED:,} more."] * (len(sentences) > _MOST_NAMED)
    return BadInput("\n".join([f"{len(sentences):,} {what}:", *sentences[:_MOST_NAMED], *rest]))


def words(name: str) -> list[str]:
    """The lower-case words of x_train, trainX or t10k-images."""
    return re.findall(r"t10k|[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(name: str) -> str | None:
    found = [role for role in ROLES if _ROLE_WORDS[role].intersection(words(name))]
    return found[0] if len(found) == 1 else None


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"{what} would take more than the limit of {MAX_BYTES / 2**30:g} GiB.")


def combined(sources: dict[str, Source]) -> Source:
    """One source from a source for each role. A test set with no labels is left out."""

    def read() -> Subsets:
        parts, warnings = {}, []
        for role, source in sources.items():
            try:
                parts[role] = only_part(source.read(), role)
            except Unlabelled as error:
                if role != "test" or len(sources) == 1:
                    raise
                warnings.append(f"{error} It is left out.")
        next(iter(parts.values())).warnings += warnings
        return parts

    return Source([file for source in sources.values() for file in source.files], read)


def with_warnings(source: Source, warnings: list[str]) -> Source:
    def read() -> Subsets:
        parts = source.read()
        next(iter(parts.values())).warnings += warnings
        return parts

    return Source(source.files, read)


def only_part(parts: Subsets, role: str) -> Subset:
    if role not in parts and len(parts) > 1:
        origin = next(iter(parts.values())).origin
        raise BadInput(f"{origin} is split into {' and '.join(parts)}, with no {role} images.")
    return parts.get(role) or next(iter(parts.values()))
