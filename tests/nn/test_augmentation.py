import numpy as np
import pytest

from nearfab.core.dataset import Split
from nearfab.core.settings.train import Method
from nearfab.nn.augmentation import choose_augmentation, moves_in_use
from tests.scenes import dials, spectra, textures


def chosen(split, scarcity=1.0, **asked):
    return choose_augmentation(Method(**asked), split, scarcity)[0]


def test_a_needle_is_shifted_but_hardly_turned():
    method = chosen(dials(400))
    assert method.rotation < 3 and method.shift == 0.075
    assert (method.flip, method.crop) == ("none", 1)


def test_a_peak_is_not_shifted_as_far_as_the_next():
    assert chosen(spectra(300)).shift * 256 < 3


def test_harm_to_two_classes_of_many_is_enough():
    apart, close = [20, 60, 100, 140, 180, 220], [20, 60, 100, 140, 180, 188]
    assert chosen(spectra(300, apart)).shift == 0.075
    assert chosen(spectra(300, close)).shift * 256 < 3


def test_scenes_are_flipped_and_cropped_the_more_the_fewer_they_are():
    few, many = chosen(textures(300)), chosen(textures(300), scarcity=0)
    assert (few.flip, few.crop, few.rotation) == ("horizontal", 0.6, 10)
    assert (many.flip, many.crop, many.rotation) == ("horizontal", 1, 0)


def test_two_classes_that_mirror_each_other_rule_out_flips():
    scenes = textures(400, classes=8)
    images, labels = scenes.images.copy(), scenes.labels.copy()
    left, right = np.flatnonzero(labels == 0).reshape(2, -1)
    images[left, :, :6] //= 2
    images[right, :, -6:] //= 2
    labels[right] = 8
    assert chosen(scenes).flip == "horizontal" and chosen(Split(images, labels)).flip == "none"


def test_neighbours_that_know_nothing_approve_no_flip_or_crop():
    scenes = textures(300)
    method = chosen(Split(scenes.images, np.random.default_rng(0).permutation(scenes.labels)))
    assert moves_in_use(method) == ["shift", "rotation", "zoom"]


def test_the_users_own_settings_stay():
    assert chosen(dials(200), rotation=30).rotation == 30
    assert chosen(textures(200), flip="none").flip == "none"


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_handful_of_images_is_no_trouble(count):
    assert chosen(textures(count)).flip == "none"
