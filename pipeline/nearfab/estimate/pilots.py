"""Corrects the size of a large design by short trainings of smaller ones, called pilots.

Untrained features make some tasks look harder than they are. Each quadrupling of a network gains
about half as much as the one before, so two pilots tell what the next would be worth.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from nearfab.core.recipe import Recipe
from nearfab.estimate.budget import Candidate
from nearfab.estimate.rule import Array

Pilot = Callable[[Recipe], Array]
"""Trains a recipe briefly, and tells which validation images it then gets right."""

LEAST_VALIDATION = 500
"""Fewer images cannot show that a gain is small."""
_LEAST_MACS = 1_500_000
"""A smaller design trains in little more time than its pilots."""
_SMALL_GAIN = 0.004
"""From one pilot to the next. The quadrupling after that would gain about 0.2 point."""


def corrected(
    chosen: Candidate, cheapest: Callable[[float], Candidate | None], pilot: Pilot
) -> Candidate:
    """`chosen`, or a smaller design that should do as well. `cheapest` takes a capacity."""
    trained = cache(pilot)
    pilots: dict[int, float] = {}
    while chosen.network.macs >= _LEAST_MACS:
        quarter, sixteenth = (cheapest(chosen.capacity / by) for by in (4, 16))
        if not (quarter and sixteenth and sixteenth.capacity < quarter.capacity < chosen.capacity):
            break
        before, after = trained(sixteenth.recipe), trained(quarter.recipe)
        pilots |= {sixteenth.network.macs: before.mean(), quarter.network.macs: after.mean()}
        noise = math.sqrt((before != after).sum() + 1) / len(after)
        if after.mean() - before.mean() + noise > _SMALL_GAIN:
            break
        reason = "about the size past which short trainings show little more to gain"
        chosen = replace(quarter, reason=reason)
    return replace(chosen, pilots=tuple(sorted((macs, float(a)) for macs, a in pilots.items())))
