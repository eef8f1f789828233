"""How much of a chip a core may take."""

import math
from dataclasses import dataclass

from nearfab.core.chip import Chip
from nearfab.core.errors import DoesNotFit


@dataclass(frozen=True)
class Limits:
    chip: Chip
    logic_share: float = 1
    multipliers: int | None = None

    @property
    def luts(self) -> int:
        return int(self.chip.luts * self.logic_share) - self.chip.reserved_luts

    @property
    def brams(self) -> int:
        return self.chip.brams - self.chip.reserved_brams

    def fullness(self, luts: int, brams: int, multipliers: int) -> float:
        return max(used / max(free, 0.5) for _, used, free in self._uses(luts, brams, multipliers))

    def shortage(self, luts: int, brams: int, multipliers: int) -> str:
        """Empty if these fit."""
        return " and ".join(
            f"{used:,} {what} where {max(free, 0):,} are available"
            for what, used, free in self._uses(luts, brams, multipliers)
            if used > free
        )

    def require(self, luts: int, brams: int, multipliers: int) -> None:
        if shortage := self.shortage(luts, brams, multipliers):
            raise DoesNotFit(f"It needs {shortage}")

    def _uses(self, luts: int, brams: int, multipliers: int) -> list[tuple[str, int, float]]:
        return [
            ("LUTs", luts, self.luts),
            ("block RAMs", brams, self.brams),
            ("multipliers", multipliers, self.multipliers or math.inf),
        ]
