"""A sweep's front against a plain run, and against a random search with twice the CPU time.

    python -m benchmarks.explore.front DATA OUT [--board NAME] [--trials N] [--set KEY=VALUE]

The random search draws plain conv stacks and bit widths, skips those that do not fit, and takes the
others through the same stages. Each side's front is picked on validation accuracy, and then scored
on test accuracy, as the area that it wins over a common floor.
"""

import argparse
import itertools
import os
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

from nearfab import api
from nearfab.core.errors import NearfabError
from nearfab.core.recipe import AnyStep, Conv, Dense, Pool, Recipe
from nearfab.explore.choice import Point, hypervolume, on_front
from nearfab.explore.sweep import explore
from nearfab.explore.tasks import planned_firmware
from nearfab.runner.options import RememberedOptions
from nearfab.runner.overrides import parse_assignment
from nearfab.runner.request import as_remembered
from nearfab.runner.result import existing

Trial = dict[str, Any]


def cpu_seconds() -> float:
    """Of this process, and of those that it has waited for."""
    return sum(os.times()[:4])


def quantized(data: str, out: Path, **options: Any) -> Trial:
    figures = api.quantize(data, out=out, quiet=True, **options).report["stages"]["quantize"]
    folder = existing(out)
    return figures | planned_firmware(as_remembered(folder, RememberedOptions.of(folder)))


def random_trial(draw: random.Random, out: Path) -> tuple[Path, dict[str, Any]]:
    layers: list[AnyStep] = []
    units = draw.choice([2, 4, 6, 8, 12, 16])
    for _ in range(draw.randint(1, 3)):
        layers += [Conv(units=units, padding=draw.choice([0, 1])), Pool()]
        units = round(units * draw.choice([1, 1.5, 2]) / 2) * 2
    Recipe(layers=(*layers, Dense())).save(path := out.with_suffix(".toml"))
    widths = {"weight_bits": draw.randint(2, 6), "activation_bits": draw.randint(3, 6)}
    return path, draw.choice([{}, widths | {"method": "training", "max_loss": 100}])


def front(trials: list[Trial]) -> list[Point]:
    seen = [(trial["frames_per_second"], trial["validation_accuracy"]) for trial in trials]
    pairs = zip(trials, seen, strict=True)
    return sorted((at[0], trial["accuracy"]) for trial, at in pairs if on_front(at, seen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--board", default="icebreaker")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    data, out, board = arguments.data, arguments.out, arguments.board
    settings = dict(map(parse_assignment, arguments.set))
    out.mkdir(parents=True)

    started = cpu_seconds()
    swept = explore(data, [board], out / "sweep", {"settings": settings}, arguments.trials)
    budget, started = cpu_seconds() - started, cpu_seconds()
    draw, drawn = random.Random(0), []
    for number in itertools.takewhile(
        lambda _: cpu_seconds() - started < 2 * budget, itertools.count()
    ):
        recipe, widths = random_trial(draw, folder := out / f"random{number}")
        its = settings | {f"quantize.{name}": value for name, value in widths.items()}
        with suppress(NearfabError):
            drawn.append(quantized(data, folder, model=recipe, board=board, settings=its))
    spent = {"sweep": budget, "random": cpu_seconds() - started}
    trials = {"sweep": swept["trials"], "random": drawn}
    trials["plain run"] = [quantized(data, out / "plain", board=board, settings=settings)]

    fronts = {name: front(its) for name, its in trials.items()}
    rates, accuracies = zip(*itertools.chain(*fronts.values()), strict=True)
    floor = min(rates) / 2, min(accuracies) - 0.01
    for name, points in fronts.items():
        cost = f", {spent[name]:.0f} CPU s" if name in spent else ""
        print(f"{name}: {len(trials[name])} trials{cost}, area {hypervolume(points, floor):.2f}")
        print(*(f"  {accuracy:.2%} at {rate:,.0f} frames/s" for rate, accuracy in points), sep="\n")


if __name__ == "__main__":
    main()
