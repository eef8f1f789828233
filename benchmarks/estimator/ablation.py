"""What false neighbours contribute: the estimate again, with guesses in place of its measurements.

    python -m benchmarks.estimator.ablation DATASET [--epochs 2]

The guess for masks and units is 3x3 and 8. The guess for labels is a middling task: 20% false, and
twice that without position. With --seeds 0 the networks are only listed.
"""

from dataclasses import replace

from benchmarks.estimator.trials import Trials, parser
from nearfab.core.board import load_board
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.estimate import estimate
from nearfab.estimate.budget import budget_of
from nearfab.estimate.explain import describe
from nearfab.estimate.scaled import Task, scaled_candidates


def main() -> None:
    arguments = parser(__doc__).parse_args()
    trials, chip = Trials.of(arguments), load_board(arguments.board).chip
    data, budget = trials.dataset, budget_of(EstimateSettings(), chip)
    measured = estimate(data, chip).survey
    guessed = tuple(replace(level, mask=(3, 3), units=8) for level in measured.levels)
    unlabelled = replace(measured, false_labels=(0.2,), false_labels_anywhere=0.4)
    surveys = {
        "all": measured,
        "labels only": replace(measured, levels=guessed),
        "no labels": unlabelled,
        "neither": replace(unlabelled, levels=guessed),
    }
    for name, survey in surveys.items():
        task = Task(survey, data.shape, len(data.classes), len(data.train))
        found = scaled_candidates(task, budget)[0]
        if arguments.seeds:
            trials.run(name, found.recipe, arguments.seeds)
        else:
            size = f"{found.network.macs:11,} MACs {found.network.weight_count:7,} weights"
            print(f"{name:12} {size}  {describe(found.recipe)}")


if __name__ == "__main__":
    main()
