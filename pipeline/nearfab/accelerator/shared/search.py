"""Chooses the size of the array."""

from __future__ import annotations

import math

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.shared.plan import ArraySize, SharedPlan
from nearfab.accelerator.shared.sizing import Sizing
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.integer import IntegerNetwork

ARRAYS = ((2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16), (16, 32))
"""Lanes and units."""
_WORTH_DOUBLING = 1.15
"""An array of twice the size takes far longer to route, so it must be this much faster."""
_MOST_UNASKED = 128
"""A larger array's wires crowd an ECP5: it routes very slowly, and to a slower clock."""


def find_plan(
    model: IntegerNetwork, limits: Limits, rate: float | None, latency: bool
) -> SharedPlan:
    """The smallest engine that reaches `rate`; or else, or without one, the fastest that fits."""
    sizing, best, obstacle = Sizing(model, limits), None, None
    wanted = [array for array in ARRAYS if rate or math.prod(array) <= _MOST_UNASKED]
    arrays = [array for array in wanted if not sizing.shortage(*array)] or wanted[:1]
    for lanes, units in arrays if rate else arrays[::-1]:
        ideal = sizing.least_cycles(lanes, units)
        if best and not rate and ideal > best.cycles(latency) * _WORTH_DOUBLING:
            break
        try:
            plan = sizing.plan(lanes, units)
        except DoesNotFit as error:
            obstacle = error if rate else obstacle or error  # The largest engine's.
            continue
        if rate and plan.frames_per_second >= rate:
            return plan
        if best is None or plan.cycles(latency) < best.cycles(latency) * (
            1 if rate else _WORTH_DOUBLING
        ):
            best = plan
        elif not rate:
            break
    if best is None:
        assert obstacle
        raise obstacle
    return best


def lay_out(model: IntegerNetwork, limits: Limits, array: ArraySize) -> SharedPlan:
    if (array.lanes, array.units) not in ARRAYS:
        sizes = ", ".join(f"{lanes} x {units}" for lanes, units in ARRAYS)
        raise BadInput(f"The array's lanes and units can be {sizes}.")
    return Sizing(model, limits).plan(array.lanes, array.units)


def most_multipliers(limits: Limits) -> int:
    """A bound for any network: 60 LUTs would be cheap for a multiplier."""
    most = 2 * limits.chip.dsps + limits.luts / 60
    return max(lanes * units for lanes, units in ARRAYS if lanes * units <= max(most, 8))
