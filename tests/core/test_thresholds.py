import numpy as np
import pytest

from nearfab.core.certainty import Certainty, structure
from nearfab.core.dataset import Split
from nearfab.core.errors import BadInput
from nearfab.core.thresholds import Scored, allowed_losses, calibrate, calibration_error
from tests.hardware.frames import waves

SHAPE = (16, 16, 3)


def model(count, rng, overconfidence=3):
    """Logits whose softmax would be the truth at a temperature of `overconfidence`."""
    logits = rng.normal(0, 4, (count, 5))
    return overconfidence * logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def fitted(images, rng, keep=0.95, unknown=None):
    logits, labels = model(len(images), rng)
    return calibrate(Scored(images, logits), labels, Split(images, labels), keep, unknown)


def is_sure(rule, images):
    return rule.answers(images, np.tile([500.0, 0, 0, 0, 0], (len(images), 1))).sure


def test_structure_is_as_the_manual_gives_it():
    line = np.array([10, 30, 20, 50, 90, 25], np.uint8).reshape(1, 2, 3, 1)
    assert structure(line).tolist() == [3 * 80 - 4 * (20 + 30 + 40)]
    assert structure(np.concatenate([line * 0, line, line * 2], axis=3)) == structure(line)


@pytest.mark.parametrize(("count", "keep"), [(60, 0.95), (300, 0.95), (2000, 0.95), (2000, 0.8)])
def test_new_right_answers_stay_sure_and_wrong_ones_less_so(count, keep):
    rng = np.random.default_rng(0)
    rule, (logits, labels) = fitted(waves(count, SHAPE, rng), rng, keep), model(5000, rng)
    classes, probabilities, sure = rule.answers(waves(5000, SHAPE, rng), logits)
    right = classes == labels
    assert sure[right].mean() >= keep
    assert sure[~right].mean() < sure[right].mean()
    if count == 2000:
        assert sure[right].mean() < keep + 0.045
        assert rule.temperature == pytest.approx(3, rel=0.1)
        uncalibrated = Certainty().answers(np.zeros((5000, 1, 1)), logits).probabilities
        errors = [calibration_error(each, right) for each in (probabilities, uncalibrated)]
        assert errors[0] < 0.03 < errors[1]


def test_a_tolerance_limit_needs_90_answers():
    """0.95**90 is just under 1%."""
    assert [allowed_losses(count, 0.95) for count in (89, 90)] == [None, 0]


def test_blank_and_noise_frames_are_not_sure_whatever_their_logits():
    rng = np.random.default_rng(0)
    rule = fitted(waves(300, SHAPE, rng), rng)
    blank = np.broadcast_to(rng.integers(0, 256, (50, 1, 1, 3)), (50, *SHAPE))
    assert not is_sure(rule, blank).any()
    for strength in (1, 10, 100):
        assert not is_sure(rule, rng.normal(blank, strength).clip(0, 255).astype(np.uint8)).any()
    assert rule.answers(blank[:1], np.array([[99.0, 0, 0, 0, 0]])).probabilities == [0.2]


def test_data_that_is_rough_or_has_a_blank_class_is_not_turned_away():
    rng = np.random.default_rng(0)
    rough = rng.integers(100, 130, (300, *SHAPE), np.uint8)
    rule = fitted(rough, rng)
    assert is_sure(rule, rough).all() and not is_sure(rule, rough * 0).any()

    mixed = np.concatenate([rough, waves(300, SHAPE, rng)])
    rule = fitted(mixed, rng)
    assert is_sure(rule, mixed).mean() > 0.98 and not is_sure(rule, rough * 0).any()

    images, (logits, labels) = waves(1000, SHAPE, rng), model(1000, rng)
    labels = np.where(np.arange(1000) < 10, 4, labels % 4)
    images[:10] = 7
    rule = calibrate(Scored(images, logits), labels, Split(images, labels), 0.95)
    assert is_sure(rule, images).all() and not is_sure(rule, rough).any()


def test_unknown_images_move_the_thresholds_against_them():
    images = waves(2000, SHAPE, np.random.default_rng(0))
    close_calls = np.zeros((200, 5)) + np.linspace([30, 30, 0, 0, 0], [32, 30, 0, 0, 0], 200)
    unknown = Scored(images[:200], close_calls)
    plain, taught = (fitted(images, np.random.default_rng(1), 0.95, u) for u in (None, unknown))
    before, after = (rule.answers(images[:200], close_calls).sure.sum() for rule in (plain, taught))
    assert after < before


@pytest.mark.parametrize("entry", ['"temperature": 0', '"least_logit": NaN', '"least_margin": "2"'])
def test_an_edited_rule_that_makes_no_sense_is_named(tmp_path, entry):
    (path := tmp_path / "certainty.json").write_text(f"{{{entry}}}")
    with pytest.raises(BadInput, match=entry.split('"')[1]):
        Certainty.load(path)
