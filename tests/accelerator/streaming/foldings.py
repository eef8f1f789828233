"""Random plans: any legal folding, on any family, with DSPs and block RAMs running out or not."""

import numpy as np

from nearfab.accelerator.streaming.engines import workloads
from nearfab.accelerator.streaming.layout import lay_out
from nearfab.core.chip import Chip
from nearfab.core.integer import lower
from nearfab.core.network import INPUT
from nearfab.toolchain.families import fabric_of

MOST_MULTIPLIERS = 40
"""In one layer, where there is a choice: small designs simulate sooner."""


def random_plan(network, seed, family=None):
    rng = np.random.default_rng(seed)
    family = family or str(rng.choice(["ice40", "ecp5"]))
    dsps, brams = rng.choice([0, 3, 100], 2).tolist()
    chip = Chip(family=family, luts=10**6, dsps=dsps, brams=brams, clock_mhz=50)
    lanes, foldings = {INPUT: network.input_shape[2]}, {}
    for workload in workloads(lower(network)):
        layer = workload.step.layer
        arriving = [lanes[name] for name in layer.inputs]
        options = []
        for folding in workload.foldings():
            if workload.accepts(folding.lanes, arriving):
                engine = workload.engine(folding, arriving, fabric_of(chip))
                size = sum(node.multipliers for node in engine.multiplies)
                if engine.gives.lanes:
                    options.append((max(size, MOST_MULTIPLIERS), folding, engine.gives.lanes))
        options = [option for option in options if option[0] == min(o[0] for o in options)]
        _, foldings[layer.name], lanes[layer.name] = options[rng.integers(len(options))]
    return lay_out(network, chip, foldings)
