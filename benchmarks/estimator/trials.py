"""Trains networks for the estimator's benchmarks, and remembers each result on disk."""

import argparse
import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import NamedTuple, Self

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


class Trial(NamedTuple):
    accuracy: float
    seconds: float
    losses: list[float]
    """On validation, and over the last epoch."""


class Trials:
    def __init__(self, dataset: str, method: Method, results: Path) -> None:
        self.dataset, self._method, self._folder = load_dataset(dataset), method, results
        results.mkdir(parents=True, exist_ok=True)

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self:
        return cls(arguments.dataset, Method(epochs=arguments.epochs), arguments.results)

    def run(self, name: str, recipe: Recipe, seeds: int = 1) -> Result:
        """Prints a line."""
        accuracies, seconds, _ = zip(*(self.once(recipe, s) for s in range(seeds)), strict=True)
        network = recipe.network(self.dataset.shape, len(self.dataset.classes))
        print(
            f"{name:12} {mean(accuracies):6.2f}% ({' '.join(f'{a:.2f}' for a in accuracies)})"
            f" {network.macs:11,} MACs {network.weight_count:7,} weights"
            f" {mean(seconds):4.0f} s  {describe(recipe)}",
            flush=True,
        )
        return Result(mean(accuracies), network.macs, mean(seconds))

    def once(self, recipe: Recipe, seed: int) -> Trial:
        """Trains the layers of `recipe` on the common schedule."""
        what = json.dumps([self.dataset.digest, describe(recipe), self._method.model_dump(), seed])
        path = self._folder / f"{hashlib.sha256(what.encode()).hexdigest()[:16]}.json"
        if not path.exists():
            from nearfab.nn.predict import predictor
            from nearfab.nn.train import train

            started = time.process_time()
            trained = train(Recipe(layers=recipe.layers), self.dataset, self._method, seed)
            seconds, last = time.process_time() - started, trained.history[-1]
            (logits,) = predictor(trained.model)(self.dataset.test.images)
            accuracy = 100 * np.mean(logits.argmax(axis=1) == self.dataset.test.labels)
            path.write_text(json.dumps(Trial(accuracy, seconds, [last.validation_loss, last.loss])))
        return Trial(*json.loads(path.read_text()))
