"""What every accelerator answers: what a network costs on a chip, and what Verilog it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from amaranth.back import verilog
from amaranth.lib import wiring

from nearfab.core.chip import Chip
from nearfab.core.integer import IntegerNetwork
from nearfab.core.network import INPUT
from nearfab.core.ports import CORE_MODULE, CORE_PORTS, CORE_VERILOG, CorePorts


@dataclass(frozen=True)
class LayerPlan:
    name: str
    cycles: int
    """Busy cycles a frame. 0 for a layer that keeps up with whatever it is given."""
    macs: int
    """Those that are really computed: outputs that no later layer reads are skipped."""
    multipliers: int
    luts: int = 0
    dsps: int = 0
    brams: int = 0
    zeros_are_free: bool = False
    """Each multiplier only ever sees one weight, so it vanishes when that weight is zero."""
    folding: dict[str, Any] = field(default_factory=dict)
    """What runs side by side, in the accelerator's own terms."""
    spent: dict[str, int] = field(default_factory=dict)
    """On the shared engine: `cycles`, by what the multipliers do in them or wait for."""


@dataclass(frozen=True, eq=False)
class Plan(ABC):
    """All figures are predictions for the core, with the memories that feed it."""

    style: ClassVar[Literal["streaming", "systolic", "shared"]]

    model: IntegerNetwork
    chip: Chip
    layers: Sequence[LayerPlan]
    interval_cycles: int
    multipliers: int
    luts: int
    dsps: int
    brams: int
    reason: str = field(default="", kw_only=True)
    """Why it has its style, as a sentence."""

    @property
    @abstractmethod
    def latency_cycles(self) -> int:
        """From the first pixel of a frame that has the core to itself, to its last logit."""

    @abstractmethod
    def core(self) -> wiring.Component:
        """The gateware, with the ports that `core.ports` describes."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Writes the choices that `firmware.plan` can ask for again."""

    def cycles(self, latency: bool) -> int:
        """What a goal makes least: the latency, or else the interval."""
        return self.latency_cycles if latency else self.interval_cycles

    @property
    def frames_per_second(self) -> float:
        return self.chip.clock_mhz * 1e6 / self.interval_cycles

    @property
    def multipliers_busy(self) -> float:
        macs = sum(layer.macs for layer in self.layers)
        return macs / (max(self.multipliers, 1) * self.interval_cycles)

    @property
    def ports(self) -> CorePorts:
        network, logits = self.model.network, self.model.logits
        return CorePorts(
            shape=network.input_shape,
            sample_bytes=math.ceil(self.model.grids[INPUT].span.bits / 8),
            classes=network.classes,
            logit_bytes=math.ceil(logits.span.signed_bits / 8),
            logit_exponent=logits.exponent,
        )

    def verilog(self) -> str:
        return verilog.convert(self.core(), name=CORE_MODULE, emit_src=False)

    def write(self, folder: Path) -> None:
        """Puts the Verilog in `folder`, with the description of its ports."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CORE_VERILOG).write_text(self.verilog())
        (folder / CORE_PORTS).write_text(self.ports.model_dump_json(indent=2, exclude_none=True))
