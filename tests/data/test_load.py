"""Named datasets, fingerprints and the cache."""

import os
import subprocess
import sys

import numpy as np
import pytest

from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation
from nearfab.core.settings.data import DataSettings
from nearfab.data import LoadedDataset, fingerprint, load_dataset, save_arrays
from nearfab.data import cache as cache_module
from tests.data.forms import as_image, contents, expected, folders, load, npz, pictures, table

X, Y = pictures()


def test_the_embedded_sample():
    loaded = load_dataset()
    assert loaded.classes == tuple("0123456789")
    assert loaded.shape == (28, 28, 1)
    sizes = [len(loaded.train), len(loaded.validation), len(loaded.test)]
    assert sum(sizes) == 5000
    assert sizes == pytest.approx([3600, 400, 1000], rel=0.1)
    assert np.bincount(loaded.test.labels) == pytest.approx(100, rel=0.3)


@pytest.fixture
def stand_in_keras(tmp_path, monkeypatch):
    """Takes the place of Keras in the process that downloads, so that no host is contacted."""

    def install(body):
        (tmp_path / "keras.py").write_text(
            f"import numpy\nclass datasets:\n class fashion_mnist:\n  def load_data(): {body}\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


def test_a_download_explains_itself_when_offline(stand_in_keras):
    stand_in_keras("raise Exception('URL fetch failure: Name or service not known')")
    with pytest.raises(BadInput, match=r"download fashion-mnist \(URL fetch .* offline"):
        load("fashion-mnist")


def test_a_download_has_class_names_and_is_kept(tmp_path, stand_in_keras):
    x, y = pictures(60, classes=10)
    file = npz(tmp_path, x=x, y=y)
    stand_in_keras(f"x, y = numpy.load({str(file)!r}).values(); return (255 - x, y), (x, y)")
    loaded = load("fashion-mnist")
    assert loaded.classes[9] == "Ankle boot"
    assert contents(loaded, "test") == expected(x, np.array(loaded.classes)[y])
    stand_in_keras("raise OSError")
    assert load("fashion-mnist").digest == loaded.digest


def rewritten_with_its_old_time(root):
    file = root / "0" / "0.bmp"
    before = file.stat()
    as_image(255 - X[0]).save(file)
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the file clock ticks every few ms
        file.touch()
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        rewritten_with_its_old_time,
        lambda root: (root / "0" / "0.bmp").unlink(),
        lambda root: (root / "0" / "0.bmp").rename(root / "1" / "0.bmp"),
        lambda root: (root / "2").rename(root / "two"),
        lambda root: as_image(255 - X[0]).save(root / "0" / "new.png"),
    ],
)
def test_a_changed_folder_is_never_served_stale(tmp_path, change):
    settings = DataSettings(source=folders(tmp_path, X, Y, ".bmp"))
    stamp, digest = fingerprint(settings), load_dataset(settings).digest
    (tmp_path / "0" / ".DS_Store").write_text("junk")
    assert fingerprint(settings) == stamp
    change(tmp_path)
    assert fingerprint(settings) != stamp
    assert load_dataset(settings).digest != digest


def test_the_fingerprint_of_a_listing_covers_its_images(tmp_path):
    folders(tmp_path, X, Y, ".bmp")
    rows = [[f"{label}/{at}.bmp", label] for at, label in enumerate(Y)]
    settings = DataSettings(source=table(tmp_path / "list.csv", rows))
    stamp = fingerprint(settings)
    rewritten_with_its_old_time(tmp_path)
    assert fingerprint(settings) != stamp


def test_the_same_arrays_saved_again_keep_their_fingerprint(tmp_path):
    settings = DataSettings(source=save_arrays(tmp_path / "a.npz", x_train=X, y_train=Y))
    stamp = fingerprint(settings)
    save_arrays(tmp_path / "a.npz", x_train=X.copy(), y_train=Y, x_test=None)
    assert fingerprint(settings) == stamp
    save_arrays(tmp_path / "a.npz", x_train=X[1:], y_train=Y[1:])
    assert fingerprint(settings) != stamp


def test_loading_leaves_the_users_arrays_alone(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    load(tmp_path)
    assert np.array_equal(np.load(tmp_path / "x.npy"), X)


def test_a_second_load_decodes_nothing(tmp_path, monkeypatch):
    first = load(folders(tmp_path, X, Y))
    monkeypatch.delattr(Preparation, "decode")
    again = load(tmp_path)
    assert (again.digest, again.test_names) == (first.digest, first.test_names)
    assert again.preparation == first.preparation
    assert contents(load(tmp_path, seed=1, test_share=0.3)) == contents(first)


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, cache, monkeypatch):
    digest = load(folders(tmp_path, X, Y)).digest
    (entry,) = cache.iterdir()
    content = bytearray(entry.read_bytes())
    content[content.index(X[0].tobytes())] ^= 1
    entry.write_bytes(content)
    assert load(tmp_path).digest == digest
    monkeypatch.setenv("NEARFAB_CACHE", str(entry))
    assert load(tmp_path).digest == digest


def test_the_cache_is_bounded(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_ENTRIES", 2)
    source = npz(tmp_path, x=X, y=Y)
    for side in 4, 5, 6:
        load(source, size=(side, side))
    assert len(list(cache.iterdir())) == 2


def test_a_saved_dataset_comes_back_the_same(tmp_path):
    first = load(folders(tmp_path / "a", X, Y))
    first.save(tmp_path / "saved")
    again = LoadedDataset.load(tmp_path / "saved")
    assert contents(again) == contents(first)
    assert (again.detail, again.preparation) == (first.detail, first.preparation)


def test_loading_imports_nothing_heavy():
    script = "import sys, nearfab.data as d; d.load_dataset(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "numpy" in modules
    assert not {"tensorflow", "keras", "pandas", "sklearn"} & set(modules)
