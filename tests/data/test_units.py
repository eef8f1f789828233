"""Ranges belong to each channel, withstand wild values, and hold for whatever is predicted."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nearfab.core.errors import BadInput
from nearfab.core.preparation import Preparation
from nearfab.data import LoadedDataset
from nearfab.inference import prepared
from tests.data.forms import as_image, folders, load, npz, pictures, table

X, Y = pictures(120, (12, 12, 1))
RNG = np.random.default_rng(0)
WAVES = np.sin(np.arange(70) * (0.2 + 0.2 * Y[:, None]) + RNG.uniform(0, 6, (120, 1)))
WAVES = (WAVES + RNG.normal(0, 0.1, WAVES.shape))[..., None]
DIGITS = (X / 16).round()
"""From 0 to 16, as scikit-learn's are."""


def levels(loaded, channel=0):
    return len(np.unique(loaded.train.images[..., channel]))


def preparation_of(root, x):
    return load(npz(root, x=x, y=Y)).preparation


@pytest.mark.parametrize("shape", [(1, 70), (12, 12)])
@pytest.mark.parametrize("other", [(200, 2), (0.5, 0.1), (1e-3, 1e-4)])
def test_each_channel_has_its_own_range(tmp_path, shape, other):
    x = np.stack([RNG.normal(*each, (120, *shape)) for each in ((0.25, 0.01), other)], axis=-1)
    loaded = load(npz(tmp_path, x=x, y=Y))
    assert min(levels(loaded, 0), levels(loaded, 1)) > 150
    scale, offset = loaded.preparation.to_values()
    own = x[[int(name.split()[1]) for name in loaded.test_names]]
    assert (np.abs(loaded.test.images * scale + offset - own) <= 0.501 * scale).all()


def test_named_columns_are_channels(tmp_path):
    x = np.concatenate([WAVES, 200 + WAVES[::-1]], axis=2)
    header = [
        "time",
        "label",
        *(f"{name}{step}" for step in range(70) for name in ("volts", "kpa")),
    ]
    rows = [[at, Y[at], *x[at].ravel()] for at in range(120)]
    loaded = load(table(tmp_path / "a.csv", [header, *rows]))
    assert loaded.shape == (1, 70, 2)
    assert min(levels(loaded, 0), levels(loaded, 1)) > 200


WILD = {
    "hot float": (X / 255, np.s_[7, 3, 3], 200),
    "warm float": (X / 255, np.s_[7, 3, 3], 5),
    "hot 10-bit": (X.astype(np.uint16) * 4, np.s_[7, 3, 3], 65535),
    "stuck in every image": (X.astype(np.uint16) * 16, np.s_[:, 3, 3], 65535),
    "thermal": (20 + X / 17, np.s_[7, 3, 3], -9999),
    "dead frame": (20 + X / 17, np.s_[7], -9999),
    "dropout": (WAVES, np.s_[5, 10:22], -9999),
    "many dropouts": (WAVES, np.s_[::3, 10:14], -999),
    "spikes of any size": (WAVES, np.s_[:5, 9, 0], [9, 30, 100, 400, 1e30]),
}


@pytest.mark.parametrize("kind", WILD)
def test_wild_values_are_clipped_and_counted(tmp_path, kind):
    clean, where, value = WILD[kind]
    x = clean.copy()
    x[where] = value
    loaded = load(npz(tmp_path, x=x, y=Y))
    assert levels(loaded) > 200
    assert loaded.detail["clipped_values"] == x[where].size
    assert f"are clipped: {x[where].size}." in loaded.warnings[0]


def test_a_hot_pixel_in_a_16_bit_file(tmp_path):
    x = X.astype(np.uint16) * 4
    x[7, 3, 3] = 65535
    loaded = load(folders(tmp_path, x, Y))
    assert (loaded.preparation.ranges, loaded.clipped_values) == (((0, 1023),), 1)


def test_a_narrow_band_of_deep_values_keeps_its_contrast(tmp_path):
    assert levels(load(npz(tmp_path, x=X.astype(np.uint16) * 2 + 29_000, y=Y))) > 200


def test_a_sharp_peak_in_every_sample_is_not_wild(tmp_path):
    x = RNG.normal(0, 0.01, (120, 300, 1))
    x[:, 100, 0] += 1 + Y
    assert load(npz(tmp_path, x=x, y=Y)).clipped_values == 0


@pytest.mark.parametrize("x", [X * 1.0, X * 0.99, X / 255, X])
def test_no_result_depends_on_the_batch(tmp_path, x):
    preparation = preparation_of(tmp_path, x)
    dark = RNG.uniform(0, 0.9, x[:1].shape) * x.max() / 255
    alone = preparation.arrays(dark)
    assert np.array_equal(alone[0], preparation.arrays(np.r_[dark, x[:3]])[0])
    assert x.dtype == np.uint8 or alone.max() <= 1


@pytest.mark.parametrize(
    ("x", "other"),
    [
        (DIGITS, DIGITS / 16),
        (DIGITS, DIGITS * 255 / 16),
        (DIGITS, X),
        (DIGITS.astype(np.uint8), DIGITS / 16),
        (X * 1.0, X / 255),
        (X / 255, X * 1.0),
        (X.astype(np.uint16) * 16, X / 255),
        (20 + X / 17, 293 + X / 17),
        (WAVES, WAVES * 1000),
        (WAVES, WAVES / 9.81),
        (WAVES * (1, 1), WAVES * (1, 1000)),
    ],
)
def test_other_units_are_refused(tmp_path, x, other):
    preparation = preparation_of(tmp_path, x)
    preparation.arrays(x)
    preparation.arrays(x[:1] * 0 + x.min())
    for batch in other, other[:1]:
        with pytest.raises(BadInput, match="other units"):
            preparation.arrays(batch)


def test_a_whole_batch_of_faint_pictures_is_in_other_units(tmp_path):
    with pytest.raises(BadInput, match="other units"):
        preparation_of(tmp_path, X * 0.99).arrays(X / 300)


def test_image_files_suit_a_model_of_fractions_but_not_one_of_small_counts(tmp_path):
    as_image(X[0]).save(file := tmp_path / "a.png")
    assert np.array_equal(preparation_of(tmp_path, X / 255).file(file), X[0])
    with pytest.raises(BadInput, match=r"a\.png: it seems to be in other units"):
        preparation_of(tmp_path, DIGITS).file(file)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_signal_of_another_length_is_refused(tmp_path, channels):
    x = WAVES.repeat(channels, axis=2)
    preparation = preparation_of(tmp_path, x)
    assert len(prepared(x[0], preparation)[1]) == len(prepared(x[0].squeeze(), preparation)[1]) == 1
    longer = np.concatenate([x, x], axis=1)
    for samples in longer, longer[0], list(longer[:2]), longer.squeeze():
        with pytest.raises(BadInput, match="140 steps, but training had 70"):
            prepared(samples, preparation)


def test_a_spectrogram_is_not_stretched(tmp_path):
    x = X * 0.3 - 80
    with pytest.raises(BadInput, match="24x12, but training had 12x12"):
        preparation_of(tmp_path, x).arrays(np.concatenate([x, x], axis=1))


@given(st.sampled_from([1, 3]), st.sampled_from([1, 3, 8]))
def test_predict_takes_one_image_a_batch_or_a_list(channels, count):
    x, preparation = pictures(count, (8, 8, channels))[0], Preparation((8, 8, channels))
    images = list(map(as_image, x))
    for batch in x, list(x), iter(x), images, x.tolist(), [images[0], *x[1:]]:
        files, pixels = prepared(batch, preparation)
        assert files == [None] * count
        assert np.array_equal(pixels, x)
    for one in x[0], x[0].squeeze(), x[0].transpose(2, 0, 1), images[0], x[0].tolist():
        assert np.array_equal(prepared(one, preparation)[1], x[:1])
    photo = Image.new("RGB", (60, 48), "white")
    for one in photo, np.asarray(photo), np.asarray(photo)[..., 0]:
        assert prepared(one, preparation)[1].shape == (1, 8, 8, channels)


def test_predict_names_every_bad_sample(tmp_path):
    with pytest.raises(BadInput, match=r"(?s)a\.png.*image 1.*b\.npy"):
        prepared([tmp_path / "a.png", None, tmp_path / "b.npy"], Preparation((8, 8, 1)))
    assert prepared([], Preparation((8, 8, 1)))[0] == []


def test_a_dataset_in_format_1_means_the_same(tmp_path):
    for role in "train", "validation", "test":
        np.save(tmp_path / f"{role}_images.npy", X)
        np.save(tmp_path / f"{role}_labels.npy", Y)
    about = {"classes": list("abc"), "test_names": [], "digest": "d", "warnings": []}
    (tmp_path / "dataset.json").write_text(json.dumps(about))
    stored = {"format": 1, "shape": [12, 12, 1], "fit": "stretch", "planar": False, "clip": False}
    for ranges, samples in ([], X / 255), ([], X * 1.0), ([[-1, 1]], X / 127.5 - 1), ([[5, 9]], X):
        fields = stored | {"ranges": ranges, "stored_shape": [12, 12, 1]}
        (tmp_path / "preparation.json").write_text(json.dumps(fields))
        loaded = LoadedDataset.load(tmp_path)
        assert (loaded.digest, loaded.detail["left_out_of_test"]) == ("d", 0)
        assert np.array_equal(loaded.preparation.arrays(samples), X)
