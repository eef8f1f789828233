"""The scaler's reference, against the way that training images are prepared."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

from nearfab.core.camera import SENSORS, View
from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation

FITS = ("crop", "stretch", "pad")


def test_every_size_has_whole_bins_of_one_weight():
    sizes = np.random.default_rng(0).integers(2, (241, 321), (100, 2)).tolist()
    for sensor, fit, size in product(SENSORS.values(), FITS, [*sizes, (2, 320), (240, 2)]):
        for axis in View(sensor, (*size, 1), fit).axes:
            assert np.diff(axis.ends, prepend=0).min() > 0 and axis.ends[-1] <= axis.length
            sums = axis.sums(np.ones(axis.length, np.uint8))
            assert sorted(sums) == [0] * axis.padding + [2**axis.shift] * (axis.size - axis.padding)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("shape", [(28, 28, 1), (96, 96, 3), (40, 100, 3)])
def test_a_photo_looks_as_it_does_in_training(shape, fit):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    photo = np.asarray(Image.fromarray(coarse).resize((640, 480), Image.Resampling.BICUBIC))
    (frame,) = View(SENSORS["ov7670"], shape, fit).through([photo])
    errors = {
        other: np.abs(Preparation(shape, other).sample(photo) - frame.astype(int)).mean()
        for other in FITS
    }
    # The black bars narrow the view a little.
    assert errors.pop(fit) < (7 if fit == "pad" else 3) and min(errors.values()) > 20


def test_what_a_sensor_cannot_give_is_refused():
    for shape, complaint in ((250, 250, 1), "Lower data.size"), ((1, 64, 3), "pictures"):
        with pytest.raises(BadInput, match=complaint):
            View(SENSORS["hm01b0"], shape)
