"""Ordinary layouts are read as they are meant. Doubtful ones are refused, with both readings."""

import json
import shutil

import numpy as np
import pytest

from tests.data.forms import as_image, contents, expected, folders, load, npz, pictures, table
from tests.data.test_refusals import refused

X, Y = pictures(60, classes=2)
PETS = np.array(["cat", "dog"])[Y]
RNG = np.random.default_rng(0)


def save(root, names, images=X):
    for name, image in zip(names, images, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        as_image(image).save(root / name)
    return root


@pytest.mark.parametrize("role", ["val", "test"])
@pytest.mark.parametrize(
    ("images", "labels"),
    [("{}_images", "{}_labels.csv"), ("images/{}", "{}.csv"), ("{}", "labels-{}.csv")],
)
def test_each_table_reads_its_own_folder(tmp_path, role, images, labels):
    for name, rows in ("train", np.s_[:30]), (role, np.s_[30:]):
        save(tmp_path / images.format(name), [f"{at}.png" for at in range(30)], X[rows])
        listed = [[f"{at}.png", pet] for at, pet in enumerate(PETS[rows])]
        table(tmp_path / labels.format(name), [["file", "label"], *listed])
    loaded = load(tmp_path)
    assert contents(loaded) == expected(X, PETS)
    assert contents(loaded, {"val": "validation"}.get(role, role)) == expected(X[30:], PETS[30:])


def test_one_table_for_two_folders_with_the_same_names(tmp_path):
    roles = ["train"] * 30 + ["test"] * 30
    save(tmp_path, [f"{role}/{at % 30}.png" for at, role in enumerate(roles)])
    rows = [[f"{at % 30}.png", PETS[at], role] for at, role in enumerate(roles)]
    loaded = load(table(tmp_path / "all.csv", [["file", "label", "split"], *rows]))
    assert contents(loaded, "test") == expected(X[30:], PETS[30:])
    refused(
        "images in .*test or those in .*train", table(tmp_path / "all.csv", [r[:2] for r in rows])
    )


def test_splits_inside_the_classes_are_kept(tmp_path):
    roles = ["train"] * 40 + ["val"] * 8 + ["test"] * 12
    loaded = load(save(tmp_path, [f"{PETS[at]}/{roles[at]}/{at}.png" for at in range(60)]))
    assert contents(loaded, "validation") == expected(X[40:48], PETS[40:48])
    assert contents(loaded, "test") == expected(X[48:], PETS[48:])
    assert not loaded.warnings
    refused("dog/1.png is in neither", save(tmp_path, ["dog/1.png"], X[:1]))


@pytest.mark.parametrize(
    "names",
    [
        ("freight_train", "passenger_train"),
        ("covid_test", "pregnancy_test"),
        ("invalid", "valid"),
        ("dev_board", "test_probe", "wire"),
    ],
)
def test_class_names_may_hold_the_word_of_a_split(tmp_path, names):
    assert load(folders(tmp_path, X, np.resize(names, 60))).classes == names


def test_train_with_subfolders_beside_another_folder_is_doubtful(tmp_path):
    save(tmp_path, [f"{('bus', 'train')[Y[at]]}/day{at % 3}/{at}.png" for at in range(60)])
    refused("may be the train split .* or a class", tmp_path)
    assert load(tmp_path, classes=("bus", "train")).classes == ("bus", "train")


def test_classes_named_like_two_splits_are_doubtful(tmp_path):
    names = "freight_train", "pregnancy_test"
    refused("may be the train split .* or a class", folders(tmp_path, X, np.resize(names, 60)))
    assert load(tmp_path, classes=names).classes == names


@pytest.mark.parametrize("header", [["x", "y", "species"], ["age", "y", "species"]])
def test_y_is_not_the_label_beside_another_candidate(tmp_path, header):
    save(tmp_path, [f"{at}.png" for at in range(60)])
    rows = [[f"{at}.png", at % 7, at % 5, PETS[at]] for at in range(60)]
    source = table(tmp_path / "a.csv", [["file", *header], *rows])
    refused("'y' or 'species'", source)
    assert load(source, label_column="species").classes == ("cat", "dog")


def test_x_and_y_alone_are_the_image_and_its_label(tmp_path):
    save(tmp_path, [f"{at}.png" for at in range(60)])
    rows = [[f"{at}.png", Y[at]] for at in range(60)]
    assert contents(load(table(tmp_path / "a.csv", [["x", "y"], *rows]))) == expected(X, Y)


def test_a_file_has_one_label(tmp_path):
    save(tmp_path, [f"{at}.png" for at in range(60)])
    rows = [[f"{at}.png", PETS[at]] for at in range(60)]
    assert contents(load(table(tmp_path / "a.csv", rows + rows[:5]))) == expected(X, PETS)
    refused("line 61: '0.png' is both", table(tmp_path / "a.csv", [*rows, ["0.png", "dog"]]))


@pytest.mark.parametrize(
    "labels",
    [RNG.uniform(-1, 1, 60).round(1), np.arange(60) % 7 * 5 - 15, RNG.integers(18, 80, 60)],
)
def test_measurements_are_not_classes(tmp_path, labels):
    save(tmp_path, [f"{at}.png" for at in range(60)])
    rows = [[f"{at}.png", label] for at, label in enumerate(labels)]
    refused("look like measurements, not classes", table(tmp_path / "a.csv", rows))
    refused("look like measurements, not classes", npz(tmp_path, x=X, y=labels))


def test_numbers_can_be_declared_classes(tmp_path):
    sizes = np.array([0.5, 1.5])[Y]
    assert load(npz(tmp_path, x=X, y=sizes), classes=("1.5", "0.5")).classes == ("1.5", "0.5")
    assert load(folders(tmp_path / "f", X, sizes)).classes == ("0.5", "1.5")
    assert load(npz(tmp_path, x=X, y=2 * Y - 1)).classes == ("-1", "1")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("user,timestamp,ax,ay,az,label", lambda at, v: [at // 150, 20 * at, *v]),
        ("x,y,z,activity", lambda at, v: v),
        ("", lambda at, v: [at // 150, 20 * at, *v]),
        (
            ",".join(["time", *(f"ch{n}" for n in range(32)), "label"]),
            lambda at, v: [at, *np.sin(at / 20 + np.arange(32))],
        ),
        ("left,right,label", lambda at, v: [np.sin(at / 20), np.cos(at / 30) + v[0] / 100]),
    ],
)
def test_a_log_must_be_cut_into_windows(tmp_path, header, row):
    rows = [[*row(at, RNG.normal(size=3)), ("sit", "run")[at // 100 % 2]] for at in range(300)]
    refused("cut the log into windows", table(tmp_path / "a.csv", [[header], *rows]))


def test_a_table_of_features_is_no_log(tmp_path):
    rows = [[*RNG.normal(3 * (at // 50), 1, 3), "abc"[at // 50]] for at in range(150)]
    source = table(tmp_path / "a.csv", [["length", "width", "mass", "label"], *rows])
    assert load(source).shape == (1, 3, 1)


@pytest.mark.parametrize(
    "name", ["{pet}.{at}", "{pet}_{at:03}", "{pet} ({at})", "{pet}{at}", "{at}-{pet}"]
)
@pytest.mark.parametrize("inside", ["", "train/", "photos/"])
def test_labels_in_file_names(tmp_path, name, inside):
    save(tmp_path, [f"{inside}{name.format(pet=PETS[at], at=at)}.png" for at in range(60)])
    assert contents(load(tmp_path)) == expected(X, PETS)


@pytest.mark.parametrize("names", [("IMG_{}", "DSC_{}"), ("0_{}", "1_{}"), ("train_{}", "test_{}")])
def test_names_that_are_no_labels(tmp_path, names):
    save(tmp_path, [f"{names[at % 2].format(at)}.png" for at in range(60)])
    refused("no labels", tmp_path)


@pytest.mark.parametrize("relabelled", [False, True])
def test_an_edge_impulse_export(tmp_path, relabelled):
    labels = np.array(["lamp", "plant"])[Y] if relabelled else PETS
    for role, rows in ("training", range(48)), ("testing", range(48, 60)):
        names = [f"{PETS[at]}.{role[:2]}{at}.png" for at in rows]
        save(tmp_path / "a" / role, names, X[rows])
        files = [
            {"path": n, "label": {"label": x}} for n, x in zip(names, labels[rows], strict=True)
        ]
        (tmp_path / "a" / role / "info.labels").write_text(json.dumps({"files": files}))
    loaded = load(shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path / "a"))
    assert contents(loaded, "test") == expected(X[48:], labels[48:])
    assert contents(loaded) == expected(X, labels)


@pytest.mark.parametrize("pack", [lambda row: " ".join(map(str, row)), lambda row: f'"{row}"'])
@pytest.mark.parametrize("header", [True, False])
def test_all_pixels_in_one_column(tmp_path, pack, header):
    rows = [[Y[at], pack(X[at].ravel().tolist())] for at in range(60)]
    if header:
        usage = ["Training"] * 40 + ["PublicTest", "PrivateTest"] * 10
        rows = [
            ["emotion", "pixels", "Usage"],
            *([*r, u] for r, u in zip(rows, usage, strict=True)),
        ]
    loaded = load(table(tmp_path / "a.csv", rows))
    assert contents(loaded) == expected(X, Y)
    assert not header or len(loaded.test) == 20
    rows[50][1] = "1 2 3"
    refused("line 51: 3 values, where other rows have 64", table(tmp_path / "a.csv", rows))


@pytest.mark.parametrize("shape", [(256, 1), (1, 256), (256,)])
def test_a_spectrum_of_square_length_is_a_signal(tmp_path, shape):
    peaks = np.exp(-((np.arange(256) - 100 - 8 * Y[:, None]) ** 2) / 8)
    x = (3 * peaks + RNG.normal(0, 0.15, peaks.shape)).reshape(60, *shape)
    assert load(npz(tmp_path, x=x, y=Y)).shape == (1, 256, 1)


def test_rows_that_may_be_either_are_refused(tmp_path):
    images = pictures(30, (16, 16, 1))[0].reshape(30, 256) / 50 - 2
    source = npz(tmp_path, x=np.r_[images, RNG.normal(size=(30, 256)).cumsum(axis=1)], y=Y)
    refused("a 16x16x1 image or a signal of 256 steps", source)
    assert load(source, stored_shape=(1, 256, 1)).shape == (1, 256, 1)


def test_all_damaged_files_are_named_at_once(tmp_path):
    folders(tmp_path / "train", X[:40], PETS[:40])
    folders(tmp_path / "test", X[40:], PETS[40:])
    for name in "train/cat/0.png", "train/dog/99.jpg", "test/dog/1.png":
        (tmp_path / name).write_bytes(b"")
    refused("(?s)3 files .*train/cat/0.png.*train/dog/99.jpg.*test/dog/1.png", tmp_path)
    rows = [[f"train/cat/{at}.png", at % 2] for at in (2, 4, 5, 6, 7)]
    refused("(?s)2 listed .*cat/5.png.*cat/7.png", table(tmp_path / "a.csv", rows))


@pytest.mark.parametrize("count", [3, 60])
def test_a_model_takes_samples_without_labels(tmp_path, count):
    np.save(tmp_path / "x.npy", X[:count])
    flat = save(tmp_path / "flat", [f"{at}.png" for at in range(count)], X[:count])
    for source in flat, tmp_path / "x.npy", npz(tmp_path, x=X[:count]):
        loaded = load(source, outputs=5)
        assert loaded.classes == ()
        assert set(loaded.train.labels) == set(loaded.test.labels) == {-1}
        assert len(loaded.train) + len(loaded.validation) + len(loaded.test) == max(count, 9)
        refused("labels", source)
