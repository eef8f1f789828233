"""Whether the default design is wastefully large: it, and the best with a quarter of its MACs.

python -m benchmarks.estimator.quarter DATASET --board ulx3s-85f [--seeds 3]
"""

from functools import partial

from benchmarks.estimator.trials import Trials, parser
from nearfab.core.board import load_board
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.estimate import estimate
from nearfab.estimate.pilots import LEAST_VALIDATION
from nearfab.nn.train import train_briefly


def main() -> None:
    arguments = parser(__doc__).parse_args()
    trials, chip = Trials.of(arguments), load_board(arguments.board).chip
    data = trials.dataset
    pilot = partial(train_briefly, dataset=data, seed=0)
    default = estimate(
        data, chip, pilot=pilot if len(data.validation) >= LEAST_VALIDATION else None
    )
    quarter = estimate(data, chip, EstimateSettings(max_macs=default.chosen.network.macs // 4))
    trials.run("default", default.recipe, arguments.seeds)
    trials.run("a quarter", quarter.recipe, arguments.seeds)


if __name__ == "__main__":
    main()
