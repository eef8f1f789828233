"""The clocks that a board can run a design at."""

import math

from nearfab.toolchain.families.base import Family, Pll


def clock_limit(family: Family, asked_mhz: float | None) -> float:
    return min(family.part.max_clock_mhz, asked_mhz or math.inf)


def clocks(family: Family, limit_mhz: float) -> list[Pll]:
    """One PLL setting for each rate up to the limit, slowest first."""
    found: dict[float, Pll] = {}
    for pll in family.plls():
        if pll.mhz <= limit_mhz:
            found.setdefault(round(pll.mhz, 6), pll)
    return [found[mhz] for mhz in sorted(found)]
