"""report.json, put together from the stages' records."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nearfab.core.errors import BadInput
from nearfab.report.result import PAGE, REPORT, Result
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
from nearfab.runner.stage import Pipeline, Stage


def existing(out: Path) -> RunFolder:
    folder = RunFolder(out)
    if not folder.read(OPTIONS):
        raise BadInput(f"{out} holds no run. Make one with `nearfab run`, or name it with --out.")
    return folder


def verdict(stage: Stage, figures: dict[str, Any]) -> str:
    """One line for a stage that passed."""
    parts = [] if stage.prepares else ["passed"]
    if figures.get("accuracy") is not None:
        parts.append(f"{figures['accuracy']:.2%} of {figures['images']:,} test images")
    if "mismatches" in figures:
        parts.append(f"{figures['mismatches']} mismatches")
    return f"{stage.name}: " + "; ".join(filter(None, [", ".join(parts), figures["summary"]]))


def write_report(folder: RunFolder, pipeline: Pipeline, page: bool = True) -> Result:
    """The page is slow to draw, so it is drawn only when asked for, but never left out of date."""
    position = pipeline.position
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
        if record.stage in pipeline.names or not record.figures["passed"]:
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
        from nearfab.report.page import write_report as draw_page

        folder.write("detail.json", {record.stage: record.detail for record in records})
        draw_page(folder.root)
    return Result(folder.root, report)
