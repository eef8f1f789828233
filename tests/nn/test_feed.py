import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.core.dataset import Split
from nearfab.core.settings.train import Method
from nearfab.nn.feed import Feeder
from nearfab.nn.schedule import rate_curve, with_defaults
from tests.synthetic import relit_copies


def noise(count, shape=(6, 10, 3)):
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return Split(images, np.arange(count))


def epoch(split, number=0, seed=0, **method):
    images, labels = zip(*Feeder(split, Method(**method), seed).batches(number), strict=True)
    return np.concatenate(images), np.concatenate(labels)


@given(st.integers(1, 300), st.integers(2, 40))
def test_an_epoch_has_every_image_unchanged_in_full_batches(count, batch_size):
    split = noise(count)
    images, labels = epoch(split, batch_size=batch_size, balance=0.5)
    assert len(labels) == -(-count // batch_size) * batch_size
    assert sorted(labels[:count]) == list(range(count))
    assert (images == split.images[labels]).all()


def test_batches_follow_from_the_seed_and_the_epoch():
    first, again, later, other = (
        epoch(noise(50), number, seed, rotation=20)[0]
        for number, seed in [(3, 1), (3, 1), (4, 1), (3, 2)]
    )
    assert (first == again).all() and (first != later).any() and (first != other).any()


@pytest.mark.parametrize(("balance", "rare"), [(0, 10), (0.5, 91), (1, 500)])
def test_rare_classes_are_drawn_more_often(balance, rare):
    split = Split(noise(1000).images, (np.arange(1000) < 10).astype(int))
    assert epoch(split, batch_size=100, balance=balance)[1].sum() == pytest.approx(rare, abs=5)


@pytest.mark.parametrize(("flip", "axis"), [("horizontal", 2), ("vertical", 1)])
def test_a_flip_mirrors_about_half_of_the_images(flip, axis):
    split = noise(128)
    images, labels = epoch(split, flip=flip)
    same = (images == split.images[labels]).all(axis=(1, 2, 3))
    mirrored = (images == np.flip(split.images[labels], axis)).all(axis=(1, 2, 3))
    assert (same ^ mirrored).all() and 40 < mirrored.sum() < 88


def dot_moves(**method):
    """Where a dot that starts six pixels right of the centre ends up, from the centre."""
    images = np.zeros((256, 21, 21, 1), np.uint8)
    images[:, 9:12, 15:18] = 255
    moved = epoch(Split(images, np.arange(256)), **method)[0][..., 0].astype(float)
    grid = np.indices((21, 21)) - 10
    return np.einsum("nrc,arc->an", moved, grid) / moved.sum(axis=(1, 2))


def test_shifts_are_whole_pixels_up_to_the_limit():
    down, across = dot_moves(shift=0.1)
    assert set(down) == set(across - 6) == {-2, -1, 0, 1, 2}


def test_rotations_turn_about_the_centre_up_to_the_limit():
    down, across = dot_moves(rotation=30)
    np.testing.assert_allclose(np.hypot(down, across), 6, atol=0.1)
    assert np.ptp(np.degrees(np.arctan2(down, across))) == pytest.approx(60, abs=2)


def test_zooms_go_both_ways_up_to_the_limit():
    _, across = dot_moves(zoom=0.1)
    assert (across.min(), across.max()) == pytest.approx((6 / 1.1, 6 / 0.9), abs=0.1)


def test_a_crop_stays_inside_the_image():
    ramp = np.tile(np.arange(0, 250, 10, np.uint8)[:, None], (128, 25, 1, 1))
    rows = epoch(Split(ramp, np.arange(128)), crop=0.5)[0][:, 0, :, 0].astype(int)
    assert (np.diff(rows) >= 4).all() and np.ptp(rows, axis=1).min() < 130


def test_colour_noise_runs_along_the_datas_own_colours():
    reds = noise(128).images // 2 + 64
    reds[..., 1:] = 100
    images, labels = epoch(Split(reds, np.arange(128)), colour_noise=2)
    change = images.astype(int) - reds[labels]
    assert change[..., 0].std() > 5 and not change[..., 1:].any()


def test_the_schedule_follows_the_size_of_the_data_and_never_flips():
    sizes = (400, 6_000, 600_000)
    splits = [Split(np.broadcast_to(np.uint8(0), (n, 28, 28, 1)), np.zeros(n)) for n in sizes]
    few, some, many = (with_defaults(Method(), split) for split in splits)
    assert few.epochs > some.epochs > many.epochs >= 3 and few.rotation > many.rotation
    assert {method.flip for method in (few, some, many)} == {"none"}
    assert None not in dict(few).values()


def test_near_duplicates_do_not_pass_for_plenty_of_images():
    features = noise(500, (8, 16, 1))
    pictures = Split(features.images.repeat(2, axis=1), np.arange(500) % 5)
    few, copied = (
        with_defaults(Method(), each) for each in (pictures, relit_copies(pictures, 100))
    )
    assert (copied.shift, copied.rotation, copied.zoom) == (few.shift, 10, 0.1)
    assert copied.epochs < few.epochs


@given(st.integers(1, 5000))
def test_every_step_has_a_rate(steps):
    curve = rate_curve(steps)
    assert len(curve) == steps and curve.min() > 0 and curve.max() <= 1


def test_only_data_whose_neighbours_vary_together_is_moved_by_default():
    features = noise(200, (20, 20, 1))
    pictures = Split(features.images.repeat(2, axis=1), features.labels)
    still, moved = (with_defaults(Method(), split) for split in (features, pictures))
    assert (still.shift, still.rotation, still.zoom) == (0, 0, 0)
    assert min(moved.shift, moved.rotation, moved.zoom) > 0


def test_outliers_replace_one_image_in_eight_and_have_no_class():
    split = Split(np.zeros((800, 4, 4, 1), np.uint8), np.arange(800) % 2)
    feeder = Feeder(split, Method(), 0, outliers=np.full((3, 4, 4, 1), 200, np.uint8))
    images, labels = map(np.concatenate, zip(*feeder.batches(0), strict=True))
    assert ((labels == -1) == (images[:, 0, 0, 0] == 200)).all()
    assert 0.09 < (labels == -1).mean() < 0.16
