"""Decides which of a source's rows train, validate and test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.duplicates import thumbnails
from nearfab.core.errors import BadInput
from nearfab.core.settings.data import DataSettings
from nearfab.data import splits
from nearfab.data.copies import ClassIndex, Rows, agree_in_detail
from nearfab.data.decode import Decoded
from nearfab.data.parts import ROLES
from nearfab.data.ties import rows_by_class

_LEAKY_SHARE, _CHECKED = 0.2, 1000
_FEW_UNLABELLED = 30
_USUAL = 64


@dataclass(frozen=True)
class Selection:
    rows: dict[str, tuple[str, Rows]]
    """For each role, which of the source's splits its images come from, and their rows there."""
    hashes: dict[str, NDArray[np.uint64]]
    """For each role, those of its images."""
    validation_groups: NDArray[np.int64]
    left_out_of_test: int
    warnings: list[str]


def select(decoded: Decoded, settings: DataSettings, seed: int) -> Selection:
    return _Selector(decoded, settings).select(seed)


class _Selector:
    def __init__(self, decoded: Decoded, settings: DataSettings) -> None:
        self._decoded, self._settings = decoded, settings
        self._hashes = decoded.hashes
        self._small = {role: thumbnails(split.images) for role, split in decoded.splits.items()}
        self._labels = {role: split.labels for role, split in decoded.splits.items()}
        # Ordering by content shuffles, and gives the same result however the images were stored.
        self._rows = {
            role: (role, np.lexsort((self._labels[role], self._hashes[role])))
            for role in decoded.splits
        }

    def select(self, seed: int) -> Selection:
        groups = dict(self._decoded.ties)
        if not self._decoded.classes and len(self._labels["train"]) < _FEW_UNLABELLED:
            # With no labels no accuracy is claimed, so the few samples may serve every purpose.
            self._rows = {role: self._rows.get(role, self._rows["train"]) for role in ROLES}
        elif len(self._rows) < len(ROLES):
            groups["train"] = self._hold_out(seed).astype(np.uint64) + np.uint64(1)
        left_out, warnings = self._leave_out_copies() if self._decoded.classes else (0, [])
        origin, rows = self._rows["validation"]
        alike = np.where(groups[origin] > 0, groups[origin], self._hashes[origin])[rows]
        return Selection(
            self._rows,
            {role: self._of(role, self._hashes) for role in ROLES},
            np.unique(alike, return_inverse=True)[1].astype(np.int64),
            left_out,
            warnings,
        )

    def _of(self, role: str, values: dict[str, NDArray[Any]]) -> NDArray[Any]:
        origin, rows = self._rows[role]
        return values[origin][rows]

    def _hold_out(self, seed: int) -> Rows:
        """Makes the splits that the source lacks, and returns each training row's group."""
        decoded, settings, order = self._decoded, self._settings, self._rows["train"][1]
        missing = [role for role in ROLES if role not in self._rows]
        test = validation = 0.0
        if "test" in missing:
            test = settings.test_share or splits.default_test_share(len(order))
        if "validation" in missing:
            usual = splits.default_validation_share((1 - test) * len(order))
            validation = (1 - test) * (settings.validation_share or usual)
        pool = splits.Pool(
            np.maximum(self._labels["train"], 0),
            self._small["train"],
            self._hashes["train"],
            decoded.keys["train"],
            decoded.ties["train"],
        )
        sides, groups = splits.assign(pool, test, validation, seed)
        for role in "train", *missing:
            self._rows[role] = "train", order[sides[order] == ROLES.index(role)]
            if not len(self._rows[role][1]):
                raise self._too_few(role, len(np.unique(groups)))
        return groups

    def _too_few(self, role: str, groups: int) -> BadInput:
        images = f"{len(self._labels['train']):,} images of {len(self._decoded.classes)} classes"
        if groups == len(self._labels["train"]):
            return BadInput(
                f"{images} are too few to hold some out for {role}. "
                "Each class needs three, and should have dozens."
            )
        column = self._settings.group_column
        kind = "copies or frames" if column is None else "data.group_column"
        return BadInput(
            f"{images} are only {groups:,} groups of {kind}, too few to hold some out for {role}. "
            f"Each class needs three groups; or give separately taken images as data.{role}."
        )

    def _leave_out_copies(self) -> tuple[int, list[str]]:
        """Drops the test images that repeat others. Returns their number, and any warnings."""
        seen = np.concatenate([self._of(role, self._hashes) for role in ("train", "validation")])
        copies = np.isin(self._of("test", self._hashes), seen) | self._tied_across()
        copies |= self._near_copies(*self._rows["test"], of=("train", "validation"))
        origin, rows = self._rows["validation"]
        leaks = np.isin(self._hashes[origin][rows[:_CHECKED]], self._of("train", self._hashes))
        if origin == "validation":  # near-duplicates were kept out of one that was held out
            leaks |= self._near_copies(origin, rows[:_CHECKED], of=("train",))

        origin, rows = self._rows["test"]
        examples = ", ".join(self._decoded.named(origin, np.sort(rows[copies])[:3]))
        if copies.all():
            raise BadInput(
                f"All {len(rows):,} test images repeat training or validation images (such as "
                f"{examples}), so they cannot measure accuracy. Give separately taken images as "
                "data.test, or none, to have some held out."
            )
        self._rows["test"] = origin, rows[~copies]
        warnings = []
        if copies.any():
            warnings.append(
                "Test images that repeat training or validation images are left out of the "
                f"accuracy: {copies.sum():,} of {len(rows):,}, such as {examples}."
            )
        if leaks.mean() > _LEAKY_SHARE:
            warnings.append(
                f"{leaks.mean():.0%} of the validation images repeat training images, so "
                "validation accuracy will read too high. Test accuracy is not affected."
            )
        return int(copies.sum()), warnings

    def _near_copies(self, origin: str, rows: Rows, of: tuple[str, ...]) -> NDArray[np.bool_]:
        """Which of the rows nearly repeat an image of their class in the roles `of`."""
        images = {name: split.images for name, split in self._decoded.splits.items()}
        labels = {role: self._of(role, self._labels) for role in of}
        copies = np.zeros(len(rows), bool)
        for label, asked in enumerate(
            rows_by_class(self._labels[origin][rows], len(self._decoded.classes))
        ):
            known = [
                (self._rows[role][0], self._rows[role][1][labels[role] == label]) for role in of
            ]
            small = np.concatenate([self._small[name][chosen] for name, chosen in known])
            if not (len(asked) and len(small)):
                continue
            nearest = ClassIndex(small).originals(self._small[origin][rows[asked]])
            if len(suspects := asked[nearest >= 0]):
                members = [(name, row) for name, chosen in known for row in chosen.tolist()]
                matched = [members[at] for at in nearest[nearest >= 0]]
                copies[suspects] = agree_in_detail(
                    images[origin][rows[suspects]],
                    np.array([images[name][row] for name, row in matched]),
                    np.array([images[name][row] for name, row in members[:_USUAL]]),
                )
        return copies

    def _tied_across(self) -> NDArray[np.bool_]:
        """Which test images the source's own splits part from their group or their original."""
        kin = self._decoded.kin
        seen = np.concatenate([self._of(role, kin) for role in ("train", "validation")])
        return np.isin(self._of("test", kin), seen[seen > 0])
