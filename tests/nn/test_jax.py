"""Keras takes its backend once, on import, so JAX runs in processes of its own."""

import os
import subprocess
import sys

import numpy as np
import pytest

from nearfab import api
from nearfab.core.settings.train import Method
from nearfab.nn.backends import backend
from nearfab.nn.feed import Feeder
from nearfab.nn.schedule import with_defaults
from tests.nn.test_train import EVERYTHING
from tests.synthetic import make_dataset, write_npz


@pytest.fixture
def on_jax(pytestconfig):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"KERAS_BACKEND": "jax"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def take_three_steps(path):
    """From the same weights on any backend. Saves the step's figures, then the new weights."""
    data = make_dataset()
    method = with_defaults(Method(deep_supervision=True), data.train)
    trainer, random = backend.Trainer(EVERYTHING, data, method, 0), np.random.default_rng(0)
    for kernel in trainer.kernels.values():
        kernel.assign(random.normal(0, 0.3, kernel.shape))
    images, labels = next(Feeder(data.train, method, 0).chunks(0))
    figures = trainer.steps(images[:3], labels[:3], np.float32([0.01, 0.02, 0.03]), alpha=0.1)
    # Adam turns rounding noise into whole steps for a bias that a later batch norm cancels.
    weights = [w.numpy() for w in trainer.model.weights if w.ndim > 1 or "variance" in w.name]
    np.savez(path, figures, *weights)


def test_both_backends_take_the_same_steps(on_jax, tmp_path):
    take_three_steps(tmp_path / "tensorflow.npz")
    script = """
import sys
sys.modules["tensorflow"] = None
from tests.nn.test_jax import take_three_steps
take_three_steps(sys.argv[1])
"""
    on_jax("-c", script, tmp_path / "jax.npz")
    with np.load(tmp_path / "tensorflow.npz") as ours, np.load(tmp_path / "jax.npz") as theirs:
        assert len(ours) > 10
        for name in ours:
            np.testing.assert_allclose(theirs[name], ours[name], rtol=1e-3, atol=1e-3)


def test_a_killed_run_resumes_on_jax(on_jax):
    test = "tests/nn/test_train.py::test_a_killed_run_resumes_to_the_same_weights"
    on_jax("-m", "pytest", "-p", "no:cacheprovider", test)


def test_a_model_that_jax_trained_goes_on_with_tensorflow(on_jax, tmp_path):
    data, out = write_npz(tmp_path / "data.npz"), tmp_path / "run"
    on_jax("-m", "nearfab", "train", "--data", data, "--out", out, "--set", "train.epochs=8")
    trained = (out / "model.keras").read_bytes()
    api.freeze(out=out)
    assert (out / "model.keras").read_bytes() == trained and (out / "frozen.onnx").exists()
