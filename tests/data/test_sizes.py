import numpy as np
import pytest

from nearfab.core.dataset import Split
from nearfab.core.settings.data import DataSettings
from nearfab.data import LoadedDataset, load_dataset
from nearfab.data.sizes import choose_size, sizes_for
from tests.scenes import specks, textures


def test_sizes_keep_proportions_and_never_enlarge_or_swamp_memory():
    assert sizes_for((480, 640, 3), 200) == [(28, 36), (40, 56), (56, 72), (84, 112), (112, 148)]
    assert sizes_for((80, 80, 3), 200)[-1] == sizes_for((500, 500, 3), 150_000)[-1] == (64, 64)
    assert sizes_for((500, 500, 3), 1_000_000) == [(32, 32)]


@pytest.mark.parametrize(("telling", "side"), [(True, 32), (False, 64)])
def test_coarse_classes_stay_small_unless_neighbours_cannot_tell(telling, side):
    scenes = textures(90, side=96)
    labels = scenes.labels if telling else np.random.default_rng(0).permutation(scenes.labels)
    trials = choose_size(Split(scenes.images, labels), sizes_for((96, 96, 3), 90))
    assert [trial["size"] for trial in trials if trial["chosen"]] == [[side, side]]


def test_a_speck_gets_a_size_that_shows_it_from_training_images_alone(tmp_path):
    plates, blank = specks(100, (192, 256), speck=2), specks(20, (192, 256), speck=0, seed=1)
    arrays = {"x_train": plates.images, "y_train": plates.labels}
    np.savez(path := tmp_path / "plates.npz", **arrays, x_test=blank.images, y_test=blank.labels)
    data = load_dataset(path)
    (chosen,) = (trial for trial in data.sizes if trial["chosen"])
    assert chosen["size"] == list(data.shape[:2]) and data.shape[0] > 56
    assert chosen["false_labels"] < 0.05 < 0.3 < data.sizes[0]["false_labels"]
    data.save(tmp_path / "stored")
    assert LoadedDataset.load(tmp_path / "stored").sizes == data.sizes
    small = load_dataset(DataSettings(source=path, size=(28, 36)))
    assert not small.sizes and np.array_equal(small.train.labels, data.train.labels)
