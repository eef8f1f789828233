from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from nearfab.core.board import load_board
from nearfab.core.dataset import Split
from nearfab.core.errors import DoesNotFit
from nearfab.core.pretrained import load_backbone
from nearfab.core.settings import Settings
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.estimate import estimate, pretrained
from nearfab.estimate.budget import Budget, Candidate, goals_of
from nearfab.estimate.cuts import Cut, probed_false_labels
from nearfab.estimate.pretrained import Offer, choose_size, consider, start_budget
from tests import backbones
from tests.synthetic import make_dataset

CHIP = load_board("icebreaker").chip
BUDGET = start_budget(Budget(CHIP, 5), None)
TINTED = backbones.tinted_dataset()
NOISE = backbones.noise()


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return load_backbone(backbones.save(tmp_path_factory.mktemp("backbone")))


def never():
    pytest.fail("The backbone was asked for, which may download it.")


@pytest.mark.parametrize(
    "train",
    [
        replace(NOISE, images=NOISE.images[:, :32, :32]),
        replace(NOISE, images=NOISE.images[..., :2]),
        replace(NOISE, images=NOISE.images.reshape(60, 1, -1, 1)),
        Split(np.broadcast_to(np.uint8(0), (20_000, 64, 64, 3)), np.arange(20_000) % 3),
        make_dataset((48, 48, 1)).train,
    ],
    ids=["thumbnails", "two channels", "signals", "many images", "an easy task"],
)
def test_nothing_is_downloaded_where_a_backbone_cannot_help(train):
    assert consider(Offer(never), train, 3, BUDGET) is None


def test_a_backbone_that_is_no_better_is_rejected(backbone):
    start = consider(Offer(lambda: backbone), NOISE, 3, replace(BUDGET, weights=1000))
    assert start.cuts and start.chosen is None


def test_a_named_backbone_is_cut_within_the_budget(backbone):
    offer = Offer(lambda: backbone, is_required=True)
    found = estimate(TINTED, CHIP, EstimateSettings(max_weights=1000), offer=offer)
    assert found.recipe.pretrained.sha256 == backbone.sha256
    assert found.start.chosen.false_labels < 0.1
    assert found.chosen.network.weight_count <= 1000 < found.start.cuts[-1].network.weight_count
    with pytest.raises(DoesNotFit, match="No cut of"):
        estimate(TINTED, CHIP, EstimateSettings(max_weights=10), offer=offer)


def fake_cuts(monkeypatch, backbone, by_side):
    """For each side of the images, each cut's false labels. A negative one does not fit."""

    def study(_, sample, classes, stride):
        shape = sample.images.shape[1:]
        recipes = {layer: backbone.recipe(layer, stride) for layer in backbone.cuts}
        return [
            Cut(layer, stride, recipe, recipe.network(shape, 3), np.full(60, abs(false)))
            for (layer, recipe), false in zip(recipes.items(), by_side[shape[0]], strict=True)
        ]

    def costed(cut, budget):
        fits = by_side[cut.network.input_shape[0]][backbone.cuts.index(cut.layer)] > 0
        return Candidate(cut.recipe, cut.network, SimpleNamespace(frames_per_second=99 * fits))

    monkeypatch.setattr(pretrained, "study_cuts", study)
    monkeypatch.setattr(Cut, "costed", costed)
    return Offer(lambda: backbone)


@pytest.mark.parametrize(
    ("shares", "depth"),
    [((0.4, 0.3, 0.2), 2), ((0.4, 0.205, 0.2), 1), ((0.2, 0.3, 0.4), 0), ((0.4, 0.3, -0.2), 1)],
)
def test_the_cut_is_where_false_labels_stop_falling(backbone, monkeypatch, shares, depth):
    offer = fake_cuts(monkeypatch, backbone, {48: shares})
    assert consider(offer, NOISE, 3, BUDGET).chosen.layer == backbone.cuts[depth]


@pytest.mark.parametrize(
    ("at_64", "at_80", "chosen"),
    [(0.2, 0.1, [80]), (0.2, 0.195, [64]), (0.2, -0.1, [64]), (0.3, 0.3, [48])],
)
def test_the_size_is_the_smallest_that_does_as_well(backbone, monkeypatch, at_64, at_80, chosen):
    offer = fake_cuts(monkeypatch, backbone, {48: [0.3] * 3, 64: [at_64] * 3, 80: [at_80] * 3})
    samples = (backbones.tinted(60, side) for side in (48, 64, 80))
    trials = choose_size(offer, NOISE, samples, 3, BUDGET)
    assert [trial["size"][0] for trial in trials if trial["chosen"]] == chosen


def test_later_goals_bound_the_start():
    asked = {"firmware": {"frames_per_second": 50}, "quantize": {"max_weight_bytes": 9000}}
    budget = start_budget(Budget(CHIP, 5), goals_of(Settings.parse(asked, "test"), CHIP))
    assert (budget.frames_per_second, budget.weights) == (50, 9000)
    assert start_budget(Budget(CHIP, 5, frames_per_second=2), None).frames_per_second == 2


def test_idle_features_do_not_hide_a_telling_few():
    labels = np.arange(300) % 3
    features = np.random.default_rng(0).normal(size=(300, 200))
    assert probed_false_labels(features, labels).mean() > 0.55
    features[:, :9] += 4 * (labels[:, None] == np.arange(9) % 3)
    assert probed_false_labels(features, labels).mean() < 0.05
