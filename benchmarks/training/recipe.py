"""One recipe's test accuracy and wall time, on whichever backend and device is in use.

[KERAS_BACKEND=jax] python -m benchmarks.training.recipe RECIPE DATASET ['flip = "both"' ...]
"""

import argparse
import time
import tomllib
from pathlib import Path

import numpy as np

from nearfab.core.recipe import load_recipe
from nearfab.core.settings.train import Method
from nearfab.data import load_dataset
from nearfab.nn.predict import predictor
from nearfab.nn.train import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("dataset")
    parser.add_argument("settings", nargs="*", help="lines of a [train] table")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--save", type=Path, help="a .keras file for the last model")
    arguments = parser.parse_args()
    recipe, data = load_recipe(arguments.recipe), load_dataset(arguments.dataset)
    method = Method(**tomllib.loads("\n".join(arguments.settings)))
    for seed in range(arguments.seeds):
        started = time.perf_counter()
        trained = train(recipe, data, method, seed)
        seconds = time.perf_counter() - started
        (logits,) = predictor(trained.model)(data.test.images)
        print(
            f"{arguments.recipe}, seed {seed}, {len(trained.history)} epochs on {trained.device}: "
            f"{np.mean(logits.argmax(axis=1) == data.test.labels):.2%} in {seconds:.0f} s, of "
            f"which the first epoch took {trained.history[0].seconds:.0f} s",
            flush=True,
        )
        if arguments.save:
            trained.model.save(arguments.save)


if __name__ == "__main__":
    main()
