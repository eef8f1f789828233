"""The board and the goals, and what a network costs against them."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from nearfab.accelerator.plan import Plan
from nearfab.accelerator.planner import find_plan, wants_narrow_weights
from nearfab.accelerator.sketch import sketch
from nearfab.core.chip import Chip
from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import lower
from nearfab.core.network import Network
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.quantize.channels import with_layers
from nearfab.quantize.widths import Widths, by_layer, mean_weight_bits

_SLOW_TO_PLAN_CONVS, _SLOW_TO_PLAN_WEIGHTS = 8, 80_000


def is_slow_to_plan(network: Network) -> bool:
    return len(network.convs) > _SLOW_TO_PLAN_CONVS or network.weight_count > _SLOW_TO_PLAN_WEIGHTS


@dataclass(frozen=True)
class Cost:
    weight_bytes: int
    plan: Plan | None
    """The fastest. None if the network does not fit, or if there is no board to plan for."""
    for_latency: bool = False

    @property
    def rate(self) -> float:
        return self.plan.frames_per_second if self.plan else 0.0

    @property
    def speed(self) -> float:
        """What the planner was asked to make best. Higher is better."""
        if self.plan and self.for_latency:
            return self.plan.chip.clock_mhz * 1e6 / self.plan.latency_cycles
        return self.rate

    @property
    def is_shared(self) -> bool:
        return self.plan is not None and self.plan.style == "shared"

    def __str__(self) -> str:
        size = f"{self.weight_bytes:,} bytes of weights"
        if self.plan and self.for_latency:
            return f"about {1e3 / self.speed:.3g} ms a frame with {size}"
        return f"about {self.rate:,.0f} frames/s with {size}" if self.plan else size


@dataclass(frozen=True)
class Target:
    chip: Chip | None = None
    """None where a vendor's tools will do the folding."""
    limits: FirmwareSettings | None = None
    """With no rate in it: plans are always the fastest."""
    frames_per_second: float = 0.0
    weight_bytes: float = math.inf

    @property
    def narrow(self) -> bool:
        return self.chip is not None and wants_narrow_weights(self.chip)

    def cost(self, network: Network) -> Cost:
        """Of a quantized network."""
        return self._planned(network, lower(network).weight_bytes)

    def forecast(self, network: Network, widths: Widths) -> Cost:
        """Of a float network, once it has these widths. Its zeros are taken into account."""
        size = math.ceil(round(mean_weight_bits(network, widths) * network.weight_count) / 8)
        if not self.chip:
            return Cost(size, None)
        sketched = sketch(network, by_layer(widths, "weight"), by_layer(widths, "activation"))
        sparse = [
            replace(typical, weights=typical.weights * (real.weights != 0))
            for typical, real in zip(sketched.convs, network.convs, strict=True)
        ]
        return self._planned(with_layers(sketched, sparse), size)

    def missed(self, cost: Cost) -> str:
        """The goals that `cost` misses, in words. Empty if there is none."""
        misses = []
        if self.chip and not cost.plan:
            misses.append("a fit on the board")
        elif self.chip and cost.rate < self.frames_per_second:
            misses.append(f"{self.frames_per_second:,.0f} frames/s")
        if cost.weight_bytes > self.weight_bytes:
            misses.append(f"{self.weight_bytes:,.0f} bytes of weights")
        return " and ".join(misses)

    def _planned(self, network: Network, weight_bytes: int) -> Cost:
        plan = None
        if self.chip:
            with suppress(DoesNotFit):
                plan = find_plan(network, self.chip, self.limits)
        return Cost(weight_bytes, plan, self.limits is not None and self.limits.goal == "latency")
