"""Trained models of each kind through the Python interface."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from nearfab import api
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.onnx import read_onnx, write_onnx
from nearfab.nn.tflite.interpreter import tflite_outputs
from nearfab.stages import freeze, imported
from nearfab.stages.original_gate import check_end_to_end
from tests.core.onnx.models import model, noise, quant
from tests.synthetic import make_dataset

EXPORTS = Path(__file__).parents[1] / "nn" / "tflite_exports"


def quantized(path, folder, data=None, **settings):
    api.quantize(data, out=folder / "run", model=path, board="ulx3s-85f", settings=settings)
    return json.loads((folder / "run" / "report.json").read_text())["stages"]


def predicted(folder, samples):
    return np.array([each.logits for each in api.predict(samples, out=folder / "run")])


def test_an_int8_file_needs_no_data_and_gives_its_values(tmp_path):
    path = EXPORTS / "signal_int8.tflite"
    stages = quantized(path, tmp_path)
    assert not any("accuracy" in name for figures in stages.values() for name in figures)
    samples = np.random.default_rng(1).uniform(-40, 15, (20, 12, 2))
    expected = tflite_outputs(path, samples)
    np.testing.assert_allclose(predicted(tmp_path, samples), expected, atol=0.02 * expected.std())


def test_an_int8_file_whose_integers_do_not_fit_is_rounded_by_its_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr("nearfab.stages.trained_model._fits", lambda run, network: False)
    path = EXPORTS / "signal_int8.tflite"
    figures = quantized(path, tmp_path)["quantize"]
    assert "from the ranges" in figures["method"]
    assert figures["original"]["relative_error"] < 0.05
    samples = np.random.default_rng(1).uniform(-40, 15, (20, 12, 2))
    expected = tflite_outputs(path, samples)
    np.testing.assert_allclose(predicted(tmp_path, samples), expected, atol=0.1 * expected.std())


def test_an_int8_file_with_no_data_is_gated_on_its_own_outputs(tmp_path):
    path = EXPORTS / "mobile_int8.tflite"
    assert quantized(path, tmp_path, **{"quantize.weight_bits": 8})["quantize"]["weight_bits"] > 7
    with pytest.raises(GateFailed, match=r"differ from those of mobile_int8\.tflite"):
        quantized(path, tmp_path, **{"quantize.activation_bits": 2})
    with pytest.raises(BadInput, match="need data"):
        quantized(path, tmp_path, **{"quantize.sparsity": 0.5})


def test_a_float_regressor_takes_unlabelled_samples_and_keeps_its_one_output(tmp_path):
    weights, path = noise(12, 1), tmp_path / "gauge.onnx"
    onnx.save(model((1, 12), "y = MatMul (x, w)", 1, w=weights), path)
    with pytest.raises(BadInput, match="they need no labels"):
        quantized(path, tmp_path)
    np.save(tmp_path / "x.npy", samples := np.random.default_rng(0).uniform(-3, 9, (80, 12)))
    stages = quantized(path, tmp_path, tmp_path / "x.npy")
    assert "accuracy" not in stages["freeze"]
    expected = samples @ weights
    assert np.abs(predicted(tmp_path, samples) - expected).mean() < 0.1 * expected.std()


def test_a_regressor_keeps_its_last_sigmoid(tmp_path):
    weights, path = noise(12, 2), tmp_path / "share.onnx"
    onnx.save(model((1, 12), "m = MatMul (x, w) y = Sigmoid (m)", 2, w=weights), path)
    np.save(tmp_path / "x.npy", samples := np.random.default_rng(0).uniform(-2, 2, (80, 12)))
    assert "dropped_ending" not in quantized(path, tmp_path, tmp_path / "x.npy")["freeze"]
    expected = 1 / (1 + np.exp(-samples @ weights))
    np.testing.assert_allclose(predicted(tmp_path, samples), expected, atol=0.04)


def job_for(make_job, path, kind, classes):
    data = make_dataset((9, 8, 3), classes=classes)
    return make_job({"train": {"scaling": "0..1"}}, data, model_kind=kind, model_file=path)


def test_a_network_that_leaves_its_int8_original_fails_the_gate(make_job):
    from nearfab.core import reference
    from nearfab.stages.original_gate import check_quantized
    from nearfab.stages.trained_model import trained_model

    job = job_for(make_job, EXPORTS / "picture_int8.tflite", "tflite", 3)
    freeze.build(job)
    network, original = read_onnx(job.out / "frozen.onnx"), trained_model(job.run)
    scaling = original.scaling(job.run.settings.train)
    check_quantized(job, original, scaling, lambda images: reference.logits(network, images))
    assert job.figures["original"]["agreement"] > 0.95
    with pytest.raises(GateFailed, match=r"differ from those of picture_int8\.tflite"):
        check_quantized(job, original, scaling, lambda images: -reference.logits(network, images))


def test_the_quantized_network_is_held_to_the_answers_of_its_int8_original(make_job):
    job = job_for(make_job, EXPORTS / "picture_int8.tflite", "tflite", 3)
    freeze.build(job)
    frozen = read_onnx(job.out / "frozen.onnx")
    write_onnx(frozen, job.run.path("frozen.onnx"))
    check_end_to_end(job, frozen, "")
    assert job.figures["original"]["agreement"] > 0.95
    *layers, last = frozen.layers
    wrong = replace(frozen, layers=(*layers, replace(last, weights=-last.weights, bias=-last.bias)))
    with pytest.raises(GateFailed, match=r"gives the answer of picture_int8\.tflite on 0"):
        check_end_to_end(job, wrong, "")


def test_qonnx_that_nearfab_misreads_fails_the_gate(make_job, tmp_path):
    def save(name, weights):
        nodes = quant("i", "x", 0.004, 8, 0) + quant("v", "w", 0.07, 4)
        nodes += "f = Flatten (i) y = MatMul (f, v)"
        onnx.save(model((1, 9, 8, 3), nodes, 3, w=weights), tmp_path / name)
        return tmp_path / name

    job = job_for(make_job, save("read.onnx", noise(216, 3)), "qonnx", 3)
    job.run.dataset = replace(job.run.dataset, classes=())
    imported.QONNX.build(job)
    imported.QONNX.gate(job)
    job.run.model_file = save("meant.onnx", noise(216, 3)[::-1].copy())
    with pytest.raises(GateFailed, match=r"differ from those of meant\.onnx"):
        imported.QONNX.gate(job)
