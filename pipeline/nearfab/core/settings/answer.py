"""When an answer counts as sure."""

from pathlib import Path

from pydantic import Field

from nearfab.core.settings.section import Section


class AnswerSettings(Section):
    keep: float = Field(default=0.95, ge=0.5, le=1)
    """The share of right answers that must stay sure. A lower one turns more strangers away."""
    unknown: Path | None = None
    """A folder of images that are none of the classes, for training and the thresholds."""
