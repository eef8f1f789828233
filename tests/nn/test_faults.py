from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.core.dataset import Split
from nearfab.nn.class_order import output_classes
from nearfab.nn.faults import Examination


def examined(labels, visible=False, groups=None):
    """Training has the labels ten times over. Images show their class only if `visible`."""
    random, labels = np.random.default_rng(0), np.array(labels)

    def split(labels):
        pixels = labels[:, None] if visible else random.integers(0, 256, (len(labels), 4))
        return Split(pixels.astype(np.uint8)[:, None, :, None], labels)

    data = SimpleNamespace(
        classes=tuple(f"c{label}" for label in range(labels.max() + 1)),
        train=split(np.tile(labels, 10)),
        validation=split(labels),
        validation_groups=groups,
    )
    return Examination(data)


def faults(labels, answers, learnt=True, **options):
    def classify(images):
        return np.arange(200) if learnt else np.array([-1])

    return examined(labels, **options).faults(np.array(answers), classify)


def kinds(*arguments, **options):
    return [fault.kind for fault in faults(*arguments, **options)]


def right_for(share, labels):
    wrong = np.arange(len(labels)) >= share * len(labels)
    return (np.array(labels) + wrong) % (max(labels) + 1)


@pytest.mark.parametrize(
    ("classes", "share", "found"),
    [(2, 0.53, ["chance"]), (2, 0.6, []), (10, 0.14, ["chance"]), (100, 0.1, [])],
)
def test_a_hair_over_chance_fails_however_large_the_split(classes, share, found):
    labels = np.arange(5000) % classes
    assert kinds(labels, right_for(share, labels)) == found


def test_copies_of_one_photo_count_as_one_trial():
    groups = np.arange(72) // 3
    answers = right_for(17 / 24, groups % 2)
    assert kinds(groups % 2, answers) == []
    assert kinds(groups % 2, answers, groups=groups) == ["chance"]


@pytest.mark.parametrize(
    ("count", "share", "found"), [(100, 0.94, ["floor"]), (100, 0.97, []), (2000, 0.99, [])]
)
def test_a_model_clearly_under_the_floor_fails(count, share, found):
    labels = np.arange(count) % 4
    assert kinds(labels, right_for(share, labels), visible=True) == found


@pytest.mark.parametrize(
    ("hits", "false_alarms", "words"),
    [(0, 0, "'c2' is never found"), (1, 4, "'c2' is found only by luck"), (2, 1, ""), (5, 20, "")],
)
def test_a_rare_class_must_be_found(hits, false_alarms, words):
    labels = np.array([2] * 5 + [0, 1] * 120)
    answers = labels.copy()
    answers[hits:5], answers[5 : 5 + false_alarms] = 0, 2
    found = [fault.message for fault in faults(labels, answers)]
    assert len(found) == bool(words) and all(words in message for message in found)


def test_always_naming_the_large_class_names_the_small_one():
    first, second = faults([0] * 98 + [1] * 2, [0] * 100)
    assert "'c1' is never found" in first.message and second.kind == "chance"


def test_two_misses_among_many_classes_count_only_if_training_images_are_missed_too():
    labels = np.arange(200) % 100
    answers = np.where(labels == 7, 8, labels)
    assert kinds(labels, answers) == []
    assert kinds(labels, answers, learnt=False) == ["class"]


def test_a_pair_that_is_mixed_up_is_noticed():
    labels = np.arange(200) % 10
    mixed = np.where(labels < 2, np.arange(200) // 10 % 2, labels)
    assert "each other" in next(examined(labels).doubts(mixed))
    assert not list(examined(labels).doubts(right_for(0.8, labels)))


def answering(order, accuracy, images, seed=0):
    """Logits and labels of a model whose output n stands for the class order[n]."""
    random, labels = np.random.default_rng(seed), np.arange(len(order) * images) % len(order)
    guesses = random.integers(0, len(order), len(labels))
    meant = np.where(random.random(len(labels)) < accuracy, labels, guesses)
    return np.eye(len(order))[meant][:, order], labels


@given(st.integers(2, 12).flatmap(lambda count: st.permutations(range(count))))
def test_any_order_of_outputs_is_recovered(order):
    assert output_classes(*answering(order, 0.9, 20)).tolist() == order


def test_two_swapped_among_a_hundred_are_found():
    order = [*range(40), 41, 40, *range(42, 100)]
    assert output_classes(*answering(order, 0.95, 10)).tolist() == order


@given(st.integers(2, 100), st.floats(0, 1), st.integers(0, 99))
def test_a_weak_model_in_the_right_order_is_left_alone(classes, accuracy, seed):
    order = list(range(classes))
    assert output_classes(*answering(order, accuracy, 10, seed)).tolist() == order


def test_a_class_that_is_only_mistaken_for_another_is_no_swap():
    labels = np.arange(90) % 3
    assert output_classes(np.eye(3)[np.minimum(labels + 1, 2)], labels).tolist() == [0, 1, 2]
