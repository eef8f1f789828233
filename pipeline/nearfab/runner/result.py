"""report.json, put together from the stages' records."""

import json
from pathlib import Path
from typing import Any

from nearfab.core.atomic import holds, write_atomically
from nearfab.core.errors import BadInput
from nearfab.report.figures import add_derived_figures, shown_accuracy
from nearfab.report.result import PAGE, REPORT, Result
from nearfab.runner import upgrade
from nearfab.runner.deployed import holder, observations
from nearfab.runner.folder import FAILURE, FORMAT, OPTIONS, RunFolder
from nearfab.runner.options import RememberedOptions
from nearfab.runner.overrides import flattened
from nearfab.runner.record import Record, version
from nearfab.runner.stage import Pipeline, Stage


def existing(out: Path) -> RunFolder:
    folder = RunFolder(out)
    if not folder.read(OPTIONS):
        raise BadInput(f"{out} holds no run. Make one with `nearfab run`, or name it with --out.")
    return folder


def verdict(stage: Stage, figures: dict[str, Any]) -> str:
    """One line for a stage that passed."""
    parts = [] if stage.prepares else ["passed"]
    if (accuracy := shown_accuracy(figures)) is not None:
        parts.append(f"{accuracy:.2%} of {figures['images']:,} test images")
    if figures.get("uneven_classes") and accuracy is not None:
        parts.append(f"{figures['balanced_accuracy']:.2%} balanced")
    if "mismatches" in figures:
        parts.append(f"{figures['mismatches']} mismatches")
    return f"{stage.name}: " + "; ".join(filter(None, [", ".join(parts), figures["summary"]]))


def standing_warnings(folder: RunFolder, pipeline: Pipeline) -> list[str]:
    """What holds of the folder's results, whichever command made them."""
    warnings = upgrade.notices(folder, pipeline)
    for name in RememberedOptions.of(folder).unjudged:
        warnings.append(
            f"The settings of {name}'s gate have changed; `nearfab {name}` applies them."
        )
    for record in observations(folder):
        assert record.observed
        if holder(folder, record.observed) is not folder:
            warnings.append(
                f"The {record.stage} in this report is of the last {record.observed} that passed, "
                "which the run has since moved on from."
            )
        if not record.figures["passed"]:
            warnings.append(
                f"{record.stage} failed on a real board. That stands until another test with "
                f"--port, or a new {record.observed}."
            )
    return warnings


def write_report(folder: RunFolder, pipeline: Pipeline, page: bool = True) -> Result:
    """The page is slow to draw, so it is drawn only when asked for, but never left out of date."""
    remembered, records = RememberedOptions.of(folder), _reported(folder, pipeline)
    report: dict[str, Any] = {
        "format": FORMAT,
        "passed": all(record.figures["passed"] for record in records),
        "warnings": remembered.warnings + standing_warnings(folder, pipeline),
        "run": {"version": version(), "settings": flattened(remembered.tree)},
        "stages": {},
    }
    for record in records:
        figures = record.figures
        if record.is_inherited and figures["passed"]:
            figures = figures | {"made_by": record.made_by}
        is_listed = record.stage in pipeline.names or not figures["passed"]
        report["stages" if is_listed else "run"][record.stage] = figures
        for name, entries in record.sections.items():
            report[name] = report.get(name, {}) | entries
    add_derived_figures(report)

    text = json.dumps(report, indent=2) + "\n"
    if not holds(folder.root / REPORT, text):
        (folder.root / PAGE).unlink(missing_ok=True)
        write_atomically(folder.root / REPORT, text)
    if page and not (folder.root / PAGE).exists():
        from nearfab.report.page import write_report as draw_page

        folder.write("detail.json", {record.stage: record.detail for record in records})
        draw_page(folder.root)
    return Result(folder.root, report)


def _reported(folder: RunFolder, pipeline: Pipeline) -> list[Record]:
    """The results up to the last command's failure. A real board's outranks any other."""
    records = folder.records()
    if failed := folder.read(FAILURE):
        failure = Record(**failed)
        last = max(pipeline.position(failure.stage), 0)
        records = [r for r in records if pipeline.position(r.stage) < last] + [failure]
    by_stage = {record.stage: record for record in records}
    for real in observations(folder):
        other = by_stage.get(real.stage)
        if other and not other.figures["passed"] and other.figures != real.figures:
            real.figures["warnings"] = [f"A later attempt failed: {other.figures['message']}"]
        by_stage[real.stage] = real
    return pipeline.in_order(by_stage.values())
