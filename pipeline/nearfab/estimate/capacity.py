"""What a design is expected to be worth.

Among small networks, error follows sqrt(MACs x weights), and a few traits that each multiply it by
a factor. `python -m benchmarks.estimator.capacity` fits their worths to trained networks.
"""

import math

import numpy as np

from nearfab.core.neighbours import reduced_pixels
from nearfab.core.network import Shape
from nearfab.estimate.rule import Array
from nearfab.estimate.skeletons import Skeleton
from nearfab.estimate.survey import Survey

FITTED = {
    "features": 0.1,
    "too few units": -0.4,
    "uneven growth": -0.2,
    "wrong depth": -1.0,
    "a level short": -0.9,
    "dropped edges": -1.0,
    "global max": -0.3,
    "global max where position matters": -0.3,
}
"""The logarithm of the capacity that one unit of each trait adds."""
_ASSUMED = {"too few features": -1.0, "position kept in vain": -1.0, "padding": -0.02}
"""For tasks unlike those of the fit, and for what padding costs in hardware."""
BLOCKS = {"strided": -0.35, "separable": -0.65, "residual": 0.03}
"""The same for each kind of block, from `python -m benchmarks.estimator.blocks`."""
_GROWTH = 1.8
"""The ratio between the widths of neighbouring levels which keeps their work about even."""


def pace(shape: Shape) -> float:
    """More pixels than 28x28 take more work for the same result. This is the inverse factor."""
    return min(28 * 28 / reduced_pixels(shape), 1)


class Designs:
    """A skeleton with each row of `widths`, which has a column for each level."""

    def __init__(
        self, skeleton: Skeleton, widths: Array, shape: Shape, classes: int, survey: Survey
    ) -> None:
        self._skeleton, self._widths = skeleton, widths
        self._classes, self._survey = classes, survey
        outputs = widths[:, list(skeleton.levels)]
        inputs = np.column_stack([np.full(len(widths), shape[2]), outputs[:, :-1]])
        kernels = inputs * outputs * [math.prod(conv.kernel) for conv in skeleton.convs]
        if skeleton.block == "separable":
            areas = [math.prod(conv.kernel) for conv in skeleton.convs[1:]]
            kernels[:, 1:] = inputs[:, 1:] * (outputs[:, 1:] + areas)
        self._features = skeleton.positions[-1] * widths[:, -1]
        head = self._features * classes
        self.macs = kernels @ skeleton.positions[:-1] + head
        self.weights = kernels.sum(axis=1) + head
        # A linear classifier's weights add little, and count only as a trait.
        self.size = np.sqrt(self.macs * pace(shape) * kernels.sum(axis=1))

    def traits(self) -> dict[str, Array | float]:
        skeleton, widths, survey = self._skeleton, self._widths, self._survey
        surveyed, convs = len(survey.levels), skeleton.convs
        needs = [survey.levels[min(level, surveyed - 1)].units for level in range(widths.shape[1])]
        depth = max(surveyed, 2) + np.maximum(0.5 * np.log2(self.size / 25_000), 0)
        is_global, matters = skeleton.head == "global", survey.position_matters
        takes_max = is_global and getattr(skeleton.steps[-1], "kind", "") == "max"
        enough = 6 * math.log2(self._classes)
        return {
            "features": np.log(self._features / 30),
            "too few units": np.maximum(np.log(needs / widths), 0).sum(axis=1),
            "uneven growth": np.square(np.diff(np.log(widths)) - math.log(_GROWTH)).sum(axis=1),
            "wrong depth": np.square(np.log(len(convs) / depth)),
            "a level short": max(surveyed - widths.shape[1], 0),
            "dropped edges": skeleton.dropped,
            "global max": takes_max,
            "global max where position matters": takes_max * np.clip(matters, -1, 1.5),
            "too few features": np.maximum(np.log(enough / self._features), 0),
            "position kept in vain": (not is_global) * np.clip(-0.3 - 0.5 * matters, 0, 0.6),
            "padding": sum(conv.padding == "same" for conv in convs),
            **{block: skeleton.block == block for block in BLOCKS},
        }

    def capacity(self) -> Array:
        worths = FITTED | _ASSUMED | BLOCKS
        return self.size * np.exp(sum(worths[name] * each for name, each in self.traits().items()))
