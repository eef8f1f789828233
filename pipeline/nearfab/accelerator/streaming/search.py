"""Searches the foldings of all layers together.

DSPs, block RAMs and multipliers are shared, so they get prices in LUTs. At given prices, the
cheapest foldings that meet an interval follow from one pass over the layers. The search tries a
spread of prices, lays out each answer exactly, and bisects on the interval.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.streaming import costs
from nearfab.accelerator.streaming.engines import Engine, Folding, Workload, workloads
from nearfab.accelerator.streaming.layout import StreamingPlan, place
from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.integer import IntegerNetwork
from nearfab.core.network import INPUT
from nearfab.toolchain.families import fabric_of
from nearfab.toolchain.families.fabric import Fabric

_DSP_PRICES = (30, 80, 400)
_BRAM_PRICES = (20, 70, 200, 600, 20_000)
_MULTIPLIER_PRICE = 10_000
_HARD_BLOCK_WORTH = 40
"""In LUTs, when choosing the smallest of the plans that fit."""
_LATENCY_SKEWS = (0, 0.15, 0.3, 0.5)
_HEAVY_SHARE = 0.3
"""Layers with this much of the heaviest one's work are not hurried for latency."""
_LATENCY_HALVINGS = 6


def find_plan(
    model: IntegerNetwork, limits: Limits, rate: float | None, latency: bool
) -> StreamingPlan:
    """The smallest plan that reaches `rate`; or else, or without one, the fastest that fits."""
    # A LUT holds 16 bits at the very most, so past that no search can help.
    if obstacle := _too_many_weights(model, limits.chip, 2 * limits.chip.luts):
        raise DoesNotFit(obstacle)
    search = _Search(model, limits)
    if rate and (plan := search.smallest(math.floor(limits.chip.clock_mhz * 1e6 / rate))):
        return plan
    return search.quickest() if latency and not rate else search.fastest()


def _too_many_weights(model: IntegerNetwork, chip: Chip, bytes_in_logic: int = 0) -> str:
    weights, held = model.weight_bytes, chip.brams * math.prod(fabric_of(chip).bram_shapes[0]) // 8
    if weights <= held + bytes_in_logic:
        return ""
    return f"The weights take {weights:,} bytes, and the block RAM holds {held:,}"


def _uses(plan: StreamingPlan) -> tuple[int, int, int]:
    return plan.luts, plan.brams, plan.multipliers


@dataclass(frozen=True)
class _Options:
    """A layer's foldings that take and give the same numbers of lanes, the fastest first."""

    takes: int
    gives: int
    foldings: list[Folding]
    cycles: NDArray[np.int64]
    prices: NDArray[np.float64]
    """By folding and set of prices."""


@dataclass(frozen=True)
class _Path:
    """The cheapest choice for the layers so far, under each set of prices."""

    price: NDArray[np.float64]
    foldings: NDArray[np.object_]


class _Search:
    def __init__(self, model: IntegerNetwork, limits: Limits) -> None:
        self._model, self._limits = model, limits
        self._work = workloads(model)
        per_multiplier = (0, _MULTIPLIER_PRICE) if limits.multipliers else (0,)
        self._prices = np.array(list(itertools.product(_DSP_PRICES, _BRAM_PRICES, per_multiplier)))
        self._options = [self._price(workload, fabric_of(limits.chip)) for workload in self._work]
        self._plans: dict[tuple[Folding, ...], StreamingPlan] = {}
        rows, columns, _ = model.network.input_shape
        self._floor = max(rows * columns, model.network.classes)

    def fastest(self) -> StreamingPlan:
        cycles = np.concatenate([group.cycles for layer in self._options for group in layer])
        intervals = np.unique(cycles.clip(min=self._floor)).tolist()
        best = self.smallest(intervals[-1])
        if best is None:
            fewest = min(plan.multipliers for plan in self._plans.values())
            # No narrower weights can cure this, so it is not a matter of fit.
            if fewest > (self._limits.multipliers or fewest):
                raise BadInput(
                    f"The network needs at least {fewest} multipliers: raise "
                    "firmware.max_multipliers, or use fewer layers."
                )
            raise DoesNotFit(self._obstacle())
        low, high = 0, len(intervals) - 1
        while low < high:
            middle = (low + high) // 2
            if plan := self.smallest(intervals[middle]):
                best, high = plan, middle
            else:
                low = middle + 1
        return best

    def quickest(self) -> StreamingPlan:
        """For one frame alone. Each layer adds about one row's time to the latency, which for a
        dense layer is all of its time. So a layer with little work, or few rows, is worth
        hurrying: at best its cycles go with the square root of work x rows."""
        fastest = self.fastest()
        macs = np.array([layer.macs for layer in fastest.layers])
        loads = macs * [workload.positions[0] for workload in self._work]
        shares = np.where(macs, loads / max(_HEAVY_SHARE * loads.max(), 1), 1).clip(max=1)
        plans = [fastest]
        for skew in _LATENCY_SKEWS:
            low, high = 0.95 * fastest.interval_cycles, 3.0 * fastest.interval_cycles
            for _ in range(_LATENCY_HALVINGS):
                middle = math.sqrt(low * high)
                plans += (found := self._fitting(np.ceil(middle * shares**skew).tolist()))
                low, high = (low, middle) if found else (middle, high)
        return min(plans, key=lambda plan: plan.latency_cycles)

    def smallest(self, interval: int) -> StreamingPlan | None:
        plans = self._fitting([interval] * len(self._work))
        fast_enough = (plan for plan in plans if plan.interval_cycles <= interval)
        return min(fast_enough, key=self._size, default=None)

    def _fitting(self, bounds: list[int]) -> list[StreamingPlan]:
        """`bounds` has the most cycles for each layer."""
        plans = map(self._plan, self._cheapest(bounds))
        return [plan for plan in plans if not self._limits.shortage(*_uses(plan))]

    def _obstacle(self) -> str:
        if obstacle := _too_many_weights(self._model, self._limits.chip):
            return obstacle
        nearest = min(self._plans.values(), key=lambda plan: self._limits.fullness(*_uses(plan)))
        return f"At its smallest the network needs {self._limits.shortage(*_uses(nearest))}"

    def _size(self, plan: StreamingPlan) -> tuple[int, int]:
        scarce = plan.multipliers if self._limits.multipliers else 0
        return scarce, plan.luts + _HARD_BLOCK_WORTH * (plan.dsps + plan.brams)

    def _plan(self, foldings: tuple[Folding, ...]) -> StreamingPlan:
        if foldings not in self._plans:
            self._plans[foldings] = place(self._model, self._work, self._limits.chip, [*foldings])
        return self._plans[foldings]

    def _price(self, workload: Workload, fabric: Fabric) -> list[_Options]:
        groups: dict[tuple[int, int], list[tuple[Folding, Engine]]] = {}
        for folding in workload.foldings():
            engine = workload.engine(folding, [folding.lanes] * len(workload.sizes), fabric)
            if engine.gives.lanes:
                groups.setdefault((folding.lanes, engine.gives.lanes), []).append((folding, engine))
        found = []
        for lanes, group in groups.items():
            group.sort(key=lambda pair: pair[1].cycles)
            cycles = np.array([engine.cycles for _, engine in group])
            prices = np.array([self._engine_price(engine, fabric) for _, engine in group])
            found.append(_Options(*lanes, [folding for folding, _ in group], cycles, prices))
        return found

    def _engine_price(self, engine: Engine, fabric: Fabric) -> NDArray[np.float64]:
        per_dsp, per_bram, per_multiplier = self._prices.T
        price = np.full(len(per_dsp), sum(costs.node_luts(node, fabric) for node in engine.nodes))
        for multiply in engine.multiplies:
            left = self._limits.chip.dsps
            for count, saving in costs.dsp_steps(multiply):
                price -= min(count, left) * np.maximum(saving - per_dsp, 0)
                left = max(left - count, 0)
            price += multiply.multipliers * per_multiplier
        for store in (store for node in engine.nodes for store in node.stores):
            soft, hard = (costs.store_luts(store, fabric, block) for block in (False, True))
            price += np.minimum(soft, hard + costs.brams(store, fabric) * per_bram)
        return price

    def _cheapest(self, bounds: list[int]) -> list[tuple[Folding, ...]]:
        """Dynamic programming over the lanes of the maps that later layers still read."""
        count = len(self._prices)
        start = _Path(np.zeros(count), np.empty((count, 0), object))
        paths = {((INPUT, self._model.network.input_shape[2]),): start}
        for index, (workload, groups) in enumerate(zip(self._work, self._options, strict=True)):
            layer = workload.step.layer
            wanted = {name for later in self._work[index + 1 :] for name in later.step.layer.inputs}
            bits = sum(grid.span.bits for grid in workload.step.inputs)
            extended: dict[tuple, _Path] = {}
            for group in groups:
                fast_enough = group.prices[: np.searchsorted(group.cycles, bounds[index], "right")]
                if not len(fast_enough):
                    continue
                picks = np.fromiter((group.foldings[i] for i in fast_enough.argmin(0)), object)
                cheapest = fast_enough.min(axis=0)
                for live, path in paths.items():
                    arriving = [lanes for name, lanes in live if name in layer.inputs]
                    if not workload.accepts(group.takes, arriving):
                        continue
                    gathering = group.takes * bits * (group.takes > min(arriving))
                    maps = (*live, (layer.name, group.gives))
                    state = tuple(entry for entry in maps if entry[0] in wanted)
                    longer = _Path(
                        path.price + cheapest + gathering, np.column_stack([path.foldings, picks])
                    )
                    extended[state] = _cheaper(extended.get(state, longer), longer)
            paths = extended
        return list(dict.fromkeys(tuple(row) for path in paths.values() for row in path.foldings))


def _cheaper(first: _Path, second: _Path) -> _Path:
    keep = first.price <= second.price
    foldings = np.where(keep[:, None], first.foldings, second.foldings)
    return _Path(np.minimum(first.price, second.price), foldings)
