"""The one cost model. The estimator, the quantizer and the compiler all ask it."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.plan import Plan
from nearfab.accelerator.shared import search as shared
from nearfab.accelerator.shared.plan import SharedPlanFile
from nearfab.accelerator.streaming import search as streaming
from nearfab.accelerator.streaming.layout import PlanFile, lay_out
from nearfab.accelerator.systolic import search as systolic
from nearfab.core.chip import Chip
from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import lower
from nearfab.core.network import Conv, Network
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.core.settings.section import read_toml
from nearfab.toolchain.families import fabric_of

_TITLES = {
    "streaming": "A streaming core",
    "systolic": "A systolic array",
    "shared": "A shared engine",
}
_WAY_OUT = "Use fewer or narrower weights, smaller images or a larger board."


def find_plan(network: Network, chip: Chip, goal: FirmwareSettings | None = None) -> Plan:
    """The plan that serves the goal best, or the smallest that reaches its frame rate."""
    goal = goal or FirmwareSettings()
    if goal.plan is not None:
        return _stored_plan(network, chip, goal.plan)
    model, rate = lower(network), goal.frames_per_second
    latency = goal.goal == "latency" and not rate
    limits = Limits(chip, goal.logic_share or fabric_of(chip).logic_share, goal.max_multipliers)
    cycles = partial(Plan.cycles, latency=latency)
    plans: list[Plan] = []
    obstacles: dict[str, str] = {}
    for style, search in (("streaming", streaming), ("systolic", systolic), ("shared", shared)):
        if goal.style not in ("auto", style):
            continue
        if plans and rate and plans[-1].frames_per_second >= rate:
            reason = (
                f"{_TITLES[plans[-1].style]} reaches the rate, and needs no memory beside the chip."
            )
            return replace(plans[-1], reason=reason)
        if (
            style == "shared"
            and plans
            and min(map(cycles, plans)) <= network.macs / shared.most_multipliers(limits)
        ):
            return replace(
                min(plans, key=cycles), reason="No shared engine that fits could be as fast."
            )
        try:
            plans.append(search.find_plan(model, limits, rate, latency))
        except DoesNotFit as error:
            # Few networks suit a systolic array, so it is mentioned only if it was asked for.
            if style != "systolic" or goal.style == style:
                obstacles[style] = str(error)
    if not plans:
        why = " ".join(f"{_TITLES[style]}: {obstacle}." for style, obstacle in obstacles.items())
        raise DoesNotFit(f"The network does not fit. {why} {_WAY_OUT}")
    best = min(plans, key=cycles)
    if rate and best.frames_per_second < rate:
        raise DoesNotFit(
            f"The fastest design that fits reaches about {best.frames_per_second:,.0f} frames/s, "
            f"not {rate:,.0f}: ask for that, or use a smaller network, narrower weights or a "
            "larger board."
        )
    reasons = [f"{_TITLES[style]} does not fit. {why}." for style, why in obstacles.items()]
    reasons += [
        f"{_TITLES[other.style]} would take {cycles(other) / cycles(best):.2f} times as long."
        for other in plans
        if other is not best
    ]
    return replace(best, reason=reasons[0] if reasons else "firmware.style asks for it.")


def _stored_plan(network: Network, chip: Chip, path: Path) -> Plan:
    values, limits = read_toml(path), Limits(chip)
    plan: Plan
    try:
        if "array" in values:
            plan = shared.lay_out(
                lower(network), limits, SharedPlanFile.parse(values, str(path)).array
            )
        elif "systolic" in values:
            length = systolic.SystolicPlanFile.parse(values, str(path)).systolic
            plan = systolic.lay_out(lower(network), limits, length)
        else:
            plan = lay_out(network, chip, PlanFile.parse(values, str(path)).layers)
            limits.require(plan.luts, plan.brams, plan.multipliers)
    except DoesNotFit as error:
        raise DoesNotFit(f"The plan in {path} does not fit. {error}.") from None
    return replace(plan, reason="firmware.plan asks for it.")


def most_weight_bits(chip: Chip) -> int:
    """A bound far beyond any plan, for a first cut: all memory and all logic full of weights."""
    return chip.brams * math.prod(fabric_of(chip).bram_shapes[0]) + 4 * chip.luts


def most_macs_per_second(chip: Chip) -> float:
    """A bound far beyond any plan, for a first cut: 16 LUTs for a multiplier."""
    return (2 * chip.dsps + chip.luts / 16) * chip.clock_mhz * 1e6


def wants_narrow_weights(chip: Chip) -> bool:
    """Weights share a wide DSP only if they keep off their most negative value."""
    return not fabric_of(chip).dual_multiplier


def trend(network: Network, conv: Conv, weight_bits: int, value_bits: int) -> tuple[float, float]:
    """How a conv's logic and memory grow with its widths, on arbitrary scales.

    Plans move in jumps. This is smooth, so it can order changes for `find_plan` to judge.
    """
    # A multiplier in logic takes its weight two bits at a time.
    rows = 0.75 * math.ceil(weight_bits / 2) + 0.25 * weight_bits / 2
    _, columns, channels = network.shapes[conv.inputs[0]]
    buffered = conv.window.kernel[0] * columns * channels
    return (
        network.layer_macs(conv) * rows * (2 * value_bits + 5),
        conv.weights.size * weight_bits + buffered * value_bits,
    )
