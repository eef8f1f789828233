"""How the architecture is chosen, and the budget that it must keep."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nearfab.core.settings.section import Section


class EstimateSettings(Section):
    strategy: Literal["scaled", "paper"] = "scaled"
    """Scale the network to the task and the budget, or follow Ferreira et al. (2018) as written."""
    pretrained: str = Field("auto", min_length=1)
    """A backbone to start from: a Hugging Face name, a folder, "off", or "auto" where it helps."""
    frames_per_second: PositiveFloat | None = None
    """Design the most accurate network that the planner expects to reach this rate."""
    max_weights: PositiveInt | None = None
    """Design the most accurate network with at most this many weights."""
    max_macs: PositiveInt | None = None
    """Design the most accurate network with at most this many multiply-accumulates an image."""
    candidate: PositiveInt = 1
    """Which of the ranked candidates to train. The report lists them."""
    weight_bits: int = Field(5, ge=2, le=8)
    """The width of weights that the budget must hold. 8 leaves quantize the most room."""
