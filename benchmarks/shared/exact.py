"""Random networks on the shared engine, from each kind of memory.

python -m benchmarks.shared.exact [COUNT] [FIRST_SEED] [--board NAME]...

Each network runs twice: at the core's ports with every stream stalling, and, where the board has a
flash, through the simulated board with its memories' pins. These networks would mostly be
resident, so a random half of those passes is streamed. Networks that share an engine share its
build.
"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.shared.plan import ArraySize, SharedPlan
from nearfab.accelerator.shared.search import lay_out
from nearfab.core import reference
from nearfab.core.board import Board, load_board
from nearfab.core.integer import lower
from nearfab.core.ports import CORE_PORTS, RESIDENT_PROGRAM, STREAMED_PROGRAM
from nearfab.shell.design import Design, write_design
from nearfab.shell.store import image
from nearfab.sim.connect import open_device
from nearfab.sim.core import CoreSimulation
from nearfab.toolchain.loader import WEIGHTS_FILE
from tests.strategies import EXTRA_BLOCKS, random_images, random_network

ARRAYS = {"icebreaker": (4, 8), "ulx3s-85f": (8, 16), "orangecrab-25f": (4, 4)}
"""SPRAM and flash; block RAM and SDRAM; and a program that is built into the bitstream."""
SHAPES = ((9, 11, 1), (8, 7, 3), (12, 6, 2), (1, 11, 2))
IMAGES = 6


class Bench:
    def __init__(self, board: Board, folder: Path) -> None:
        self._board, self._folder = board, folder
        self._designs: dict[object, Design] = {}

    def faults(self, seed: int) -> list[str]:
        network = random_network(seed, shape=SHAPES[seed % len(SHAPES)], extra=EXTRA_BLOCKS)
        lanes, units = ARRAYS[self._board.name]
        # An engine with unusually wide weights outgrows the smallest chip, but can be simulated.
        chip = self._board.chip.model_copy(update={"luts": 10**6, "brams": 1000})
        plan = lay_out(lower(network), Limits(chip), ArraySize(lanes=lanes, units=units))
        images = random_images(network.input_shape, IMAGES, seed)
        found, rtl = {}, self._folder / "built-in"
        if plan.memories:
            # The resident RAM is sized for the plan's own choice, and must not be left empty.
            streamed = np.array(plan.streamed)
            free = np.flatnonzero(~streamed)[:-1]
            streamed[free] = np.random.default_rng(seed).random(len(free)) < 0.5
            rtl = self._load(replace(plan, streamed=streamed.tolist()))
            with open_device(rtl, self._board) as device:
                found["board"] = device.logits(images)
        else:
            plan.write(rtl)
        found["stalls"] = CoreSimulation(rtl).run(images, 0.3, 0.7, seed).logits
        expected = reference.logits(network, images)
        return [name for name, logits in found.items() if not np.array_equal(logits, expected)]

    def _load(self, plan: SharedPlan) -> Path:
        """A folder with the plan's engine, and its program in the flash."""
        key = (plan.spec, plan.memories)
        if key not in self._designs:
            plan.write(folder := self._folder / str(len(self._designs)))
            self._designs[key] = write_design(folder, self._board, folder)
        design = self._designs[key]
        plan.write_program(design.folder)
        (design.folder / CORE_PORTS).write_text(plan.ports.model_dump_json())
        parts = (
            (design.folder / name).read_bytes() for name in (RESIDENT_PROGRAM, STREAMED_PROGRAM)
        )
        weights = image.weights_image(design.spec.design, plan.ports, *parts)
        (design.folder / WEIGHTS_FILE).write_bytes(weights)
        loaded = replace(
            design,
            spec=replace(design.spec, ports=plan.ports),
            weights=image.identity(weights),
            latency_cycles=4 * plan.latency_cycles,
        )
        loaded.save_info(design.planned)
        return design.folder


def main(
    count: Annotated[int, typer.Argument()] = 200,
    first_seed: Annotated[int, typer.Argument()] = 0,
    board: list[str] | None = None,
) -> None:
    failed = False
    for name in board or ARRAYS:
        started, exact = sum(os.times()[:4]), 0
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(load_board(name), Path(folder))
            for seed in range(first_seed, first_seed + count):
                if faults := bench.faults(seed):
                    print(f"{name}, seed {seed}: differs with {' and '.join(faults)}", flush=True)
                exact += not faults
        seconds = sum(os.times()[:4]) - started
        print(f"{name}: {exact} of {count} networks exact, in {seconds:.0f} CPU s", flush=True)
        failed |= exact < count
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
