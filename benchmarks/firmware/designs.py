"""Networks with typical random weights, compiled and checked against the reference."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nearfab.accelerator.plan import Plan
from nearfab.accelerator.planner import find_plan
from nearfab.accelerator.sketch import sketch
from nearfab.core import reference
from nearfab.core.board import Board, load_board
from nearfab.core.network import Network, Shape
from nearfab.core.recipe import Recipe, load_recipe
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.sim.core import CoreSimulation, Results

Step = dict[str, Any]
POOL: Step = {"type": "pool"}
MEAN: Step = {"type": "pool", "kind": "average", "size": "global"}
CLASSIFIER: Step = {"type": "dense"}


def conv(units: int, kernel: int | tuple[int, int] = 3, **more: Any) -> Step:
    return {"type": "conv", "units": units, "kernel": kernel, **more}


def same(units: int, **more: Any) -> Step:
    return conv(units, padding="same", **more)


def network(model: str | list[Step], shape: Shape, classes: int, *bits: int) -> Network:
    """`bits` are the weights' and the activations' widths."""
    if isinstance(model, str):
        recipe = load_recipe(model)
    else:
        recipe = Recipe.parse({"layers": [*model, CLASSIFIER]}, "benchmark")
    return sketch(recipe.network(shape, classes), *bits)


def yardstick() -> Network:
    return network("yardstick", (28, 28, 1), 10, 8, 8)


def varied() -> dict[str, Network]:
    residual = [same(8, name="stem"), same(8), same(8, activation="linear")]
    residual += [{"type": "add", "skip": "stem"}, POOL, conv(16, stride=2), MEAN]
    separable = [conv(8, stride=2), same(8, groups=8), conv(16, 1)]
    separable += [conv(16, groups=16, stride=2), conv(32, 1), MEAN]
    overlapping = {"type": "pool", "size": 3, "stride": 2}
    hidden = {"type": "dense", "units": 24}
    return {
        "three-conv": network([conv(8), POOL, conv(16), POOL, conv(24)], (28, 28, 1), 10, 4, 6),
        "padded": network([same(12), POOL, same(24), POOL, same(32), POOL], (28, 28, 1), 10, 4, 5),
        "separable": network(separable, (32, 32, 3), 10, 6, 8),
        "residual": network(residual, (16, 16, 3), 10, 5, 8),
        "signal": network(
            [conv(8, (1, 9), stride=(1, 2)), conv(12, (1, 5), stride=(1, 4))], (1, 256, 2), 4, 8, 8
        ),
        "odd-kernels": network(
            [conv(7, (4, 6)), overlapping, conv(9, (5, 3)), overlapping], (30, 32, 1), 20, 3, 4
        ),
        "perceptron": network([hidden], (16, 16, 1), 10, 4, 8),
        "lenet5": network("lenet5", (28, 28, 1), 10, 4, 8),
        "colour": network(
            [conv(16), conv(16), POOL, conv(32), POOL, conv(32)], (32, 32, 3), 100, 4, 6
        ),
        "two-bit": network([conv(16, 5, stride=2), conv(32, stride=2)], (28, 28, 1), 10, 2, 4),
    }


@dataclass(frozen=True)
class Design:
    board: Board
    plan: Plan
    rtl: Path
    simulated: Results
    mismatches: int


def compile_design(model: Network, board_name: str, folder: Path, **goal: Any) -> Design:
    board = load_board(board_name)
    plan = find_plan(model, board.chip, FirmwareSettings(**goal))
    plan.write(folder / "rtl")
    images = random_images(model, 32)
    simulated = CoreSimulation(folder / "rtl").run(images)
    wrong = (simulated.logits != reference.logits(model, images)).any(axis=1)
    return Design(board, plan, folder / "rtl", simulated, int(wrong.sum()))


def random_images(model: Network, count: int) -> np.ndarray:
    images = np.random.default_rng(0).integers(0, 256, (count, *model.input_shape), np.uint8)
    images[0], images[1] = 0, 255
    return images


def row(*cells: object) -> None:
    texts = (f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def heading(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))
