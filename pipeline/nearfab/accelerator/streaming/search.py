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

from nearfab.accelerator.streaming import costs
from nearfab.accelerator.streaming.engines import Engine, Folding, Workload, workloads
from nearfab.accelerator.streaming.layout import PlanFile, StreamingPlan, lay_out, place
from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.integer import IntegerNetwork, lower
from nearfab.core.network import INPUT, Network
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.toolchain.families import fabric_of
from nearfab.toolchain.families.fabric import Fabric

_DSP_PRICES = (30, 80, 400)
_BRAM_PRICES = (20, 70, 200, 600, 20_000)
_MULTIPLIER_PRICE = 10_000
_HARD_BLOCK_WORTH = 40
"""In LUTs, when choosing the smallest of the plans that fit."""


def find_plan(network: Network, chip: Chip, goal: FirmwareSettings | None = None) -> StreamingPlan:
    """The fastest plan that fits, or the smallest that reaches the goal's frame rate."""
    goal = goal or FirmwareSettings()
    if goal.plan is not None:
        plan = lay_out(network, chip, PlanFile.load(goal.plan).layers)
        if shortage := _Budget(chip, 1, None).shortage(plan):
            raise DoesNotFit(f"The plan in {goal.plan} needs {shortage}.")
        return plan

    share = goal.logic_share or fabric_of(chip).logic_share
    search = _Search(lower(network), _Budget(chip, share, goal.max_multipliers))
    if goal.frames_per_second is None:
        return search.fastest()
    interval = math.floor(chip.clock_mhz * 1e6 / goal.frames_per_second)
    plan = search.smallest(interval) or search.fastest()
    if plan.interval_cycles > interval:
        raise DoesNotFit(
            f"The fastest design that fits reaches about {plan.frames_per_second:,.0f} frames/s, "
            f"not {goal.frames_per_second:,.0f}: ask for that, or use a smaller network, narrower "
            "weights or a larger board."
        )
    return plan


@dataclass(frozen=True)
class _Budget:
    chip: Chip
    logic_share: float
    multipliers: int | None

    def _uses(self, plan: StreamingPlan) -> list[tuple[str, int, float]]:
        chip = self.chip
        return [
            ("LUTs", plan.luts, int(chip.luts * self.logic_share) - chip.reserved_luts),
            ("block RAMs", plan.brams, chip.brams - chip.reserved_brams),
            ("multipliers", plan.multipliers, self.multipliers or math.inf),
        ]

    def fullness(self, plan: StreamingPlan) -> float:
        return max(used / max(free, 0.5) for _, used, free in self._uses(plan))

    def shortage(self, plan: StreamingPlan) -> str:
        """Empty if the plan fits."""
        return " and ".join(
            f"{used:,} {what} where {max(free, 0):,} are available"
            for what, used, free in self._uses(plan)
            if used > free
        )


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
    def __init__(self, model: IntegerNetwork, budget: _Budget) -> None:
        self._model, self._budget = model, budget
        self._work = workloads(model)
        per_multiplier = (0, _MULTIPLIER_PRICE) if budget.multipliers else (0,)
        self._prices = np.array(list(itertools.product(_DSP_PRICES, _BRAM_PRICES, per_multiplier)))
        self._options = [self._price(workload, fabric_of(budget.chip)) for workload in self._work]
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
            if fewest > (self._budget.multipliers or fewest):
                raise BadInput(
                    f"The network needs at least {fewest} multipliers: raise "
                    "firmware.max_multipliers, or use fewer layers."
                )
            raise DoesNotFit(
                f"{self._obstacle()}: use fewer or narrower weights, smaller images or a larger "
                "board."
            )
        low, high = 0, len(intervals) - 1
        while low < high:
            middle = (low + high) // 2
            if plan := self.smallest(intervals[middle]):
                best, high = plan, middle
            else:
                low = middle + 1
        return best

    def smallest(self, interval: int) -> StreamingPlan | None:
        plans = [self._plan(foldings) for foldings in self._cheapest(interval)]
        fitting = [
            plan
            for plan in plans
            if plan.interval_cycles <= interval and not self._budget.shortage(plan)
        ]
        return min(fitting, key=self._size, default=None)

    def _obstacle(self) -> str:
        chip, weights = self._budget.chip, self._model.weight_bytes
        width, depth = fabric_of(chip).bram_shapes[0]
        if weights > (held := chip.brams * width * depth // 8):
            return f"The weights take {weights:,} bytes, and the block RAM holds {held:,}"
        nearest = min(self._plans.values(), key=self._budget.fullness)
        return f"At its smallest the network needs {self._budget.shortage(nearest)}"

    def _size(self, plan: StreamingPlan) -> tuple[int, int]:
        scarce = plan.multipliers if self._budget.multipliers else 0
        return scarce, plan.luts + _HARD_BLOCK_WORTH * (plan.dsps + plan.brams)

    def _plan(self, foldings: tuple[Folding, ...]) -> StreamingPlan:
        if foldings not in self._plans:
            self._plans[foldings] = place(self._model, self._work, self._budget.chip, [*foldings])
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
            dsps = min(multiply.most_dsps, self._budget.chip.dsps)
            price -= dsps * np.maximum(costs.dsp_saving(multiply) - per_dsp, 0)
            price += multiply.multipliers * per_multiplier
        for store in (store for node in engine.nodes for store in node.stores):
            soft, hard = (costs.store_luts(store, fabric, block) for block in (False, True))
            price += np.minimum(soft, hard + costs.brams(store, fabric) * per_bram)
        return price

    def _cheapest(self, interval: int) -> list[tuple[Folding, ...]]:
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
                fast_enough = group.prices[: np.searchsorted(group.cycles, interval, "right")]
                if not len(fast_enough):
                    continue
                picks = np.fromiter((group.foldings[i] for i in fast_enough.argmin(0)), object)
                cheapest = fast_enough.min(axis=0)
                for live, path in paths.items():
                    arriving = math.lcm(*(lanes for name, lanes in live if name in layer.inputs))
                    if group.takes % arriving:
                        continue
                    gathering = group.takes * bits * (group.takes > arriving)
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
