"""report.json, put together from the stages' records, and the same for Python callers."""

import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from nearfab.core.errors import BadInput
from nearfab.runner.folder import (
    FAILURE,
    FORMAT,
    OPTIONS,
    Record,
    RunFolder,
    holds,
    write_atomically,
)
from nearfab.runner.options import RememberedOptions
from nearfab.runner.overrides import flattened
from nearfab.stages.pipeline import STAGE_NAMES, position

REPORT, PAGE = "report.json", "report.html"


@dataclass(frozen=True)
class Result:
    folder: Path
    report: dict[str, Any]
    """The content of report.json."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(folder, json.loads((folder / REPORT).read_bytes()))

    @property
    def accuracy(self) -> float | None:
        """On the whole test split, of the model that is nearest to the hardware."""
        stages = self.report["stages"]
        found = (stages.get(name, {}).get("accuracy") for name in ("quantize", "freeze", "train"))
        return next((accuracy for accuracy in found if accuracy is not None), None)

    @property
    def frames_per_second(self) -> float | None:
        """The core's rate. The link's is `report["device"]["link_frames_per_second"]`."""
        return self.report.get("firmware", {}).get("frames_per_second")

    @property
    def bitstream(self) -> Path | None:
        paths = (self.folder / "bitstream" / f"top.{suffix}" for suffix in ("bin", "bit", "fs"))
        return next((path for path in paths if path.exists()), None)

    @property
    def page(self) -> Path:
        return self.folder / PAGE

    def __repr__(self) -> str:
        return f"Result({str(self.folder)!r}, stages={list(self.report['stages'])})"


def existing(out: Path) -> RunFolder:
    folder = RunFolder(out)
    if not folder.read(OPTIONS):
        raise BadInput(f"{out} holds no run. Make one with `nearfab run`, or name it with --out.")
    return folder


def verdict(stage: str, figures: dict[str, Any]) -> str:
    """One line for a stage that passed."""
    parts = ["passed"] if stage in STAGE_NAMES else []
    if figures.get("accuracy") is not None:
        parts.append(f"{figures['accuracy']:.2%} of {figures['images']:,} test images")
    if "mismatches" in figures:
        parts.append(f"{figures['mismatches']} mismatches")
    return f"{stage}: " + "; ".join(filter(None, [", ".join(parts), figures["summary"]]))


def write_report(folder: RunFolder, page: bool = True) -> Result:
    """The page is slow to draw, so it is drawn only when asked for, but never left out of date."""
    records = sorted(folder.records(), key=lambda record: position(record.stage))
    if failed := folder.read(FAILURE):
        failure = Record(**failed)
        last = position(failure.stage)
        records = [r for r in records if position(r.stage) < max(last, 0)] + [failure]
    remembered = RememberedOptions.of(folder)
    settings = flattened(remembered.tree)
    report: dict[str, Any] = {
        "format": FORMAT,
        "passed": not failed,
        "warnings": remembered.warnings,
        "run": {"version": version("nearfab"), "settings": settings},
        "stages": {},
    }
    for record in records:
        if record.stage in STAGE_NAMES or not record.figures["passed"]:
            report["stages"][record.stage] = record.figures
        else:
            report["run"][record.stage] = record.figures
        for name, entries in record.sections.items():
            report[name] = report.get(name, {}) | entries

    text = json.dumps(report, indent=2) + "\n"
    if not holds(folder.root / REPORT, text):
        (folder.root / PAGE).unlink(missing_ok=True)
        write_atomically(folder.root / REPORT, text)
    if page and not (folder.root / PAGE).exists():
        from nearfab.report import write_report as draw_page

        folder.write("detail.json", {record.stage: record.detail for record in records})
        draw_page(folder.root)
    return Result(folder.root, report)
