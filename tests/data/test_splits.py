"""Related images stay together, splits last as data grows, and copies never count as tests."""

import hashlib
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearfab.core.dataset import Split
from nearfab.core.errors import BadInput
from nearfab.data import splits
from nearfab.data.parts import ROLES
from tests.data.forms import as_image, folders, load, npz, pictures, pixel_rows, table


def noise(count, seed=0, shape=(6, 6, 1)):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def sides(loaded):
    return {image.tobytes(): role for role in ROLES for image in getattr(loaded, role).images}


def sides_of_groups(loaded, images, groups):
    side, found = sides(loaded), {}
    for image, group in zip(images, groups, strict=True):
        found.setdefault(group, set()).add(side[image.tobytes()])
    return list(found.values())


def assert_kept_together(loaded, images, groups):
    found = sides_of_groups(loaded, images, groups)
    assert max(map(len, found)) == 1
    assert set.union(*found) == set(ROLES)


def save(root, images, names):
    for image, name in zip(images, names, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        as_image(image).save(root / name)
    return root


# In a smaller set, the one image that moves to give a class its place in a split is over 2%.
@settings(max_examples=40)
@given(st.lists(st.integers(50, 400), min_size=2, max_size=8), st.integers(0, 2**32))
def test_adding_or_removing_a_tenth_moves_at_most_2_percent(tmp_path_factory, sizes, seed):
    rng, root = np.random.default_rng(seed), tmp_path_factory.mktemp("stable")
    y = np.repeat(np.arange(len(sizes)), sizes)
    x, kept = noise(len(y), seed), rng.permutation(len(y))[len(y) // 10 :]
    whole = sides(load(npz(root, x=x, y=y), seed % 5))
    fewer = sides(load(npz(root, "fewer.npz", x=x[kept], y=y[kept]), seed % 5))
    assert np.mean([whole[image] != side for image, side in fewer.items()]) <= 0.02


def test_the_default_shares_drift_by_under_2_percent_a_tenth():
    def shares(images):
        test = splits.default_test_share(images)
        return test, (1 - test) * splits.default_validation_share((1 - test) * images)

    for images in np.geomspace(10, 2e6, 200):
        assert np.abs(np.subtract(shares(images), shares(0.9 * images))).sum() < 0.018
    assert shares(5000) == pytest.approx((0.2, 0.08))
    assert np.multiply(shares(1e6), 1e6) == pytest.approx((10_000, 5_000))


@pytest.mark.parametrize("ending", [".png", ".jpg"])
def test_files_keep_their_split_under_other_names_sizes_and_company(tmp_path, ending):
    x, y = pictures(140, (24, 24, 1))
    before = load(folders(tmp_path / "before", x[:120], y[:120], ending))
    folders(tmp_path / "after", x[::-1], y[::-1], ending)
    folders(tmp_path / "after" / "0", *pictures(1, (24, 24, 3), seed=1), ending)
    after = load(tmp_path / "after", size=(16, 16))
    assert after.shape == (16, 16, 3)
    old, new = (
        {int(name[2:-4]) for name in d.test_names if name.count("/") == 1} for d in (before, after)
    )
    assert old == {139 - at for at in new if at >= 20}


def test_measurements_keep_their_split_when_the_range_widens(tmp_path):
    x, y = np.random.default_rng(0).normal(0, 1, (330, 40, 2)), np.arange(330) % 2
    x[300:] *= 1.5
    before, after = (load(npz(tmp_path, x=x[:count], y=y[:count])) for count in (300, 330))
    assert before.preparation.ranges != after.preparation.ranges
    assert set(before.test_names) <= set(after.test_names)


@given(st.lists(st.integers(3, 12), min_size=2, max_size=8), st.integers(0, 999))
def test_every_class_of_three_is_in_every_split(tmp_path_factory, sizes, seed):
    y = np.repeat(np.arange(len(sizes)), sizes)
    loaded = load(npz(tmp_path_factory.mktemp("small"), x=noise(len(y), seed), y=y), seed)
    assert len(sides(loaded)) == len(y)
    for role in ROLES:
        assert len(set(getattr(loaded, role).labels)) == len(sizes)


@given(st.permutations(range(12)), st.integers(0, 10))
def test_dividing_in_place_equals_indexing(order, cut):
    images, order = np.arange(24, dtype=np.uint8).reshape(12, 2, 1, 1), np.array(order)
    parts = {"train": order[:cut], "test": order[cut:10]}
    with patch.object(splits, "_COPIED_BYTES", 0):
        divided = splits.divide(Split(images.copy(), np.arange(12)), parts)
    for role, split in divided.items():
        assert np.array_equal(split.images, images[parts[role]])
        assert np.array_equal(split.labels, parts[role])


def test_the_seed_chooses_the_split_and_the_shares_its_size(tmp_path):
    source = npz(tmp_path, x=noise(2000), y=np.arange(2000) // 1000)
    assert load(source, seed=1).digest == load(source, seed=1).digest != load(source).digest
    loaded = load(source, test_share=0.4, validation_share=0.5)
    sizes = len(loaded.train), len(loaded.validation), len(loaded.test)
    assert sizes == pytest.approx((600, 600, 800), rel=0.1)
    assert len(set(loaded.test.labels[:10])) == 2


def test_test_images_steer_nothing(tmp_path):
    x, y = pictures()
    one, two = (
        load(npz(tmp_path, x=x, y=y, x_test=pictures(shape=shape, seed=1)[0], y_test=y))
        for shape in ((8, 8, 1), (20, 20, 3))
    )
    assert one.preparation == two.preparation
    assert np.array_equal(one.validation.images, two.validation.images)


def shots(scenes, each):
    """Each scene several times over, with other brightness, contrast and noise."""
    x, y = pictures(scenes, (16, 16, 1), classes=2)
    rng, shape = np.random.default_rng(0), (scenes * each, 1, 1, 1)
    x = x.repeat(each, axis=0) * rng.uniform(0.6, 0.8, shape) + rng.uniform(5, 40, shape)
    return (x + rng.uniform(-2, 2, x.shape)).astype(np.uint8), y.repeat(each)


@pytest.mark.parametrize(("scenes", "each"), [(60, 5), (6, 40), (300, 4)])
def test_near_duplicates_stay_on_one_side(tmp_path, scenes, each):
    x, y = shots(scenes, each)
    loaded = load(npz(tmp_path, x=x, y=y))
    assert_kept_together(loaded, x, np.arange(len(x)) // each)
    assert len(set(loaded.validation_groups)) == len(loaded.validation) // each
    assert not loaded.warnings


def test_too_few_different_images_are_refused(tmp_path):
    x, y = shots(4, 30)
    with pytest.raises(BadInput, match="only 4 groups of copies"):
        load(npz(tmp_path, x=x, y=y))


def test_a_continuum_is_not_mistaken_for_copies(tmp_path):
    y = np.arange(900) % 3
    phases = np.random.default_rng(0).uniform(0, 6.3, (900, 1))
    x = np.sin(np.arange(90) * (0.2 + 0.2 * y[:, None]) + phases)
    held, given_test = (
        load(npz(tmp_path, x=x, y=y)),
        load(npz(tmp_path, x=x[:700], y=y[:700], x_test=x[700:], y_test=y[700:])),
    )
    assert min(len(held.test), len(given_test.test)) > 120
    assert held.left_out_of_test + given_test.left_out_of_test < 10


def digest(*parts):
    return hashlib.md5(str(parts).encode()).hexdigest()


NAMES = {
    "roboflow": lambda photo, copy: f"IMG_{photo}_jpg.rf.{digest(photo, copy)}",
    "edits": lambda photo, copy: f"IMG_{photo}" + ("", "_flip", "_rot-15", " - Copy (2)")[copy],
    "numbered edits": lambda photo, copy: f"{photo}_aug{copy}",
    "prefixes": lambda photo, copy: (f"aug_{copy}_" if copy else "") + f"photo{photo}",
    "edits in a folder": lambda photo, copy: f"more/{photo}_aug_{copy}" if copy else str(photo),
    "numbered copies": lambda photo, copy: f"IMG_{photo}" + f" ({copy})" * bool(copy),
    "views": lambda photo, copy: f"{photo}_{('left', 'right', 'top', 'b')[copy]}",
    "hashes": lambda photo, copy: f"photo{photo}_{digest(photo, copy)}",
    "keras": lambda photo, copy: f"x_{photo}_{int(digest(photo, copy)[:4], 16)}",
    "frames": lambda video, frame: f"video{video}_frame{frame:04}",
    "frame first": lambda video, frame: f"frame{frame}_of_{digest(video)}",
    "tracks": lambda video, frame: f"{video:05}_{frame:05}",
    "frame folders": lambda video, frame: f"{digest(video)}/{frame}",
}


@pytest.mark.parametrize("kind", NAMES)
def test_files_that_names_tie_stay_on_one_side(tmp_path, kind):
    x, photos = noise(160), np.arange(160) // 4
    names = [f"{'ab'[p % 2]}/{NAMES[kind](p, at % 4)}.png" for at, p in enumerate(photos.tolist())]
    loaded = load(save(tmp_path, x, names))
    assert_kept_together(loaded, x, photos)
    for name in names[1::8]:
        (tmp_path / name).unlink()
    assert sides(load(tmp_path)).items() <= sides(loaded).items()


@pytest.mark.parametrize("name", ["IMG_{}", "frame{}", "{kind}_{}", "{kind}.{}", "part_crop_{}"])
def test_a_plain_counter_ties_nothing(tmp_path, name):
    x, y = noise(120), np.arange(120) % 2
    names = [f"{y[at]}/{name.format(at, kind='xyz'[at % 3])}.png" for at in range(120)]
    if "kind" in name:
        x, y = np.r_[x, noise(120, 1)], np.r_[y, y]
        names += [each.replace(".png", "000.png") for each in names]
    assert load(save(tmp_path / "f", x, names)).digest == load(npz(tmp_path, x=x, y=y)).digest


def test_a_few_odd_names_do_not_tie_the_rest(tmp_path):
    x, y = noise(300), np.arange(300) % 2
    names = [
        f"{y[at]}/" + (f"IMG_{at}" if at > 60 else f"s{at}x{at}") + ".png" for at in range(300)
    ]
    assert load(save(tmp_path / "f", x, names)).digest == load(npz(tmp_path, x=x, y=y)).digest


def test_one_video_for_each_class_is_cut_into_runs(tmp_path):
    strips = np.concatenate(pictures(50, (16, 16, 1))[0], axis=1).reshape(16, 2, -1, 1)
    x = np.array([strips[:, video, at : at + 16] for video in (0, 1) for at in range(256)])
    loaded = load(save(tmp_path, x, [f"{at // 256}/{at % 256}.png" for at in range(512)]))
    assert_kept_together(loaded, x, np.arange(512) // 16)


def grouped_array(root, x, y, groups):
    return npz(root, x=x, y=y, user=groups)


def grouped_pixels(root, x, y, groups):
    rows = pixel_rows(x, y, header="label")
    return table(
        root / "a.csv", [[g, *row] for g, row in zip(["User", *groups], rows, strict=True)]
    )


def grouped_listing(root, x, y, groups):
    folders(root, x, ["images"] * len(x))
    rows = [[f"images/{at}.png", groups[at], y[at]] for at in range(len(x))]
    return table(root / "a.csv", [["file", "user", "kind"], *rows])


@pytest.mark.parametrize("write", [grouped_array, grouped_pixels, grouped_listing])
@pytest.mark.parametrize("users", [3, 20])
def test_the_groups_of_a_column_stay_on_one_side(tmp_path, write, users):
    x, y, groups = noise(240), np.arange(240) // 120, np.arange(240) % users
    source = write(tmp_path, x, y, groups)
    loaded = load(source, group_column="user")
    assert loaded.shape == (6, 6, 1)
    assert_kept_together(loaded, x, groups)
    with pytest.raises(BadInput, match=r"data\.(group|label)_column"):
        load(source, group_column="person")


def test_too_few_groups_are_refused_and_given_splits_lose_shared_ones(tmp_path):
    x, y = noise(200), np.arange(200) % 2
    with pytest.raises(BadInput, match=r"only 2 groups of data\.group_column"):
        load(npz(tmp_path, x=x, y=y, user=np.arange(200) // 100), group_column="user")
    users = np.arange(200) // 20
    train = {"x_train": x[:150], "y_train": y[:150], "user_train": users[:150]}
    source = npz(tmp_path, **train, x_test=x[150:], y_test=y[150:], user_test=users[150:])
    assert load(source, group_column="user").left_out_of_test == 10


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("copied", ["train", "val"])
def test_copies_are_left_out_of_the_test_and_counted(tmp_path, noisy, copied):
    x, y = pictures(200, (16, 16, 1))
    rows = {"train": np.r_[:100], "val": np.r_[100:150]}
    given_splits = {
        f"{n}_{role}": a[at] for role, at in rows.items() for n, a in (("x", x), ("y", y))
    }
    repeated = rows[copied][:30]
    copies = x[repeated] + noisy * np.random.default_rng(0).integers(-2, 3, x[repeated].shape)
    test = np.r_[copies.clip(0, 255).astype(np.uint8), x[150:]], np.r_[y[repeated], y[150:]]
    loaded = load(npz(tmp_path, **given_splits, x_test=test[0], y_test=test[1]))
    assert loaded.detail["left_out_of_test"] == 30
    assert sorted(loaded.test_names) == sorted(f"index {at}" for at in range(30, 80))
    assert sorted(map(bytes, loaded.test.images)) == sorted(map(bytes, x[150:]))
    assert "30 of 80, such as index 0" in loaded.warnings[0]
    with pytest.raises(BadInput, match="All 30 test images repeat"):
        load(npz(tmp_path, **given_splits, x_test=test[0][:30], y_test=test[1][:30]))


def test_images_that_share_only_their_outline_are_no_copies(tmp_path):
    outlines, y = pictures(60, (48, 48, 1))
    checks = np.indices((48, 48, 1)).sum(axis=0) % 2 * 60
    one, other = outlines // 2 + checks, outlines // 2 + 60 - checks
    assert load(npz(tmp_path, x=one, y=y, x_test=other, y_test=y)).left_out_of_test == 0


def test_edited_copies_of_training_photos_are_left_out_of_a_given_test(tmp_path):
    names = [f"train/{at % 2}/{NAMES['roboflow'](at, 0)}.png" for at in range(40)]
    names += [f"test/{at % 2}/{NAMES['roboflow'](at, 1)}.png" for at in range(35, 55)]
    assert load(save(tmp_path, noise(60), names)).left_out_of_test == 5


def test_a_leaky_validation_split_of_the_users_is_warned_of(tmp_path):
    x, y = shots(60, 2)
    train, validation = {"x": x[:80:2], "y": y[:80:2]}, {"x_val": x[1:80:2], "y_val": y[1:80:2]}
    loaded = load(npz(tmp_path, **train, **validation, x_test=x[80:], y_test=y[80:]))
    assert "100% of the validation images" in loaded.warnings[0]


def test_a_rare_class_still_trains(tmp_path):
    x, y = pictures(60, classes=2)
    y[0] = 2
    loaded = load(npz(tmp_path, x=x, y=y))
    assert 2 in loaded.train.labels
    assert "such as '2'" in loaded.warnings[0]
