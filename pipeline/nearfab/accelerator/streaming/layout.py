"""A plan: every layer's folding, laid out on a chip's DSPs, block RAMs and logic."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from nearfab.accelerator.plan import LayerPlan, Plan
from nearfab.accelerator.streaming import costs, timing
from nearfab.accelerator.streaming.engines import Engine, Folding, Workload, workloads
from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.accelerator.streaming.nodes import Outlet, Queue, Store, Word
from nearfab.accelerator.streaming.rtl.core import Core
from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput
from nearfab.core.integer import IntegerNetwork, lower
from nearfab.core.network import INPUT, Network
from nearfab.core.settings.section import Stored
from nearfab.toolchain.families import fabric_of
from nearfab.toolchain.families.fabric import Fabric

LEAST_BRAM_SAVING = {True: 20, False: 60}
"""LUTs that a block RAM must save to be worth taking, by whether registers take LUTs."""


class PlanFile(Stored):
    layers: dict[str, Folding]


@dataclass(frozen=True, eq=False)
class StreamingPlan(Plan):
    style = "streaming"

    engines: list[Engine]
    """One for each of `layers`, then the outlet's."""

    @property
    def latency_cycles(self) -> int:
        return timing.latency(self.engines, self.model.network.input_shape[:2])

    def core(self) -> Core:
        return Core(self.engines, self.ports, self.model.grids[INPUT].span, fabric_of(self.chip))

    def save(self, path: Path) -> None:
        stored = PlanFile(layers={layer.name: Folding(**layer.folding) for layer in self.layers})
        values = {"format": stored.format, **stored.model_dump(exclude_defaults=True)}
        path.write_text(tomli_w.dumps(values), encoding="utf-8")


def lay_out(network: Network, chip: Chip, foldings: dict[str, Folding]) -> StreamingPlan:
    """The plan for these foldings, whether or not it fits. Raises BadInput for impossible ones."""
    model = lower(network)
    work = workloads(model)
    names = [workload.step.layer.name for workload in work]
    if set(foldings) != set(names):
        raise BadInput(f"The plan must fold exactly these layers: {', '.join(names)}.")
    for name, workload in zip(names, work, strict=True):
        if foldings[name] not in (allowed := list(workload.foldings())):
            lanes = sorted({folding.lanes for folding in allowed})
            outputs = sorted({folding.outputs for folding in allowed})
            raise BadInput(
                f"Layer {name!r} cannot be folded that way. Its lanes can be {lanes} and its "
                f"outputs {outputs}; whole_rows and whole_columns need a kernel wider than 1."
            )
    return place(model, work, chip, [foldings[name] for name in names])


def place(
    model: IntegerNetwork, work: list[Workload], chip: Chip, foldings: list[Folding]
) -> StreamingPlan:
    fabric = fabric_of(chip)
    engines = _engines(model, work, fabric, foldings)
    rows, columns, _ = model.network.input_shape
    interval = max(rows * columns, *(engine.cycles for engine in engines))
    timing.size_stores(engines, (rows, columns), interval)
    _share_dsps([node for engine in engines for node in engine.multiplies], chip.dsps)
    stores = [store for engine in engines for node in engine.nodes for store in node.stores]
    _share_brams(stores, fabric, chip.brams - chip.reserved_brams)

    resources = [_resources(engine, fabric) for engine in engines]
    layers = tuple(
        LayerPlan(
            name=engine.name,
            folding=dict(folding),
            zeros_are_free=any(node.unrolled for node in engine.multiplies),
            cycles=engine.cycles,
            macs=sum(node.positions * node.conv.weights.size for node in engine.multiplies),
            multipliers=sum(node.multipliers for node in engine.multiplies),
            luts=luts,
            dsps=sum(node.dsps for node in engine.multiplies),
            brams=brams,
        )
        for folding, engine, (luts, brams) in zip(foldings, engines, resources, strict=False)
    )
    luts, brams = map(sum, zip(*resources, strict=True))
    multipliers = sum(layer.multipliers for layer in layers)
    dsps = sum(layer.dsps for layer in layers)
    return StreamingPlan(model, chip, layers, interval, multipliers, luts, dsps, brams, engines)


def _engines(
    model: IntegerNetwork, work: list[Workload], fabric: Fabric, foldings: list[Folding]
) -> list[Engine]:
    lanes = {INPUT: model.network.input_shape[2]}
    engines = []
    for workload, folding in zip(work, foldings, strict=True):
        layer = workload.step.layer
        arriving = [lanes[name] for name in layer.inputs]
        if not workload.accepts(folding.lanes, arriving):
            raise BadInput(
                f"Layer {layer.name!r} needs lanes to be a multiple of {math.lcm(*arriving)}, "
                "which is how many channels a cycle reach it."
            )
        engines.append(workload.engine(folding, arriving, fabric))
        lanes[layer.name] = engines[-1].gives.lanes
        if not lanes[layer.name]:
            raise BadInput(f"Layer {layer.name!r} needs outputs to divide its number of units.")
    last = engines[-1]
    outlet = Outlet(Word(last.gives.span, 1), (last.gives,), (model.network.classes,), 1)
    return [*engines, Engine("outlet", (last.name,), ([Queue(last.gives)],), [outlet])]


def _share_dsps(nodes: list[Multiply], available: int) -> None:
    steps = [(saving, count, node) for node in nodes for count, saving in costs.dsp_steps(node)]
    for saving, count, node in sorted(steps, key=lambda step: -step[0]):
        granted = min(count, available) if saving > 0 else 0
        node.dsps += granted
        available -= granted
    for node in nodes:
        node.pairs = pairs = costs.best_pairs(node)
        usable = node.dsps_for_pairs(pairs) + node.dsps_for_taps(node.taps - 2 * pairs)
        node.dsps = min(node.dsps, usable)


def _share_brams(stores: list[Store], fabric: Fabric, available: int) -> None:
    """A store that only block RAM can hold takes it, even past what is available."""

    def saving(store: Store) -> float:
        soft, hard = (costs.store_luts(store, fabric, block) for block in (False, True))
        return (soft - hard) / costs.brams(store, fabric)

    for store in sorted(stores, key=saving, reverse=True):
        blocks = costs.brams(store, fabric)
        worth_it = saving(store) > LEAST_BRAM_SAVING[fabric.registers_take_luts]
        store.block = saving(store) == math.inf or (worth_it and blocks <= available)
        available -= blocks * store.block


def _resources(engine: Engine, fabric: Fabric) -> tuple[int, int]:
    stores = [store for node in engine.nodes for store in node.stores]
    luts = sum(costs.node_luts(node, fabric) for node in engine.nodes)
    luts += sum(costs.store_luts(store, fabric, store.block) for store in stores)
    return round(luts), sum(costs.brams(store, fabric) for store in stores if store.block)
