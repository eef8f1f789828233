"""What the run folder keeps of one execution of a stage."""

from functools import cache
from importlib import metadata
from typing import Any

from pydantic import BaseModel

PRIVATE = ".nearfab"
UNSIGNED_VERSION = "0.2.0"
"""The last version that did not sign its records."""


@cache
def version(distribution: str = "nearfab") -> str:
    return metadata.version(distribution)


class Record(BaseModel):
    stage: str
    key: str = ""
    gate_key: str = ""
    """Stands for the gate's own settings, as they were when it last judged these files."""
    made_with: dict[str, str] = {}
    """The versions of nearfab and of the stage's tools."""
    files: dict[str, tuple[str, str]] = {}
    """The digest and the stamp of each file, by its path in the run folder."""
    observed: str | None = None
    """The output that was tried on real hardware."""
    figures: dict[str, Any] = {}
    sections: dict[str, dict[str, Any]] = {}
    detail: dict[str, Any] = {}

    @property
    def outputs(self) -> set[str]:
        """The files and folders directly in the run folder, or in its private one."""
        return {"/".join(name.split("/")[: 1 + name.startswith(PRIVATE)]) for name in self.files}

    @property
    def made_by(self) -> str:
        return self.made_with.get("nearfab", UNSIGNED_VERSION)

    @property
    def is_inherited(self) -> bool:
        """Whether another version of nearfab made it, so that this one cannot make it again."""
        return self.made_with.get("nearfab") != version()
