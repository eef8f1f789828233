import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.core.dataset import Split
from nearfab.core.duplicates import distinct_count, without_duplicates
from tests.synthetic import relit_copies


def photographs(count, classes=3, seed=0):
    images = np.random.default_rng(seed).integers(50, 200, (count, 8, 8, 1), np.uint8)
    return Split(images, np.arange(count) % classes)


@given(st.integers(30, 60), st.integers(1, 6), st.integers(0, 99))
def test_relit_copies_count_as_their_original(count, copies, seed):
    originals = photographs(count, seed=seed)
    every = relit_copies(originals, copies)
    assert distinct_count(every) == pytest.approx(count)
    np.testing.assert_array_equal(without_duplicates(every).images, every.images[:count])


def test_the_same_image_under_two_labels_is_kept_twice():
    images = photographs(30).images
    both = Split(np.concatenate([images, images]), np.repeat([0, 1], 30))
    assert len(without_duplicates(both)) == distinct_count(both) == 60


def test_flat_images_are_copies_only_if_they_are_equal():
    shades = np.uint8([7, 7, 9])[:, None, None, None] * np.ones((8, 8, 1), np.uint8)
    assert without_duplicates(Split(shades, np.zeros(3, int))).images[:, 0, 0, 0].tolist() == [7, 9]


def test_counting_stops_at_its_limit():
    assert distinct_count(photographs(70_000, classes=20)) == pytest.approx(60_000)
