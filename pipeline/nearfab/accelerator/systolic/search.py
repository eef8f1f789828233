"""Sizes the systolic array: a DSP for each unit, and all weights in block RAM."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from pydantic import PositiveInt

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.parts.dsps import DSP_PORT_BITS
from nearfab.accelerator.plan import LayerPlan, Plan
from nearfab.accelerator.systolic.array import Array, Common
from nearfab.accelerator.systolic.chain import chain_of
from nearfab.accelerator.systolic.core import SystolicCore
from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import IntegerNetwork
from nearfab.core.settings.section import Section, Stored
from nearfab.toolchain.families import fabric_of


class ArrayLength(Section):
    units: PositiveInt


class SystolicPlanFile(Stored):
    systolic: ArrayLength


@dataclass(frozen=True, eq=False)
class SystolicPlan(Plan):
    style = "systolic"

    array: Array

    @property
    def latency_cycles(self) -> int:
        return self.array.latency

    def core(self) -> SystolicCore:
        return SystolicCore(self.array, self.ports)

    def save(self, path: Path) -> None:
        stored = SystolicPlanFile(systolic=ArrayLength(units=self.array.units))
        path.write_text(tomli_w.dumps(stored.model_dump()), encoding="utf-8")


def find_plan(model: IntegerNetwork, limits: Limits, rate: float | None, latency: bool) -> Plan:
    """The smallest array that reaches `rate`; or else, or without one, the fastest that fits.

    Frames run one at a time, so the latency is the interval.
    """
    common = _common(model, limits)
    # Any other length takes as many passes over every layer as a shorter one.
    widths = {layer.units for layer in common.chain.layers}
    lengths = {-(-width // passes) for width in widths for passes in range(1, width + 1)}
    arrays = [Array(common, units) for units in sorted(lengths) if units <= limits.chip.dsps]
    fitting = [array for array in arrays if not _shortage(array, limits)]
    if not fitting:
        raise DoesNotFit(f"It needs {_shortage(Array(common, 1), limits)}")
    quickest = min(array.latency for array in fitting)
    enough = max(quickest, limits.chip.clock_mhz * 1e6 / rate if rate else 0)
    return _plan(model, limits, next(array for array in fitting if array.latency <= enough))


def lay_out(model: IntegerNetwork, limits: Limits, length: ArrayLength) -> Plan:
    if length.units > limits.chip.dsps:
        raise DoesNotFit(f"It has more units than the chip has DSPs, {limits.chip.dsps}")
    array = Array(_common(model, limits), length.units)
    if shortage := _shortage(array, limits):
        raise DoesNotFit(f"It needs {shortage}")
    return _plan(model, limits, array)


def _common(model: IntegerNetwork, limits: Limits) -> Common:
    fabric = fabric_of(limits.chip)
    if fabric.dual_multiplier:
        raise DoesNotFit(f"It needs DSPs of {DSP_PORT_BITS} bits")
    common = Common(fabric, chain_of(model))
    if common.values.signed_bits > DSP_PORT_BITS:
        raise DoesNotFit(f"It takes values of at most {DSP_PORT_BITS} bits")
    return common


def _shortage(array: Array, limits: Limits) -> str:
    cost, dsps = array.cost, limits.chip.dsps
    if cost.dsps > dsps:
        return f"{cost.dsps:,} DSPs where {dsps:,} are available"
    return limits.shortage(cost.luts, cost.brams, cost.dsps)


def _plan(model: IntegerNetwork, limits: Limits, array: Array) -> SystolicPlan:
    spans = itertools.pairwise([0, *array.ends])
    layers = [
        LayerPlan(
            name=layer.name,
            cycles=end - start,
            macs=layer.weights.size,
            multipliers=array.units,
            folding={"lanes": 1, "outputs": min(layer.units, array.units)},
        )
        for layer, (start, end) in zip(array.common.chain.layers, spans, strict=True)
    ]
    cost = array.cost
    return SystolicPlan(
        model=model,
        chip=limits.chip,
        layers=layers,
        interval_cycles=array.latency,
        multipliers=cost.dsps,
        luts=cost.luts,
        dsps=cost.dsps,
        brams=cost.brams,
        array=array,
    )
