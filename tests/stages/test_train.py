from dataclasses import replace

import numpy as np
import pytest

from nearfab.core.dataset import Dataset, Split
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.recipe import Conv, Dense, Pool, Recipe, ResponseNorm, load_recipe
from nearfab.core.settings import Settings
from nearfab.nn import augmentation
from nearfab.stages import hardware_gate, train
from tests.scenes import dataset_of, spectra, strokes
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
    with pytest.raises(GateFailed, match=r"guessing gives 33.*check the labels"):
        train.gate(job)


def trained(job):
    train.build(job)
    train.gate(job)
    return job


def test_a_peaks_position_is_learnt_in_full_and_the_users_flip_is_blamed(job_for):
    data, layers = dataset_of(spectra, 300, 100, peaks=(120, 127.5, 135)), [Dense()]
    job = trained(job_for(layers, {"epochs": 8}, dataset=data))
    assert job.figures["accuracy"] == 1
    (job.work / "round0.npz").unlink()
    mirrored = {"epochs": 8, "flip": "horizontal"}
    with pytest.raises(GateFailed, match=r"nearest training image gives 100.*that train\.flip"):
        trained(job_for(layers, mirrored, dataset=data))


def test_a_class_that_cannot_be_found_is_tried_for_and_named(job_for):
    def with_defects(split):
        return Split(split.images, np.where(np.arange(len(split)) % 50 == 0, 2, split.labels))

    data = make_dataset(classes=2, train=600, validation=250)
    splits = map(with_defects, (data.train, data.validation, data.test))
    data = Dataset(("a", "b", "defect"), *splits)
    job = job_for([Dense()], {"epochs": 4, "shift": 0}, dataset=data)
    with pytest.raises(GateFailed, match=r"'defect' is never found.*Add images of it"):
        trained(job)
    assert [each["kept"] for each in job.detail["rounds"]] == [True, False]
    assert job.figures["balanced_accuracy"] < 0.7 < 0.95 < job.figures["accuracy"]
    job.run.settings = job_for([Dense()], {"min_accuracy": 0.9}).run.settings
    train.gate(job)


def test_a_harmful_move_that_neighbours_approve_of_is_taken_back(job_for, monkeypatch):
    monkeypatch.setattr(
        augmentation._Evidence, "is_symmetry", lambda _, name, value: name == "flip"
    )
    layers = [Conv(units=6), Pool(size="global"), Dense()]
    job = trained(job_for(layers, {"epochs": 12}, dataset=dataset_of(strokes, 200, 60)))
    assert job.detail["rounds"][0]["validation_accuracy"] < 0.8
    assert job.figures["accuracy"] > 0.95 and job.detail["method"]["flip"] == "none"


def test_tuning_grows_a_network_that_underfits_and_saves_its_recipe(job_for):
    layers = [Dense(units=2, activation="linear"), Dense()]
    data = make_dataset(classes=16, train=320, validation=160)
    job = job_for(layers, {"epochs": 8, "tune_rounds": 1}, dataset=data)
    train.build(job)
    first, *_, last = job.detail["rounds"]
    assert (first["verdict"], last["move"], last["kept"]) == ("underfits", "grow", True)
    assert last["validation_accuracy"] > first["validation_accuracy"]
    assert load_recipe(job.out / "tuned.toml").layers[0].units == 3


def test_tuning_shrinks_a_network_that_fits(job_for):
    job = job_for([Dense(units=32), Dense()], {"epochs": 4, "tune_rounds": 1})
    train.build(job)
    assert load_recipe(job.out / "tuned.toml").layers[0].units == 24


def test_a_recipe_beyond_the_board_gets_the_nearest_that_fits(job_for):
    job = job_for([Conv(units=64), ResponseNorm(), Dense(units=256), Dense()])
    job.run.settings = Settings.parse({"firmware": {"style": "streaming"}}, "test")
    assert not hardware_gate.fits(job.run, job.run.recipe)
    assert "fits with" in hardware_gate.nearest_recipe(job.run)


def test_a_recipe_past_the_limit_is_refused_before_training(job_for):
    with pytest.raises(BadInput, match="past the limit"):
        train.check(job_for([Dense(units=10**5), Dense(units=10**5), Dense()]).run)


def test_changing_a_bit_width_does_not_retrain(job_for):
    first, second, third = (
        train.STAGE.depends(job_for([Dense(**fields), Dense()]).run)
        for fields in ({"units": 4}, {"units": 4, "weight_bits": 2}, {"units": 5})
    )
    assert first == second != third
