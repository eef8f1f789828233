"""The augmentation that false labels choose, against two fixed ones, on the estimated network.

python -m benchmarks.estimator.moves DATASET [--seeds 3]
"""

from benchmarks.estimator.trials import Trials, parser
from nearfab.core.board import load_board
from nearfab.core.settings.train import Method
from nearfab.data import load_dataset
from nearfab.estimate import estimate
from nearfab.nn.augmentation import NONE, moves_in_use
from nearfab.nn.schedule import with_defaults

EVERY = Method(shift=0.075, rotation=10, zoom=0.1, crop=0.6, flip="horizontal")


def main() -> None:
    arguments = parser(__doc__).parse_args()
    data = load_dataset(arguments.dataset)
    recipe = estimate(data, load_board(arguments.board).chip).recipe
    planned = with_defaults(Method(), data.train)
    chosen = Method(**planned.model_dump(include=NONE.model_fields_set))
    print("Chosen:", ", ".join(moves_in_use(chosen)) or "none")
    for name, moves in {"chosen": chosen, "none": NONE, "every move": EVERY}.items():
        method = Method(epochs=arguments.epochs).over(moves)
        Trials(arguments.dataset, method, arguments.results).run(name, recipe, arguments.seeds)


if __name__ == "__main__":
    main()
