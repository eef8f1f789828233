"""What a family's logic, RAM and DSPs are like: all that the accelerators know of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from amaranth import Module, Value

DSP_OPERAND = "dsp_operand"
"""Marks a register that belongs beside its DSP, so synthesis must not merge it with its twins."""

_SHAPES_18_KBIT = ((36, 512), (18, 1024), (9, 2048), (4, 4096), (2, 8192), (1, 16384))


class Tiling(NamedTuple):
    """How a store lies in block RAMs. A multiplexer chooses between its banks."""

    blocks: int
    banks: int
    bank_depth: int


@dataclass(frozen=True)
class Fabric:
    bram_shapes: tuple[tuple[int, int], ...] = _SHAPES_18_KBIT
    """The widths and depths that one block RAM can take."""
    dual_multiplier: Callable[[Module, Value, Value, bool], Value] | None = None
    """Where a DSP is two 8x8 multipliers and not one of 18x18: builds it.

    It takes two values, two signed weights, and whether the values are signed. Their two 16-bit
    products follow two cycles later.
    """
    narrowest_dsp_result: int = 0
    """Synthesis keeps a product of fewer bits in logic."""
    registers_take_luts: bool = False
    """A register with no logic before it still fills a logic cell."""
    lut_ram: bool = True
    deepest_logic_rom: int = 256
    """A deeper table in logic would set the clock."""
    rom_latency: int = 2
    """A slow block RAM output needs a register of its own before any logic."""
    logic_share: float = 0.5
    """Fuller than this, routing takes much longer and gives a slower clock."""

    def tiling(self, width: int, depth: int, writable: bool) -> Tiling:
        """The one with the fewest blocks."""
        return _tiling(width, depth, writable, self.bram_shapes)


@cache
def _tiling(bits: int, words: int, writable: bool, shapes: tuple[tuple[int, int], ...]) -> Tiling:
    tilings = []
    for width, depth in shapes:
        banks = -(-words // depth)
        # With no write enables to keep apart, a table's banks share blocks side by side.
        blocks = banks * -(-bits // width) if writable else -(-bits * banks // width)
        tilings.append(Tiling(blocks, banks, depth))
    return min(tilings)
