from types import SimpleNamespace

import numpy as np
import pytest

from nearfab.estimate.budget import Candidate
from nearfab.estimate.pilots import corrected

MEGA = 1_000_000


def design(macs):
    """Its recipe and its capacity are both just its size."""
    return Candidate(macs, SimpleNamespace(macs=macs), None, capacity=macs)


@pytest.mark.parametrize(
    ("start", "accuracies", "images", "end"),
    [
        (16, {1: 0.70, 4: 0.76}, 5000, 16),
        (16, {0.25: 0.96, 1: 0.977, 4: 0.979}, 5000, 4),
        (16, {0.25: 0.99, 1: 0.99, 4: 0.99}, 5000, 1),
        (16, {1: 0.976, 4: 0.978}, 500, 16),  # The same gain, but it could be luck.
        (1, {}, 5000, 1),
    ],
)
def test_a_design_shrinks_while_pilots_show_little_to_gain(start, accuracies, images, end):
    trained = []

    def pilot(macs):
        trained.append(macs / MEGA)
        return np.arange(images) < round(accuracies[macs / MEGA] * images)

    chosen = corrected(design(start * MEGA), design, pilot)
    assert chosen.network.macs == end * MEGA and sorted(trained) == list(accuracies)
    assert {macs / MEGA: accuracy for macs, accuracy in chosen.pilots} == accuracies
