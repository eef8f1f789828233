"""The baud rate that goes with each clock."""

import math
from dataclasses import dataclass

from nearfab.board.protocol import baud_step
from nearfab.core.errors import BadInput
from nearfab.core.settings.device import DeviceSettings
from nearfab.toolchain.clocks import clock_limit, clocks
from nearfab.toolchain.families.base import Family, Pll

MIN_CYCLES_PER_BIT = 4
# A step of at least this many units is within 0.4% of the true rate.
_MIN_STEP = 128


@dataclass(frozen=True)
class Timing:
    pll: Pll
    baud: int
    step_bits: int

    @property
    def step(self) -> int:
        return baud_step(self.baud, self.pll.mhz, self.step_bits)


def timings(family: Family, settings: DeviceSettings) -> list[Timing]:
    """Every clock that the design may run at, slowest first. One link serves them all."""
    board = family.board
    bauds = [settings.baud] if settings.baud else family.link.bauds
    limit = clock_limit(family, settings.max_clock_mhz)
    choices = [
        (pll, max(usable))
        for pll in clocks(family, limit)
        if (usable := [baud for baud in bauds if baud * MIN_CYCLES_PER_BIT <= pll.mhz * 1e6])
    ]
    if not choices:
        raise BadInput(
            f"{board.name}'s PLL makes no clock of at most {limit:g} MHz that gives "
            f"{MIN_CYCLES_PER_BIT} cycles a bit at {min(bauds)} baud. Lower device.baud, or raise "
            "device.max_clock_mhz."
        )
    longest_bit = max(pll.mhz * 1e6 / baud for pll, baud in choices)
    step_bits = math.ceil(math.log2(longest_bit * _MIN_STEP))
    return [Timing(pll, baud, step_bits) for pll, baud in choices]


def fastest(timings: list[Timing], mhz: float) -> Timing | None:
    return next((timing for timing in reversed(timings) if timing.pll.mhz <= mhz), None)
