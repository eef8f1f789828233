import importlib
import os

import pytest

import nearfab.nn


@pytest.mark.parametrize(("asked", "used"), [("torch", "tensorflow"), ("jax", "jax")])
def test_the_callers_keras_backend_is_kept(asked, used, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", asked)
    importlib.reload(nearfab.nn)
    assert os.environ["KERAS_BACKEND"] == asked
    with nearfab.nn.keras_backend():
        assert os.environ["KERAS_BACKEND"] == used
    assert os.environ["KERAS_BACKEND"] == asked
