"""The array's sizes, passes and timing. The planner and the gateware both read them here."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nearfab.accelerator.parts.arithmetic import levels
from nearfab.accelerator.parts.dsps import WIDE_LATENCY
from nearfab.accelerator.parts.logic import select
from nearfab.accelerator.parts.ram import BlockRam
from nearfab.accelerator.systolic.chain import Chain
from nearfab.accelerator.systolic.steps import Cost, Scaler, finish_cost, steps_cost
from nearfab.core.integer import Integers, Span
from nearfab.toolchain.families.fabric import Fabric

FAN_IN = 4
"""Of each stage of the tree that collects the totals."""
_STORING_CYCLES = 3
"""From a layer's value until a row can read it."""
_PORT_CYCLES = 4


@dataclass(frozen=True)
class Pass:
    """As many of a layer's units as the array has, over all of the layer's inputs."""

    layer: int
    addresses: range
    units: range


@dataclass(frozen=True, eq=False)
class Common:
    """What serves all layers, and does not depend on the array's size."""

    fabric: Fabric
    chain: Chain

    @cached_property
    def values(self) -> Span:
        return _hull(layer.takes for layer in self.chain.layers)

    @cached_property
    def weights(self) -> Span:
        return _hull(Span.around(layer.weights) for layer in self.chain.layers)

    @cached_property
    def sums(self) -> Span:
        return _hull(layer.scaling.takes for layer in self.chain.layers)

    @cached_property
    def starts(self) -> list[int]:
        """Where each layer's inputs lie in the buffer, and where the last ones end."""
        return [0, *itertools.accumulate(layer.inputs for layer in self.chain.layers)]

    @cached_property
    def buffer(self) -> BlockRam:
        return BlockRam(self.fabric, self.values.bits, self.starts[-1])

    @cached_property
    def scaler(self) -> Scaler:
        scalings = [layer.scaling for layer in self.chain.layers]
        gains = np.concatenate([each.gains for each in scalings])
        biases = np.concatenate([each.biases for each in scalings])
        return Scaler(self.fabric, self.sums, gains, biases)

    @cached_property
    def tails(self) -> list[Cost]:
        """Of what follows the scaler for each layer."""
        return [
            finish_cost(layer.scaling.tail) + steps_cost(self.fabric, layer.steps)
            for layer in self.chain.layers
        ]

    @cached_property
    def first_steps(self) -> Cost:
        return steps_cost(self.fabric, self.chain.first_steps)

    @cached_property
    def cost(self) -> Cost:
        last = self.chain.layers[-1]
        logits = last.steps[-1].tail if last.steps else last.scaling.tail
        queue = BlockRam(self.fabric, logits.result.span.signed_bits, last.units)
        control = Cost(luts=250 + 20 * len(self.tails), brams=self.buffer.blocks + queue.blocks)
        return sum(self.tails, control + self.first_steps + self.scaler.cost)


def _hull(spans: Iterable[Span]) -> Span:
    return Span.around([(span.low, span.high) for span in spans])


@dataclass(frozen=True, eq=False)
class Array:
    common: Common
    units: int

    @cached_property
    def passes(self) -> list[Pass]:
        starts = self.common.starts
        return [
            Pass(at, range(starts[at], starts[at + 1]), range(layer.units)[first:][: self.units])
            for at, layer in enumerate(self.common.chain.layers)
            for first in range(0, layer.units, self.units)
        ]

    @cached_property
    def rows(self) -> int:
        return sum(len(each.addresses) for each in self.passes)

    @cached_property
    def groups(self) -> list[tuple[range, BlockRam]]:
        """Neighbouring units whose weights fill the width of a block RAM, and their ROM."""
        fabric, bits = self.common.fabric, self.common.weights.signed_bits
        size = max(fabric.bram_shapes[0][0] // bits, 1)
        groups = (range(self.units)[first:][:size] for first in range(0, self.units, size))
        return [(units, BlockRam(fabric, bits * len(units), self.rows)) for units in groups]

    def weights(self) -> Integers:
        """By row and unit. A unit that a pass does not need gets zeros."""
        layers = self.common.chain.layers
        parts = (layers[each.layer].weights[:, each.units] for each in self.passes)
        return np.vstack(
            [np.pad(part, ((0, 0), (0, self.units - part.shape[1]))) for part in parts]
        )

    @cached_property
    def entry_cycles(self) -> int:
        """From a row's step until its value and its weight reach the first unit."""
        return max(self.common.buffer.latency, *(rom.latency for _, rom in self.groups)) + 1

    @property
    def tree_cycles(self) -> int:
        return max(-(-levels(self.units) // levels(FAN_IN)), 1)

    @property
    def total_cycles(self) -> int:
        """From a pass's last step until its first total is out."""
        return self.entry_cycles + WIDE_LATENCY + 1 + self.tree_cycles

    @cached_property
    def ends(self) -> list[int]:
        """When each layer has given its last value, counted from the first sample."""
        common, found = self.common, []
        # A layer's inputs come in bursts of a value a cycle: their times, and their first places.
        bursts, end, rest = [(common.first_steps.cycles + 1, 0)], 0, 0
        for layer, passes in itertools.groupby(self.passes, lambda each: each.layer):
            after = self.total_cycles + common.scaler.cost.cycles + common.tails[layer].cycles
            arrivals, bursts = bursts, []
            for each in passes:
                rows = len(each.addresses)
                fed = max(time + _STORING_CYCLES + rows - 1 - place for time, place in arrivals)
                end, rest = max(fed, end + rows, end + rest), len(each.units)
                bursts.append((end + after, each.units.start))
            found.append(bursts[-1][0] + rest - 1)
        return found

    @property
    def latency(self) -> int:
        return self.ends[-1] + _PORT_CYCLES

    @cached_property
    def cost(self) -> Cost:
        common = self.common
        sums, bits = common.sums.signed_bits, common.weights.signed_bits
        banks = common.fabric.tiling(bits * len(self.groups[0][0]), self.rows, True).banks
        unit = 3.15 * sums + select(banks) * bits
        luts = round(self.units * unit + len(self.groups) * 3 * levels(self.rows))
        blocks = sum(rom.blocks for _, rom in self.groups)
        return common.cost + Cost(0, luts + 6 * len(self.passes), self.units, blocks)
