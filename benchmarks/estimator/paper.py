"""The estimate against the paper's network for the same data, and the estimate's own cost.

python -m benchmarks.estimator.paper DATASET [--recipe fnn-mnist]
"""

import time

from benchmarks.estimator.trials import Trials, parser
from nearfab.core.board import load_board
from nearfab.core.recipe import load_recipe
from nearfab.estimate import estimate


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--recipe", help="fnn-mnist, fnn-cmu or fnn-coil")
    arguments = options.parse_args()
    trials = Trials.of(arguments)
    started = time.process_time()
    recipe = estimate(trials.dataset, load_board(arguments.board).chip).recipe
    seconds = time.process_time() - started
    ours = trials.run("estimate", recipe, arguments.seeds)
    print(f"Estimating took {seconds:.1f} CPU s: {seconds / ours.seconds:.0%} of one training.")
    if arguments.recipe:
        theirs = trials.run("paper", load_recipe(arguments.recipe), arguments.seeds)
        gap, share = ours.accuracy - theirs.accuracy, ours.macs / theirs.macs
        print(f"The estimate is {gap:+.2f} point from the paper's, with {share:.0%} of its MACs.")


if __name__ == "__main__":
    main()
