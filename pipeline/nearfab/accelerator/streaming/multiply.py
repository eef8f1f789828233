"""The node that multiplies: its sizes, and how its products fit into DSPs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from nearfab.accelerator.parts.arithmetic import levels
from nearfab.accelerator.parts.dsps import DSP_PORT_BITS, DSP_TRAVEL
from nearfab.accelerator.parts.products import LogicMultiplier
from nearfab.accelerator.streaming.nodes import Node, Store, Word
from nearfab.core.integer import (
    IntegerConv,
    Span,
)
from nearfab.core.network import Pair
from nearfab.toolchain.families.fabric import Fabric


@dataclass(eq=False)
class Multiply(Node):
    """Multiplies each word by its weights for `outputs` units at once, and sums `steps` words.

    It gives the totals, shifted and with their biases, in as few lanes as keep up.
    """

    conv: IntegerConv
    fabric: Fabric
    outputs: int
    groups: int
    """The conv's groups that share a word."""
    stacked: Pair
    """The kernel's rows and columns that share a word."""
    steps: int
    positions: int
    dsps: int = 0
    """The layout decides. The other multipliers are built from logic."""
    pairs: int = 0
    """Pairs of taps that some of those DSPs take crosswise: see `rtl.dsps.crosswise`."""

    @property
    def taps(self) -> int:
        """The values in a word that one unit reads."""
        return self.takes.lanes // self.groups

    @property
    def multipliers(self) -> int:
        return self.taps * self.outputs

    @property
    def folds(self) -> int:
        return -(-self.conv.layer.units // self.outputs)

    @property
    def unrolled(self) -> bool:
        """Each multiplier only ever sees one weight, so it is a few shifts and adds."""
        return self.folds * self.steps == 1

    @property
    def digit_width(self) -> int:
        """Unrolled, enough units share each value for 3, 5 and 7 times it to be worth building."""
        return 4 if self.outputs // self.groups >= 6 and self.weight_bits > 2 else 2

    @cached_property
    def lanes(self) -> int:
        """0 when padded units leave no way to keep up."""
        whole = math.gcd(self.outputs, self.conv.layer.units)
        fewest = -(-self.outputs // self.steps)
        return next((n for n in range(fewest, whole + 1) if whole % n == 0), 0)

    @property
    def gives(self) -> Word:
        return Word(self.conv.tail.total, self.lanes)

    @property
    def weight_bits(self) -> int:
        return self.conv.weight_span.signed_bits

    @cached_property
    def product(self) -> Span:
        return self.conv.weight_span * self.takes.span

    @property
    def chained(self) -> bool:
        """Where a waiting term would fill logic cells, the clock is slow enough for two adders."""
        return self.fabric.registers_take_luts

    @cached_property
    def in_logic(self) -> LogicMultiplier:
        return LogicMultiplier(self.takes.span, self.conv.weight_span, self.chained)

    @property
    def packed_bits(self) -> int:
        """A product, less the one that a negative product below it borrows."""
        return (self.product + Span(-1, 0)).signed_bits

    @cached_property
    def products_per_dsp(self) -> int:
        """On a wide DSP, several units' weights ride in one operand, a product's width apart."""
        if self.unrolled:
            return 0
        if self.fabric.dual_multiplier:
            return 2 if max(self.weight_bits, self.takes.span.bits) <= 8 else 0
        if max(self.weight_bits, self.takes.span.signed_bits) > DSP_PORT_BITS:
            return 0
        count, packed = 1, self.conv.weight_span
        while count < self.outputs // self.groups:
            packed += self.conv.weight_span * (1 << count * self.packed_bits)
            if packed.signed_bits > DSP_PORT_BITS:
                break
            count += 1
        return count if count * self.packed_bits >= self.fabric.narrowest_dsp_result else 0

    def dsps_for_taps(self, taps: int) -> int:
        if not self.products_per_dsp:
            return 0
        if self.fabric.dual_multiplier:
            return -(-taps * self.outputs // 2)
        return taps * self.groups * -(-self.outputs // self.groups // self.products_per_dsp)

    @cached_property
    def crossed(self) -> Span:
        """A value plus a weight."""
        return self.takes.span + self.conv.weight_span

    def dsps_for_pairs(self, pairs: int) -> int:
        products = pairs * (self.outputs + self.groups)
        return -(-products // 2) if self.fabric.dual_multiplier else products

    @cached_property
    def most_pairs(self) -> int:
        """0 unless pairs take fewer DSPs than their taps would."""
        pairs, bits = self.taps // 2, self.crossed.signed_bits
        fits = bits <= (8 if self.fabric.dual_multiplier else DSP_PORT_BITS)
        return pairs if fits and self.dsps_for_pairs(pairs) < self.dsps_for_taps(2 * pairs) else 0

    @property
    def sum_latency(self) -> int:
        """An upper bound, from a word and its weights to the sum of their products."""
        travel = 0 if self.fabric.dual_multiplier else 2 * DSP_TRAVEL
        return 4 + travel + levels(self.taps * (self.weight_bits // 2 + 2))

    @cached_property
    def bank_depth(self) -> int:
        """Where a slow block RAM holds the weights in banks, choosing one takes a cycle. Else 0."""
        store = self.weight_store
        tiling = self.fabric.tiling(store.width, store.depth, writable=False)
        return tiling.bank_depth if tiling.banks > 1 and self.fabric.rom_latency > 1 else 0

    @property
    def rom_latency(self) -> int:
        """Where registers cost logic, the weights are read ahead, and values need not wait."""
        return 0 if self.reads_ahead else self.fabric.rom_latency + bool(self.bank_depth)

    @property
    def reads_ahead(self) -> bool:
        return self.fabric.registers_take_luts and self.fabric.rom_latency == 1

    @property
    def latency(self) -> int:
        return max(self.rom_latency, 1) + self.sum_latency + self.outputs // self.lanes + 3

    @property
    def cycles(self) -> int:
        return self.positions * self.folds * self.steps

    @cached_property
    def weight_store(self) -> Store:
        return Store(self.multipliers * self.weight_bits, self.folds * self.steps, writable=False)

    @cached_property
    def bias_store(self) -> Store:
        """A bias also makes up for what the multipliers leave out, so it is as wide as a total."""
        return Store(self.gives.bits, self.conv.layer.units // self.lanes, writable=False)

    @property
    def stores(self) -> list[Store]:
        return [store for store in (self.weight_store, self.bias_store) if store.depth > 1]
