"""What adders, multiplexers and registers cost."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

from nearfab.toolchain.families.fabric import Fabric


@dataclass(slots=True)
class Logic:
    gates: float = 0
    """LUTs, each with the register after it."""
    registers: float = 0
    """With no LUT before them."""
    chains: float = 0
    """Carry chains, whose ends take cells of their own."""

    def __add__(self, other: Logic) -> Logic:
        return Logic(
            self.gates + other.gates, self.registers + other.registers, self.chains + other.chains
        )

    def __mul__(self, count: float) -> Logic:
        return Logic(self.gates * count, self.registers * count, self.chains * count)

    def luts(self, fabric: Fabric) -> float:
        if fabric.registers_take_luts:
            return self.gates + self.registers + 0.5 * self.chains
        return self.gates + 3.2 * self.chains


def select(choices: float) -> float:
    """LUTs for one bit of a multiplexer."""
    return math.ceil((choices - 1) * 2 / 3)


@cache
def adder(bits: float) -> Logic:
    return Logic(bits, chains=1)


@cache
def tree(terms: int, bits: float, chained: bool = False) -> Logic:
    """Each level's sums are a bit wider. An odd term waits in a register, unless it is chained."""
    if terms <= 1:
        return Logic()
    level = adder(bits + 1) * (terms // 2)
    if chained:
        return level + adder(bits + 2) * (terms % 2) + tree(terms // 2, bits + 1, chained)
    return level + Logic(registers=terms % 2 * bits) + tree(-(-terms // 2), bits + 1)
