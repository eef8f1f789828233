import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from nearfab.core.dataset import Split
from nearfab.core.errors import GateFailed
from nearfab.core.onnx import write_onnx
from nearfab.core.recipe import Add, Conv, Dense, Dropout, Pool, Recipe, load_recipe
from nearfab.core.settings.train import Method
from nearfab.nn import train as training
from nearfab.nn.build import companion_steps, plain_model, training_model
from nearfab.nn.freeze import to_network
from nearfab.nn.imported import onnx_outputs
from nearfab.nn.optimize import companion_loss, mean_loss
from nearfab.nn.predict import predictor
from nearfab.nn.train import train
from tests.synthetic import make_dataset

SMALL = Recipe(layers=[Conv(units=6), Pool(), Dropout(rate=0.2), Dense()])
EVERYTHING = Recipe(
    layers=[
        Conv(units=4, padding=1, batch_norm="after"),
        Pool(size=3, stride=2, padding="same"),
        Conv(units=4, groups=4, padding="same", activation="relu6"),
        Conv(units=4, groups=2, kernel=1, activation="linear", batch_norm="none"),
        Add(skip="pool1"),
        Conv(units=8, kernel=(2, 1), stride=(2, 1), activation="leaky_relu"),
        Pool(size=(1, 2)),
        Pool(kind="average", size=2, stride=1, padding="same"),
        Dense(units=8, batch_norm="before"),
        Dense(),
    ]
)


def same_weights(first, second):
    pairs = zip(first.model.get_weights(), second.model.get_weights(), strict=True)
    return all((a == b).all() for a, b in pairs)


def assert_freezes(model, images, path):
    write_onnx(to_network(model), path)
    (expected,) = predictor(model)(images)
    np.testing.assert_allclose(onnx_outputs(path, images), expected, atol=1e-4 * np.ptp(expected))


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_each_optimizer_learns(optimizer, tiny_dataset):
    trained = train(SMALL, tiny_dataset, Method(epochs=8, optimizer=optimizer))
    assert trained.history[-1].validation_accuracy > 0.95


def test_every_kind_of_layer_trains_with_companions_and_freezes_without(tiny_dataset, tmp_path):
    method = Method(epochs=12, deep_supervision=True, loss="hinge")
    trained = train(EVERYTHING, tiny_dataset, method)
    last = trained.history[-1]
    assert list(last.companions) == ["pool1", "pool2", "pool3"]
    assert min(last.validation_accuracy, *last.companions.values()) > 0.9
    assert len(last.gradients) == 6 and min(trained.history[0].gradients.values()) > 0
    assert_freezes(trained.model, tiny_dataset.test.images, tmp_path / "frozen.onnx")
    frozen, planned = to_network(trained.model), EVERYTHING.network(tiny_dataset.shape, 3)
    assert frozen.shapes == planned.shapes and frozen.macs == planned.macs


def test_pooling_early_computes_what_the_recipe_says(tiny_dataset):
    fast = training_model(EVERYTHING, tiny_dataset, 0, [], "float32")
    random = np.random.default_rng(0)
    for weight in fast.weights:
        values = random.normal(0, 0.5, weight.shape).astype(np.float32)
        values = np.abs(values) if "variance" in weight.name else values
        weight.assign(weight.constraint(values) if weight.constraint else values)
    images = tiny_dataset.test.images.astype(np.float32)
    plain = plain_model(EVERYTHING, tiny_dataset, fast)
    np.testing.assert_allclose(plain(images), fast(images), atol=1e-4)


def test_a_killed_run_resumes_to_the_same_weights(tiny_dataset, tmp_path, monkeypatch):
    method, path = Method(epochs=4, rotation=10), tmp_path / "state.npz"
    run_epoch, started = training._run_epoch, []

    def killed_once(number, *others):
        started.append(number)
        if started == [0, 1, 2]:
            raise KeyboardInterrupt
        return run_epoch(number, *others)

    whole = train(SMALL, tiny_dataset, method, seed=5)
    assert not same_weights(whole, train(SMALL, tiny_dataset, method, seed=6))
    monkeypatch.setattr(training, "_run_epoch", killed_once)
    with pytest.raises(KeyboardInterrupt):
        train(SMALL, tiny_dataset, method, 5, path)
    resumed = train(SMALL, tiny_dataset, method, 5, path)
    assert started == [0, 1, 2, 2, 3] and same_weights(whole, resumed)
    assert [epoch.loss for epoch in resumed.history] == [epoch.loss for epoch in whole.history]


def test_an_earlier_epoch_is_kept_when_training_turns_bad(tiny_dataset, monkeypatch):
    def spoiled_late(number, trainer, *others):
        if number == 5:
            trainer.kernels["dense1"].assign(-100 * trainer.kernels["dense1"])
        return run_epoch(number, trainer, *others)

    run_epoch = training._run_epoch
    monkeypatch.setattr(training, "_run_epoch", spoiled_late)
    trained = train(SMALL, tiny_dataset, Method(epochs=6))
    (logits,) = predictor(trained.model)(tiny_dataset.test.images)
    assert trained.kept_epoch == 5 and trained.history[-1].validation_accuracy < 0.5
    assert (logits.argmax(axis=1) == tiny_dataset.test.labels).mean() > 0.95


def test_a_loss_of_nan_stops_with_advice(tiny_dataset):
    with pytest.raises(GateFailed, match=r"NaN.*train.learning_rate"):
        train(SMALL, tiny_dataset, Method(epochs=3, optimizer="sgd", learning_rate=1e30))


def test_a_rare_class_is_learnt():
    data = make_dataset(train=900)
    kept = (data.train.labels != 2) | (np.arange(900) < 12)
    data = replace(data, train=Split(data.train.images[kept], data.train.labels[kept]))
    assert train(SMALL, data, Method(epochs=4)).history[-1].validation_accuracy > 0.95


def test_the_squared_hinge_and_the_companions_threshold():
    logits = np.array([[2.0, 0.5, -3.0]], np.float32)
    assert float(mean_loss(Method(loss="hinge"), np.array([1]), logits)) == 3**2 + 0.5**2
    kernel = np.zeros((2, 2), np.float32)
    assert [float(companion_loss(loss, kernel, gamma=1)) for loss in (0.5, 1.5)] == [0, 0.5]


def test_companions_default_to_hidden_layers_where_there_is_no_pool():
    recipe = Recipe(layers=[Conv(units=2), Dense(units=4), Dense()])
    assert [step.name for step in companion_steps(recipe, 3)] == ["conv1", "dense1"]


TWO_DEVICES = """
import nearfab.nn, tensorflow as tf
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.nn.test_train import *

both, data = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), make_dataset()
# Without batch norm and dropout, sharing a batch out changes nothing.
bare = Recipe(layers=[Conv(units=4, batch_norm="none"), Dense()])
method = Method(epochs=1, optimizer="sgd")
one = train(bare, data, method).model.get_weights()
with both.scope():
    assert train(SMALL, data, Method(epochs=8)).history[-1].validation_accuracy > 0.95
    two = train(bare, data, method).model.get_weights()
for a, b in zip(one, two):
    np.testing.assert_allclose(a, b, atol=1e-4)
"""


def test_two_virtual_devices_train_as_one_does(pytestconfig):
    command = [sys.executable, "-c", TWO_DEVICES]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# An epoch is one step here, and dsn-nin's batch norms need dozens to forget their first statistics.
@pytest.mark.parametrize(
    ("name", "shape", "epochs"), [("alexnet", (224, 224, 3), 10), ("dsn-nin", (32, 32, 3), 80)]
)
def test_the_large_recipes_learn_a_few_images_and_freeze(name, shape, epochs, tmp_path):
    data = make_dataset((8, 8, 3), classes=2, train=4, validation=4, test=2)
    splits = {
        part: Split(split.images.repeat(shape[0] // 8, 1).repeat(shape[1] // 8, 2), split.labels)
        for part in ("train", "validation", "test")
        if (split := getattr(data, part))
    }
    data = replace(data, **splits)
    trained = train(load_recipe(name), data, Method(epochs=epochs, batch_size=4))
    assert trained.history[trained.kept_epoch - 1].validation_accuracy == 1
    assert_freezes(trained.model, data.test.images, tmp_path / "frozen.onnx")
