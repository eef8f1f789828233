"""A run's report.json, for Python callers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nearfab.report.figures import scored_stage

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
        stage = scored_stage(self.report)
        return self.report["stages"][stage]["accuracy"] if stage else None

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
