"""Where each layer's cycles go."""

from __future__ import annotations

from collections import Counter, defaultdict

from nearfab.accelerator.plan import LayerPlan
from nearfab.accelerator.shared import timing
from nearfab.accelerator.shared.passes import Pass
from nearfab.accelerator.shared.program import Runs
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core.network import INPUT


def layer_plans(
    spec: EngineSpec,
    macs: dict[str, int],
    found: list[Pass],
    runs: list[Runs],
    work: list[timing.Work],
    streamed: list[bool],
    times: timing.Timeline,
) -> list[LayerPlan]:
    spent: dict[str, Counter[str]] = defaultdict(Counter)
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for each, run, cycles, is_streamed in zip(found, runs, work, streamed, strict=True):
        spent[each.layer].update(
            multiplying=cycles.steps,
            writing=cycles.writes,
            starting=cycles.starting + cycles.draining,
            **{"receiving" if each.layer == INPUT else "finishing": cycles.spacing},
        )
        size = run.words * spec.word_bits // 8
        sizes[each.layer].update(
            passes=1, resident_bytes=size * (not is_streamed), streamed_bytes=size * is_streamed
        )
    return [
        LayerPlan(
            name=name,
            cycles=cycles.total() + times.waits[name],
            macs=macs.get(name, 0),
            multipliers=spec.multipliers,
            folding={"lanes": spec.lanes, "outputs": spec.units, **sizes[name]},
            spent={**cycles, "loading": times.waits[name]},
        )
        for name, cycles in spent.items()
    ]
