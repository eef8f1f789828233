"""The estimate against a random search under the same budget, and against two fixed networks.

    python -m benchmarks.estimator.search DATASET [--epochs 2]

The budget is the default one: the board, at the usual frame rate. The search keeps only networks
that use a fair part of it. Each trains once; the best one, the fixed networks and the estimate
then get more seeds. Results are kept in --results: delete them when training changes.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.estimator.trials import Trials, parser
from nearfab.core.board import load_board
from nearfab.core.dataset import Dataset
from nearfab.core.errors import BadInput
from nearfab.core.recipe import AnyStep, Conv, Dense, Pool, Recipe
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.estimate import estimate
from nearfab.estimate.budget import Budget, budget_of, costed, usual_rate

TINY = Recipe(layers=(Conv(units=8), Pool(), Conv(units=16), Pool(), Conv(units=24), Dense()))
_PADDED = [step for units in (12, 24, 32) for step in (Conv(units=units, padding="same"), Pool())]
MID = Recipe(layers=(*_PADDED, Dense()))
_LEAST_MACS, _LEAST_WEIGHTS = 200_000, 5_000


def random_recipe(random: np.random.Generator) -> Recipe:
    """Two to four levels of one or two convs, whose widths never fall, and one of three heads."""
    layers: list[AnyStep] = []
    for units in np.sort(random.choice([6, 8, 12, 16, 20, 24, 32, 48], random.integers(2, 5))):
        for _ in range(random.choice([1, 1, 2])):
            kernel, padding = int(random.choice([3, 3, 3, 5])), random.choice(["valid", "same"])
            layers.append(Conv(units=int(units), kernel=(kernel, kernel), padding=str(padding)))
        layers.append(Pool())
    head = ([], [Pool()], [Pool(size="global", kind="average")])[random.integers(3)]
    return Recipe(layers=(*layers[:-1], *head, Dense()))


def random_search(dataset: Dataset, budget: Budget) -> Iterator[Recipe]:
    random, shape, classes = np.random.default_rng(0), dataset.shape, len(dataset.classes)
    while True:
        recipe = random_recipe(random)
        try:
            network = recipe.network(shape, classes)
        except BadInput:
            continue
        fair = network.macs >= _LEAST_MACS and network.weight_count >= _LEAST_WEIGHTS
        if fair and budget.allows(costed(recipe, shape, classes, budget)):
            yield recipe


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--networks", type=int, default=16)
    arguments = options.parse_args()
    trials, chip = Trials.of(arguments), load_board(arguments.board).chip
    dataset = trials.dataset
    budget = budget_of(EstimateSettings(), chip)
    budget = replace(budget, frames_per_second=usual_rate(dataset.shape, chip))
    drawn = itertools.islice(random_search(dataset, budget), arguments.networks)
    best = max(drawn, key=lambda recipe: trials.run("random", recipe).accuracy)
    searched = trials.run("best random", best, arguments.seeds)
    ours = trials.run("estimate", estimate(dataset, chip).recipe, arguments.seeds)
    print(f"The estimate is {ours.accuracy - searched.accuracy:+.2f} point from the search's best.")
    for name, recipe in ("tiny", TINY), ("mid", MID):
        # A network with more MACs cannot win on both counts, so one seed will do.
        cheaper = recipe.network(dataset.shape, len(dataset.classes)).macs < ours.macs
        fixed = trials.run(name, recipe, arguments.seeds if cheaper else 1)
        print(f"{name} is better on both counts: {cheaper and fixed.accuracy > ours.accuracy}")


if __name__ == "__main__":
    main()
