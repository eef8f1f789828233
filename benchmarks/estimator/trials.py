"""Trains networks for the estimator's benchmarks, and remembers each result on disk."""

import argparse
import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np

from nearfab.core.recipe import Recipe
from nearfab.core.settings.train import Method
from nearfab.data import load_dataset
from nearfab.estimate.explain import describe


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("dataset")
    made.add_argument("--board", default="icebreaker")
    made.add_argument("--epochs", type=int, help="the default is train's own")
    made.add_argument("--seeds", type=int, default=3)
    made.add_argument("--results", type=Path, default=Path("build/benchmarks/estimator"))
    return made


@dataclass(frozen=True)
class Result:
    accuracy: float
    """In percent, on the test split, averaged over the seeds."""
    macs: int
    seconds: float
    """Of CPU, for one training."""


class Trials:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.dataset = load_dataset(arguments.dataset)
        self._method, self._folder = Method(epochs=arguments.epochs), arguments.results
        self._folder.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, recipe: Recipe, seeds: int = 1) -> Result:
        """Trains the layers of `recipe` on the common schedule, and prints a line."""
        runs = [self._once(Recipe(layers=recipe.layers), seed) for seed in range(seeds)]
        network = recipe.network(self.dataset.shape, len(self.dataset.classes))
        accuracies, seconds = zip(*runs, strict=True)
        print(
            f"{name:12} {mean(accuracies):6.2f}% ({' '.join(f'{a:.2f}' for a in accuracies)})"
            f" {network.macs:11,} MACs {network.weight_count:7,} weights"
            f" {mean(seconds):4.0f} s  {describe(recipe)}",
            flush=True,
        )
        return Result(mean(accuracies), network.macs, mean(seconds))

    def _once(self, recipe: Recipe, seed: int) -> tuple[float, float]:
        what = [self.dataset.digest, describe(recipe), self._method.epochs, seed]
        path = self._folder / f"{hashlib.sha256(json.dumps(what).encode()).hexdigest()[:16]}.json"
        if not path.exists():
            from nearfab.nn.predict import predictor
            from nearfab.nn.train import train

            started = time.process_time()
            trained = train(recipe, self.dataset, self._method, seed)
            seconds = time.process_time() - started
            (logits,) = predictor(trained.model)(self.dataset.test.images)
            accuracy = 100 * np.mean(logits.argmax(axis=1) == self.dataset.test.labels)
            path.write_text(json.dumps([accuracy, seconds, what]))
        accuracy, seconds, _ = json.loads(path.read_text())
        return accuracy, seconds
