"""Fits the worth of each trait in `nearfab.estimate.capacity` to networks drawn from its space.

    python -m benchmarks.estimator.capacity DATASET... [--networks 36]

The target is the logarithm of the loss, on validation and in the last epoch of training. Each
dataset has its own offset and slope, and errors leave one network out.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.estimator.trials import Trials
from nearfab.core.neighbours import draw
from nearfab.core.settings.train import Method
from nearfab.data import load_dataset
from nearfab.estimate.capacity import FITTED, Designs
from nearfab.estimate.rule import Array
from nearfab.estimate.space import design_space
from nearfab.estimate.survey import survey

_MACS, _WEIGHTS = (120_000, 2_200_000), (2_500, 50_000)
_IMAGES_SEEN = 140_000


def observe(trials: Trials, count: int) -> Array:
    """A row for each network: the target, the logarithm of its size, and its traits."""
    data, random = trials.dataset, np.random.default_rng(0)
    found, classes = survey(draw(data.train, random), random), len(data.classes)
    space = design_space(data.shape, classes, found)
    small = (space.macs == space.macs.clip(*_MACS)) & (space.widths[:, 0] >= 4)
    odds = small & (space.weights == space.weights.clip(*_WEIGHTS))
    # Skeletons with many sets of widths, and costly networks, would crowd the others out.
    odds = odds / np.sqrt(np.bincount(space.skeleton, odds).clip(1)[space.skeleton] * space.macs)
    rows = []
    for index in random.choice(len(odds), count, p=odds / odds.sum()):
        skeleton = space.skeletons[space.skeleton[index]]
        widths = space.widths[index : index + 1, : skeleton.levels[-1] + 1]
        design = Designs(skeleton, widths, data.shape, classes, found)
        traits = design.traits()
        target = -np.log(trials.once(space.recipe(index), seed=0).losses).mean()
        rows.append(np.hstack([target, np.log(design.size), *(traits[name] for name in FITTED)]))
    return np.array(rows)


def fit(tables: list[Array], noise: Array) -> tuple[Array, Array, Array]:
    """The worths, their standard errors, and each dataset's root mean square error."""
    source = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    rows, lines = np.concatenate(tables), 2 * len(tables)

    def misses(values: Array) -> Array:
        offset, slope = values[:lines].reshape(2, -1)[:, source]
        foretold = offset + slope * (rows[:, 1] + rows[:, 2:] @ values[lines:])
        return (foretold - rows[:, 0]) / noise[source]

    found = least_squares(misses, np.full(lines + rows.shape[1] - 2, 0.1))
    inverse = np.linalg.pinv(found.jac)
    left_out = found.fun * noise[source] / (1 - np.diag(found.jac @ inverse))
    errors = np.sqrt(np.bincount(source, left_out**2) / np.bincount(source))
    return found.x[lines:], np.linalg.norm(inverse, axis=1)[lines:], errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--networks", type=int, default=36)
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks/estimator"))
    arguments = parser.parse_args()
    tables = []
    for dataset in arguments.datasets:
        epochs = max(round(_IMAGES_SEEN / len(load_dataset(dataset).train)), 1)
        trials = Trials(dataset, Method(epochs=epochs), arguments.results)
        tables.append(observe(trials, arguments.networks))
    *_, bare = fit([table[:, :2] for table in tables], np.ones(len(tables)))
    worths, spreads, errors = fit(tables, fit(tables, bare)[2])
    for (name, used), worth, spread in zip(FITTED.items(), worths, spreads, strict=True):
        print(f"{name:36} {worth:5.2f} +- {spread:.2f}, and {used:5.2f} is used")
    for dataset, before, after in zip(arguments.datasets, bare, errors, strict=True):
        print(f"{dataset}: the loss is foretold within {after:.1%}, and {before:.1%} by size alone")


if __name__ == "__main__":
    main()
