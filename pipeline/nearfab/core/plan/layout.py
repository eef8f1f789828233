"""A plan: every layer's folding, laid out on a chip's DSPs, block RAMs and logic."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput
from nearfab.core.integer import IntegerNetwork, lower
from nearfab.core.network import INPUT, Network
from nearfab.core.plan import costs, timing
from nearfab.core.plan.engines import Engine, Folding, Job, jobs
from nearfab.core.plan.family import FAMILIES, Family
from nearfab.core.plan.units import Multiply, Outlet, Queue, Store
from nearfab.core.settings.section import Stored

LEAST_BRAM_SAVING = {True: 20, False: 60}
"""LUTs that a block RAM must save to be worth taking, by whether registers take LUTs."""


class PlanFile(Stored):
    layers: dict[str, Folding]


@dataclass(frozen=True)
class LayerPlan:
    name: str
    folding: Folding
    cycles: int
    """Busy cycles a frame. 0 for a layer that keeps up with whatever it is given."""
    macs: int
    """Those that are really computed: outputs that no later layer reads are skipped."""
    multipliers: int
    luts: int
    dsps: int
    brams: int


@dataclass(frozen=True, eq=False)
class Plan:
    """All figures are predictions for the core alone."""

    model: IntegerNetwork
    chip: Chip
    layers: tuple[LayerPlan, ...]
    engines: list[Engine]
    """One for each of `layers`, then the outlet's."""
    interval_cycles: int
    luts: int
    brams: int

    @property
    def latency_cycles(self) -> int:
        return timing.latency(self.engines, self.model.network.input_shape[:2])

    @property
    def frames_per_second(self) -> float:
        return self.chip.clock_mhz * 1e6 / self.interval_cycles

    @property
    def multipliers(self) -> int:
        return sum(layer.multipliers for layer in self.layers)

    @property
    def dsps(self) -> int:
        return sum(layer.dsps for layer in self.layers)

    @property
    def multipliers_busy(self) -> float:
        macs = sum(layer.macs for layer in self.layers)
        return macs / (max(self.multipliers, 1) * self.interval_cycles)

    def save(self, path: Path) -> None:
        stored = PlanFile(layers={layer.name: layer.folding for layer in self.layers})
        values = {"format": stored.format, **stored.model_dump(exclude_defaults=True)}
        path.write_text(tomli_w.dumps(values), encoding="utf-8")


def lay_out(network: Network, chip: Chip, foldings: dict[str, Folding]) -> Plan:
    """The plan for these foldings, whether or not it fits. Raises BadInput for impossible ones."""
    model = lower(network)
    work = jobs(model)
    names = [job.step.layer.name for job in work]
    if set(foldings) != set(names):
        raise BadInput(f"The plan must fold exactly these layers: {', '.join(names)}.")
    for name, job in zip(names, work, strict=True):
        if foldings[name] not in (allowed := list(job.foldings())):
            lanes = sorted({folding.lanes for folding in allowed})
            outputs = sorted({folding.outputs for folding in allowed})
            raise BadInput(
                f"Layer {name!r} cannot be folded that way. Its lanes can be {lanes} and its "
                f"outputs {outputs}; whole_rows and whole_columns need a kernel wider than 1."
            )
    return place(model, work, chip, [foldings[name] for name in names])


def place(model: IntegerNetwork, work: list[Job], chip: Chip, foldings: list[Folding]) -> Plan:
    family = FAMILIES[chip.family]
    engines = _engines(model, work, family, foldings)
    rows, columns, _ = model.network.input_shape
    interval = max(rows * columns, *(engine.cycles for engine in engines))
    timing.size_stores(engines, (rows, columns), interval)
    _share_dsps([unit for engine in engines for unit in engine.multiplies], chip.dsps)
    stores = [store for engine in engines for unit in engine.units for store in unit.stores]
    _share_brams(stores, family, chip.brams - chip.reserved_brams)

    resources = [_resources(engine, family) for engine in engines]
    layers = tuple(
        LayerPlan(
            name=engine.name,
            folding=folding,
            cycles=engine.cycles,
            macs=sum(unit.positions * unit.conv.weights.size for unit in engine.multiplies),
            multipliers=sum(unit.multipliers for unit in engine.multiplies),
            luts=luts,
            dsps=sum(unit.dsps for unit in engine.multiplies),
            brams=brams,
        )
        for folding, engine, (luts, brams) in zip(foldings, engines, resources, strict=False)
    )
    luts, brams = map(sum, zip(*resources, strict=True))
    return Plan(model, chip, layers, engines, interval, luts, brams)


def _engines(
    model: IntegerNetwork, work: list[Job], family: Family, foldings: list[Folding]
) -> list[Engine]:
    lanes = {INPUT: model.network.input_shape[2]}
    engines = []
    for job, folding in zip(work, foldings, strict=True):
        layer = job.step.layer
        arriving = [lanes[name] for name in layer.inputs]
        if folding.lanes % math.lcm(*arriving):
            raise BadInput(
                f"Layer {layer.name!r} needs lanes to be a multiple of {math.lcm(*arriving)}, "
                "which is how many channels a cycle reach it."
            )
        engines.append(job.engine(folding, arriving, family))
        lanes[layer.name] = engines[-1].gives.lanes
        if not lanes[layer.name]:
            raise BadInput(f"Layer {layer.name!r} needs outputs to divide its number of units.")
    last = engines[-1]
    outlet = Outlet(last.gives, model.network.classes)
    return [*engines, Engine("outlet", (last.name,), ([Queue(last.gives)],), [outlet])]


def _share_dsps(units: list[Multiply], available: int) -> None:
    for unit in sorted(units, key=costs.dsp_saving, reverse=True):
        unit.dsps = min(unit.most_dsps, available) if costs.dsp_saving(unit) > 0 else 0
        available -= unit.dsps


def _share_brams(stores: list[Store], family: Family, available: int) -> None:
    """A store that only block RAM can hold takes it, even past what is available."""

    def saving(store: Store) -> float:
        soft, hard = (costs.store_luts(store, family, block) for block in (False, True))
        return (soft - hard) / costs.brams(store, family)

    for store in sorted(stores, key=saving, reverse=True):
        blocks = costs.brams(store, family)
        worth_it = saving(store) > LEAST_BRAM_SAVING[family.registers_take_luts]
        store.block = saving(store) == math.inf or (worth_it and blocks <= available)
        available -= blocks * store.block


def _resources(engine: Engine, family: Family) -> tuple[int, int]:
    stores = [store for unit in engine.units for store in unit.stores]
    luts = sum(costs.unit_luts(unit, family) for unit in engine.units)
    luts += sum(costs.store_luts(store, family, store.block) for store in stores)
    return round(luts), sum(costs.brams(store, family) for store in stores if store.block)
