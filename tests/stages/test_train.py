from dataclasses import replace

import numpy as np
import pytest

from nearfab.core.dataset import Split
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.recipe import Conv, Dense, Pool, Recipe, ResponseNorm, load_recipe
from nearfab.stages import hardware_gate, train
from tests.synthetic import make_dataset


@pytest.fixture
def job_for(make_job, tmp_path):
    def make(layers, settings=None, **others):
        Recipe(layers=layers).save(path := tmp_path / "recipe.toml")
        return make_job({"train": settings or {}}, model_kind="recipe", model_file=path, **others)

    return make


def test_the_stage_reports_a_model_that_plain_keras_runs_on_raw_pixels(job_for):
    data = make_dataset(classes=20, train=400)
    job = job_for([Conv(units=8), Pool(), Dense()], {"epochs": 6}, dataset=data)
    train.build(job)
    train.gate(job)
    import keras

    logits = keras.saving.load_model(job.out / "model.keras")(data.test.images)
    assert (np.argmax(logits, axis=1) == data.test.labels).mean() == job.figures["accuracy"] > 0.9
    assert job.figures["top5_accuracy"] == 1 and job.figures["device"]
    assert job.sections["network"] == {"weights": 72 + 72 * 20, "macs": 36 * 72 + 72 * 20}
    assert len(job.detail["history"]) == 6


def test_random_labels_fail_the_gate_and_are_diagnosed(job_for):
    data = make_dataset(train=60, validation=150)
    shuffle = np.random.default_rng(0).permutation
    data = replace(data, train=Split(data.train.images, shuffle(data.train.labels)))
    data = replace(data, validation=Split(data.validation.images, shuffle(data.validation.labels)))
    job = job_for([Dense(units=64), Dense()], {"epochs": 30}, dataset=data)
    train.build(job)
    assert job.figures["diagnosis"] == "overfits"
    with pytest.raises(GateFailed, match="guessing gives 33"):
        train.gate(job)


@pytest.mark.parametrize(
    ("labels", "answers", "least", "passes"),
    [
        ([0] * 95 + [1] * 5, [0] * 100, None, False),
        ([0] * 95 + [1] * 5, [0] * 96 + [1] * 4, None, True),
        ([0, 1, 2], [0, 1, 2], None, True),
        ([0] * 4, [0] * 4, None, True),
        ([0, 1] * 50, [0, 1] * 40 + [1, 0] * 10, 0.8, True),
        ([0, 1] * 50, [0, 1] * 40 + [1, 0] * 10, 0.81, False),
    ],
)
def test_the_verdict_allows_for_unbalanced_and_tiny_splits(
    labels, answers, least, passes, make_job, tiny_dataset
):
    split = Split(np.zeros((len(labels), 8, 8, 1), np.uint8), np.array(labels))
    data = replace(tiny_dataset, validation=split, test=split)
    job, logits = make_job({"train": {"min_accuracy": least}}, dataset=data), np.eye(3)[answers]
    try:
        train.judge(job, logits, logits, "")
    except GateFailed:
        assert not passes
    else:
        assert passes


def test_tuning_grows_a_network_that_underfits_and_saves_its_recipe(job_for):
    layers = [Dense(units=2, activation="linear"), Dense()]
    data = make_dataset(classes=16, train=320, validation=160)
    job = job_for(layers, {"epochs": 8, "tune_rounds": 1}, dataset=data)
    train.build(job)
    first, last = job.detail["rounds"]
    assert (first["verdict"], last["move"], last["kept"]) == ("underfits", "grow", True)
    assert last["validation_accuracy"] > first["validation_accuracy"]
    assert load_recipe(job.out / "tuned.toml").layers[0].units == 3


def test_tuning_shrinks_a_network_that_fits(job_for):
    job = job_for([Dense(units=32), Dense()], {"epochs": 4, "tune_rounds": 1})
    train.build(job)
    assert load_recipe(job.out / "tuned.toml").layers[0].units == 24


def test_a_recipe_beyond_the_board_gets_the_nearest_that_fits(job_for):
    job = job_for([Conv(units=64), ResponseNorm(), Dense(units=256), Dense()])
    assert not hardware_gate.fits(job.run, job.run.recipe)
    assert "fits without its lrn layers and with" in hardware_gate.nearest_recipe(job.run)


def test_a_recipe_past_the_limit_is_refused_before_training(job_for):
    with pytest.raises(BadInput, match="past the limit"):
        train.check(job_for([Dense(units=10**8), Dense()]).run)


def test_changing_a_bit_width_does_not_retrain(job_for):
    first, second, third = (
        train.STAGE.depends(job_for([Dense(**fields), Dense()]).run)
        for fields in ({"units": 4}, {"units": 4, "weight_bits": 2}, {"units": 5})
    )
    assert first == second != third
