import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation, oriented

sides = st.integers(5, 19)
channels = st.sampled_from([1, 3])


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


@given(
    sides,
    sides,
    channels,
    st.tuples(sides, sides, channels),
    st.sampled_from(["stretch", "crop", "pad"]),
)
def test_a_file_and_its_array_are_prepared_alike(
    tmp_path_factory, height, width, depth, shape, fit
):
    pixels, file = noise(height, width, depth), tmp_path_factory.mktemp("image") / "a.png"
    Image.fromarray(pixels.squeeze()).save(file)
    preparation = Preparation(shape, fit)
    assert preparation.file(file).shape == shape
    assert np.array_equal(preparation.file(file), preparation.arrays(pixels[None])[0])


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_clear_background_stays_visible(tmp_path, ink):
    drawing = np.full((4, 4, 4), ink, np.uint8)
    drawing[..., 3] = 255 * np.eye(4)
    Image.fromarray(drawing).save(tmp_path / "a.png")
    preparation = Preparation((4, 4, 1))
    wanted = np.where(np.eye(4), ink, 255 - ink)[..., None]
    assert np.array_equal(preparation.file(tmp_path / "a.png"), wanted)
    both = np.stack([drawing, np.zeros_like(drawing) + np.uint8([0, 0, 0, 255])])
    assert np.array_equal(preparation.arrays(both)[0], wanted)


def test_fractions_that_overshoot_are_still_fractions():
    values = np.array([[0, 0.5, 1.02, -0.01]])
    assert Preparation((1, 4, 1)).arrays(values).ravel().tolist() == [0, 128, 255, 0]


def test_only_a_range_that_the_user_chose_clips_most_values():
    values, window = np.array([[-1000, 0, 100, 3000]]), ((0, 100),)
    chosen = Preparation((1, 4, 1), ranges=window, clip=True)
    assert chosen.arrays(values).ravel().tolist() == [0, 0, 255, 255]
    with pytest.raises(BadInput, match="-1000 to 3000"):
        Preparation((1, 4, 1), ranges=window).arrays(values)


@pytest.mark.parametrize(
    ("stored", "shape"),
    [
        ((28, 28), (28, 28, 1)),
        ((1, 28, 20), (28, 20, 1)),
        ((3, 32, 30), (32, 30, 3)),
        ((32, 30, 6), (32, 30, 6)),
        ((128, 9), (1, 128, 9)),
        ((9, 128), (1, 128, 9)),
        ((1, 128, 9), (1, 128, 9)),
        ((128, 9, 1), (128, 9, 1)),
        ((187, 1), (1, 187, 1)),
    ],
)
def test_layouts(stored, shape):
    assert oriented(noise(2, *stored), None).shape == (2, *shape)


def test_saving_and_a_newer_format(tmp_path):
    file = tmp_path / "preparation.json"
    preparation = Preparation((1, 9, 2), "pad", ((-1.5, 2), (0, 7)), True, (1, 18, 2))
    preparation.save(file)
    assert Preparation.load(file) == preparation
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    with pytest.raises(BadInput, match="upgrade nearfab"):
        Preparation.load(file)
