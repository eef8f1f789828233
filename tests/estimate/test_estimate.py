from dataclasses import replace

import numpy as np
import pytest

from nearfab.core.board import load_board
from nearfab.core.dataset import Dataset, Split
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.neighbours import draw
from nearfab.core.settings import Settings
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.estimate import estimate
from nearfab.estimate.budget import goals_of
from nearfab.estimate.capacity import BLOCKS, Designs
from nearfab.estimate.explain import describe
from nearfab.estimate.skeletons import global_pool
from nearfab.estimate.space import design_space
from nearfab.estimate.survey import survey
from tests.scenes import dataset_of, specks
from tests.synthetic import make_dataset, relit_copies

CHIP = load_board("icebreaker").chip
EASY = make_dataset((16, 16, 1))


def run(dataset, **settings):
    return estimate(dataset, CHIP, EstimateSettings(**settings))


def with_train(dataset, images=None, labels=None):
    train = dataset.train
    images, labels = train.images if images is None else images, labels
    return replace(dataset, train=Split(images, train.labels if labels is None else labels))


HARD = with_train(EASY, labels=np.random.default_rng(0).permutation(EASY.train.labels))


@pytest.fixture(scope="module")
def easy():
    return run(EASY)


def test_harder_labels_get_a_larger_network(easy):
    hard = run(HARD)
    assert easy.survey.difficulty < 0.05 < 0.7 < hard.survey.difficulty
    assert hard.chosen.network.macs > 3 * easy.chosen.network.macs
    assert hard.chosen.plan.frames_per_second >= 1000


def test_it_repeats_and_reads_only_the_training_images(easy):
    assert run(Dataset(EASY.classes, EASY.train, None, None)).recipe == easy.recipe


def test_candidates_are_smaller_and_larger_and_can_be_picked(easy):
    first, *others = (candidate.capacity for candidate in easy.candidates)
    assert min(others) < first < max(others)
    assert run(EASY, candidate=2).recipe == easy.candidates[1].recipe
    with pytest.raises(BadInput, match="candidate is 9"):
        run(EASY, candidate=9)


def test_the_floor_is_nearest_neighbour_accuracy(easy):
    assert easy.floor(EASY.test) == (1, 60)
    assert easy.floor(Split(EASY.test.images, EASY.test.labels + 1)) == (0, 60)


@pytest.mark.parametrize(
    ("setting", "limit", "share"),
    [
        ("max_weights", 3000, lambda found: found.network.weight_count / 3000),
        ("max_macs", 60_000, lambda found: found.network.macs / 60_000),
        ("frames_per_second", 20_000, lambda found: 20_000 / found.plan.frames_per_second),
    ],
)
def test_a_budget_is_kept_and_filled(setting, limit, share):
    shares = [share(candidate) for candidate in run(HARD, **{setting: limit}).candidates]
    # Designs of like capacity can differ widely in rate, since foldings move in jumps.
    assert (0.5 if setting == "frames_per_second" else 0.7) < shares[0] <= max(shares) <= 1


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"max_weights": 5}, "raise estimate.max_weights"),
        ({"frames_per_second": 1e7}, "frames/s: ask for less"),
        ({"max_macs": 5, "strategy": "paper"}, "default strategy"),
    ],
)
def test_an_impossible_budget_is_refused(settings, advice):
    with pytest.raises(DoesNotFit, match=advice):
        run(EASY, **settings)


@pytest.mark.parametrize("strategy", ["scaled", "paper"])
@pytest.mark.parametrize(("shape", "classes"), [((1, 1, 3), 2), ((1, 90, 1), 4), ((7, 3, 2), 100)])
def test_odd_datasets_get_a_network(shape, classes, strategy):
    dataset = make_dataset(shape, classes, train=2 * classes + 20)
    assert run(dataset, strategy=strategy).chosen.network.classes == classes


def test_constant_images_get_a_small_network():
    found = run(with_train(EASY, np.zeros_like(EASY.train.images)))
    assert found.survey.difficulty == 0
    assert found.chosen.network.weight_count < 5000


def surveyed(split):
    random = np.random.default_rng(0)
    return survey(draw(split, random), random)


def test_copies_do_not_make_a_task_look_easy():
    twice = Split(np.tile(HARD.train.images, (2, 1, 1, 1)), np.tile(HARD.train.labels, 2))
    assert surveyed(twice).difficulty > 0.7
    assert surveyed(relit_copies(HARD.train, 3)).difficulty > 0.7


@pytest.mark.parametrize(
    "shape", [(2, 2, 1), (30, 17, 3), (5000, 1, 1), (9, 200, 1), (300, 260, 1)]
)
def test_the_space_counts_what_the_recipes_hold(shape):
    found = surveyed(make_dataset(shape, 5, 10, 1, 1).train)
    for block in "plain", "strided", "separable", "residual":
        space = design_space(shape, 5, found, block=block)
        for index in np.random.default_rng(0).permutation(len(space.macs))[:20]:
            network = space.recipe(index).network(shape, 5)
            assert (network.macs, network.weight_count) == (space.macs[index], space.weights[index])
            assert space.capacity[index] > 0


@pytest.mark.parametrize(
    ("block", "word"), [("strided", "stride"), ("separable", "depthwise"), ("residual", "add")]
)
def test_a_hard_task_gets_the_block_that_is_worth_most(monkeypatch, block, word):
    monkeypatch.setitem(BLOCKS, block, 1.5)
    assert word in describe(run(HARD, max_macs=60_000).recipe)


def test_the_head_ignores_position_when_the_labels_do(easy):
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 30, (300, 24, 24, 1), np.uint8), np.arange(300) % 2
    for image, label, (y, x) in zip(images, labels, random.integers(0, 19, (300, 2)), strict=True):
        image[y : y + 1 + 4 * label, x : x + 5 - 4 * label] = 255
    assert surveyed(Split(images, labels)).position_matters < 0
    for anywhere, head in (0.02, "global"), (0.8, "flat"):
        found = replace(easy.survey, false_labels=(0.2,), false_labels_anywhere=anywhere)
        space = design_space((16, 16, 1), 3, found)
        best = np.where((space.macs < 1e5) & (space.weights < 5000), space.capacity, 0).argmax()
        assert space.skeletons[space.skeleton[best]].head == head


def test_a_shallow_network_never_averages_position_away():
    space = design_space((8, 8, 1), 10, surveyed(make_dataset(classes=10).train))
    depths = {len(each.convs) for each in space.skeletons if each.head == "global"}
    assert min(depths) == 3


def test_the_sample_of_a_huge_dataset_is_small():
    image = np.arange(128, dtype=np.uint8)[:, None, None]
    huge = Split(np.broadcast_to(image, (600_000, 128, 128, 1)), np.arange(600_000) % 10)
    sample = draw(huge, np.random.default_rng(0))
    assert sample.images.shape == (2000, 42, 42, 1)
    assert sample.images[0, :3, 5, 0].tolist() == [1, 4, 7]


def test_a_pool_that_skips_an_edge_costs_capacity(easy):
    space = design_space((14, 14, 1), 3, easy.survey)
    dropped = {}
    for skeleton in space.skeletons:
        if skeleton.levels == (0, 1) and skeleton.head == "pooled":
            dropped[tuple(conv.padding for conv in skeleton.convs)] = skeleton.dropped
    # The pools meet sides of 12 and 4, and then of 14 and 7.
    assert dropped["valid", "valid"] == 0
    assert dropped["same", "same"] == pytest.approx(1 / 7)
    whole, widths = next(s for s in space.skeletons if s.levels == (0, 1)), np.array([[8, 16]])
    rated = (
        Designs(replace(whole, dropped=share), widths, (14, 14, 1), 3, easy.survey).capacity()
        for share in (0, 1 / 7)
    )
    assert next(rated) > next(rated)


def test_a_small_mark_gets_a_global_max():
    found = run(dataset_of(specks, 120, 2, size=(48, 56)))
    assert found.survey.sees_a_mark and describe(found.recipe).endswith("global max, dense")
    assert [conv.stride for conv in found.chosen.network.convs[:-1]] == [(1, 1), (1, 1)]


@pytest.mark.parametrize("shape", [(16, 16, 3), (17, 90, 1), (112, 148, 3), (16, 2000, 1)])
def test_few_hard_scenes_get_a_global_average_of_many_positions(shape):
    found = surveyed(make_dataset(shape, 5, 10, 1, 1).train)
    found = replace(found, false_labels=(0.6,), false_labels_anywhere=0.55, chance=0.8)
    assert global_pool(shape, found, 50_000) is None
    space = design_space(shape, 5, found, global_pool(shape, found, 500))
    pool = space.recipe(space.capacity.argmax()).network(shape, 5).layers[-2]
    assert pool.kind == "average" and pool.window.area >= 16


@pytest.mark.parametrize(
    ("goals", "met"),
    [
        ({"firmware": {"frames_per_second": 20_000}}, lambda c: c.plan.frames_per_second >= 20_000),
        ({"quantize": {"max_weight_bytes": 1000}}, lambda c: 1000 < c.network.weight_count <= 1600),
    ],
)
def test_the_goals_of_later_stages_shrink_the_choice(goals, met):
    assert met(estimate(HARD, CHIP, goals=goals_of(Settings.parse(goals, "test"), CHIP)).chosen)


def test_an_easy_or_impossible_goal_changes_nothing(easy):
    assert goals_of(Settings.parse({"firmware": {"c_images": 5}}, "test"), CHIP) is None
    for rate in 10, 1e7:
        goals = goals_of(Settings.parse({"firmware": {"frames_per_second": rate}}, "test"), CHIP)
        assert estimate(EASY, CHIP, goals=goals).recipe == easy.recipe
