"""What each kind of block is worth: its best design for a number of MACs, against plain convs.

    python -m benchmarks.estimator.blocks DATASET [--macs 1000000] [--epochs 3] [--seeds 1]

Two plain designs give the slope of validation loss over capacity. A block's worth is the logarithm
of the capacity that would explain its own loss, over the capacity that it has without that worth.
"""

import math
from statistics import mean

import numpy as np

from benchmarks.estimator.trials import Trials, parser
from nearfab.core.neighbours import draw
from nearfab.estimate.capacity import BLOCKS
from nearfab.estimate.skeletons import Block
from nearfab.estimate.space import design_space
from nearfab.estimate.survey import survey


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--macs", type=int, default=1_000_000)
    options.add_argument("--weights", type=int, default=25_000)
    arguments = options.parse_args()
    trials, random = Trials.of(arguments), np.random.default_rng(0)
    data = trials.dataset
    found = survey(draw(data.train, random), random)

    def trained(block: Block, share: float = 1) -> tuple[float, float]:
        """The logarithms of the design's capacity and of its loss."""
        space = design_space(data.shape, len(data.classes), found, block=block)
        fits = (space.macs <= share * arguments.macs) & (space.weights <= share * arguments.weights)
        recipe = space.recipe(index := int((space.capacity * fits).argmax()))
        trials.run(block, recipe, arguments.seeds)
        loss = mean(trials.once(recipe, seed).losses[0] for seed in range(arguments.seeds))
        return math.log(space.capacity[index]) - BLOCKS.get(block, 0), math.log(loss)

    (small, small_loss), (plain, plain_loss) = trained("plain", 1 / 4), trained("plain")
    slope = (plain_loss - small_loss) / (plain - small)
    others: tuple[Block, ...] = ("strided", "separable", "residual")
    for block in others:
        capacity, loss = trained(block)
        print(f"{'':12} worth {(loss - plain_loss) / slope + plain - capacity:.2f}", flush=True)


if __name__ == "__main__":
    main()
