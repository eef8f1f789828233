"""Gathers what the stages recorded, and fills in the templates."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.peripherals import WIRING_FILE
from nearfab.data import LoadedDataset
from nearfab.report import curves, figures
from nearfab.report.layers import layer_rows
from nearfab.report.mistakes import find_mistakes


def write_report(folder: Path) -> Path:
    page, draft = folder / "report.html", folder / ".report.html.partial"
    try:
        # A path that is not valid Unicode may stand in a message or a setting.
        draft.write_text(render(folder), encoding="utf-8", errors="replace")
        return draft.replace(page)
    finally:
        draft.unlink(missing_ok=True)


def render(folder: Path) -> str:
    report = json.loads((folder / "report.json").read_bytes())
    stages, private = report["stages"], folder / ".nearfab"
    recorded = private / "detail.json"
    detail = json.loads(recorded.read_bytes()) if recorded.exists() else {}
    scored = figures.scored_stage(report)
    mistakes = None
    if scored and "predictions" in detail.get(scored, {}) and (private / "dataset").exists():
        dataset = LoadedDataset.load(private / "dataset")
        mistakes = find_mistakes(dataset, detail[scored]["predictions"])
    bitstream = folder / "bitstream"
    is_wired = stages.get("bitstream", {}).get("passed") and (bitstream / WIRING_FILE).exists()
    noted = [report, report.get("data", {}), *stages.values()]
    return (
        environment()
        .get_template("page.html")
        .render(
            report,
            name=folder.absolute().name,
            detail=detail,
            scored=scored,
            failed=next((name for name, stage in stages.items() if not stage["passed"]), None),
            warnings=list(dict.fromkeys(w for each in noted for w in each.get("warnings", ()))),
            layers=layer_rows(folder, report, detail),
            mistakes=mistakes,
            wiring=is_wired and json.loads((bitstream / WIRING_FILE).read_bytes()),
            built=is_wired and DeviceInfo.load(bitstream / DEVICE_FILE),
            curves=curves,
            figures=figures,
            uneven=figures.has_uneven_classes(report),
        )
    )


@cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.PackageLoader("nearfab.report"),
        autoescape=True,
        # Any stage may be missing, or may have failed before it recorded a figure.
        undefined=jinja2.ChainableUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters |= {
        "whole": _or_blank(lambda value: f"{value:,.0f}"),
        "percent": _or_blank(lambda value, places=2: f"{value:.{places}%}"),
        "rate": _or_blank(figures.significant),
        "duration": _or_blank(_duration),
    }
    return made


def _or_blank(show: Callable[..., str]) -> Callable[..., str]:
    def shown(value: Any, *options: Any) -> str:
        return show(value, *options) if isinstance(value, int | float) else ""

    return shown


def _duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
