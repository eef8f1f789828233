"""explore.json, and explore.html with its front of accuracy against frames/s."""

import json
import math
from pathlib import Path
from typing import Any

from nearfab.core.atomic import write_atomically
from nearfab.report.chart import Axis, axis, percent
from nearfab.report.figures import significant
from nearfab.report.page import environment

SWEEP_REPORT, SWEEP_PAGE = "explore.json", "explore.html"
_MOST_TICKS = 7


def write_sweep(folder: Path, sweep: dict[str, Any]) -> None:
    write_atomically(folder / SWEEP_REPORT, json.dumps(sweep, indent=2) + "\n")
    # A path that is not valid Unicode may stand in a message.
    page = render(folder, sweep).encode(errors="replace").decode()
    write_atomically(folder / SWEEP_PAGE, page)


def render(folder: Path, sweep: dict[str, Any]) -> str:
    trials = sweep["trials"]
    x = _log_axis([trial["frames_per_second"] for trial in trials] or [1])
    y = axis([trial["validation_accuracy"] for trial in trials], label=percent, step=0.001)
    points = [
        trial
        | {
            "x": x.at(math.log10(trial["frames_per_second"])),
            "y": y.at(trial["validation_accuracy"]),
        }
        for trial in trials
    ]
    return (
        environment()
        .get_template("explore.html")
        .render(
            sweep,
            name=folder.name,
            x=x,
            y=y,
            trials=points,
            boards=sorted({trial["board"] for trial in trials}),
            has_report=lambda entry: (folder / entry.get("folder", "") / "report.html").is_file(),
        )
    )


def _log_axis(values: list[float]) -> Axis:
    """Its scale is the logarithm of the values, and its ticks are at 1, 2 and 5."""
    least, most = min(values) / 1.01, max(values) * 1.01
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    for steps in ((1, 2, 5), (1,)):
        ticks = [step * 10.0**power for power in powers for step in steps]
        low, high = max(t for t in ticks if t <= least), min(t for t in ticks if t >= most)
        ticks = [tick for tick in ticks if low <= tick <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    labelled = [(math.log10(tick), significant(tick)) for tick in ticks]
    return Axis(math.log10(low), math.log10(high), labelled)
