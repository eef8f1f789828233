"""What the planner aims for."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nearfab.core.settings.section import Section


class FirmwareSettings(Section):
    style: Literal["auto", "streaming", "shared", "systolic"] = "auto"
    """An engine for each layer, one for all in turn, or one row of DSPs for dense layers alone.
    "auto" takes what serves the goal."""
    goal: Literal["rate", "latency"] = "rate"
    """What to make best: the frames a second, or the time that one frame alone takes."""
    frames_per_second: PositiveFloat | None = None
    """Build the smallest design that reaches this rate, instead of the fastest that fits."""
    max_multipliers: PositiveInt | None = None
    """Use at most this many multipliers, in DSPs and logic together."""
    logic_share: float | None = Field(None, gt=0, le=1)
    """The share of the chip's logic that the design may fill. The default depends on the chip."""
    plan: Path | None = None
    """A plan.toml to build as it stands, instead of searching for one."""
    c_images: PositiveInt | None = None
    """Test images that C simulation checks. The default is 1,000, or fewer for a large network."""
    rtl_images: PositiveInt | None = None
    """Test images that RTL simulation checks. The default is 256, or fewer for a large network."""
