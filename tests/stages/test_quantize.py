import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from nearfab.core import reference
from nearfab.core.dataset import Dataset, Split
from nearfab.core.errors import BadInput, DoesNotFit, GateFailed
from nearfab.core.network import LINEAR
from nearfab.core.onnx import read_onnx, write_onnx
from nearfab.core.recipe import Conv, Dense, Pool, Recipe
from nearfab.core.settings.quantize import QuantizeSettings
from nearfab.quantize import compress, posttraining, sensitivity
from nearfab.quantize.channels import with_layers
from nearfab.quantize.compress import Compression
from nearfab.stages.quantize import OUTPUT, STAGE
from tests.quantize.floats import classifier
from tests.strategies import random_images
from tests.synthetic import make_dataset

DATASET = make_dataset(classes=6, train=600, validation=200)
NETWORK = classifier(DATASET)
QUICK = {"method": "post-training"}


@pytest.fixture
def job_for(make_job):
    def make(quantize=QUICK, network=NETWORK, dataset=DATASET, firmware=None, **choices):
        sections = {"quantize": quantize, "firmware": firmware or {}}
        job = make_job(sections, dataset, **({"model_kind": "onnx"} | choices))
        write_onnx(network, job.run.path("frozen.onnx"))
        return job

    return make


def finish(job):
    STAGE.build(job)
    STAGE.gate(job)
    return {layer["name"]: layer for layer in job.detail["layers"]}


def save_recipe(folder, **first):
    layers = [Conv(units=8, **first), Conv(units=12, weight_bits=3), Pool(), Dense()]
    Recipe(layers=layers).save(folder / "recipe.toml")
    return {"model_kind": "recipe", "model_file": folder / "recipe.toml"}


def test_defaults_keep_the_accuracy_in_few_bits_and_report_each_layer(job_for):
    job = job_for({})
    layers = finish(job)
    assert job.figures["accuracy"] == 1
    assert job.figures["weight_bits"] <= 5
    size = sum(layer.get("weight_bytes", 0) for layer in layers.values())
    assert job.sections["network"]["weight_bytes"] == np.ceil(size)
    assert 0 < layers["conv1"]["error"] < 0.5
    assert layers["conv1"]["saturation"] < 0.05
    assert layers["conv2"]["multipliers"] > 0


def test_the_fast_path_needs_no_tensorflow():
    code = "import sys, nearfab.quantize.statistics; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_layers_setting_outranks_the_general_one_which_outranks_the_recipe(job_for, tmp_path):
    recipe = save_recipe(tmp_path, weight_bits=8, activation_bits=4)
    settings = {"activation_bits": 7, "layers": {"conv2": {"activation_bits": 5}}, "max_loss": 5}
    layers = finish(job_for(QUICK | settings, **recipe))
    found = [(layers[n]["weight_bits"], layers[n]["activation_bits"]) for n in ("conv1", "conv2")]
    assert found == [(8, 7), (3, 5)]


@pytest.mark.parametrize(
    "layers", [{"conv9": {"sparsity": 0}}, {"dense1": {"prune_channels": 0.5}}]
)
def test_a_setting_that_fits_no_layer_is_refused(job_for, layers):
    with pytest.raises(BadInput, match=r"fits no layer.*conv1, conv2"):
        STAGE.build(job_for({"layers": layers}))


def test_a_changed_weight_fails_the_gate(job_for):
    job = job_for()
    STAGE.build(job)
    network = read_onnx(job.out / OUTPUT)
    weights = network.convs[-1].weights.copy()
    weights.flat[np.abs(weights).argmax()] = 0
    write_onnx(
        with_layers(network, [replace(network.convs[-1], weights=weights)]), job.out / OUTPUT
    )
    with pytest.raises(GateFailed, match="differs"):
        STAGE.gate(job)


def test_lost_accuracy_fails_the_gate(job_for):
    with pytest.raises(GateFailed, match=r"falls from 100\.00%"):
        finish(job_for(QUICK | {"sparsity": 0.97}))


def test_a_hard_task_may_drift_further_and_a_larger_loss_never_tightens_that():
    losses = (0.1, 0.15, 0.2, 1)
    hard, easy = (
        [QuantizeSettings(max_loss=loss).drift_limit_at(error_rate) for loss in losses]
        for error_rate in (0.15, 0.01)
    )
    assert hard == pytest.approx([0.3, 1.5, 1.5, 3])
    assert easy == pytest.approx([0.3, 0.45, 0.6, 3])


def test_drifting_logits_fail_the_gate_though_no_answer_changes(job_for):
    job = job_for(QUICK | {"weight_bits": 2, "activation_bits": 2, "max_loss": 0.02})
    with pytest.raises(GateFailed, match=r"logits drift.*bits are fixed"):
        finish(job)
    assert job.figures["validation_accuracy"] == 1


def test_a_failed_attempt_is_widened_a_bounded_number_of_times(job_for, monkeypatch):
    honest = sensitivity._curve
    monkeypatch.setattr(sensitivity, "_curve", lambda m: honest({b: d / 30 for b, d in m.items()}))
    monkeypatch.setattr("nearfab.core.settings.quantize._LEAST_DRIFT_LIMIT", 0.0)
    settings = QUICK | {"max_loss": 0.015}
    job = job_for(settings)
    finish(job)
    first, *_, last = job.detail["attempts"]
    assert first["objection"]
    assert last["kept"]
    assert last["weight_bytes"] > first["weight_bytes"]
    with pytest.raises(GateFailed, match=r"quantize\.attempts"):
        finish(job_for(settings | {"attempts": 1}))


def test_a_size_that_bits_cannot_reach_removes_channels(job_for):
    most = NETWORK.weight_count * 2 // 8 - 10
    job = job_for({"max_weight_bytes": most, "max_loss": 1, "steps": 200})
    finish(job)
    assert job.sections["network"]["weight_bytes"] <= most
    assert read_onnx(job.out / OUTPUT).weight_count < NETWORK.weight_count


def test_asked_for_pruning_reaches_the_file(job_for):
    pruning = {"conv1": {"prune_channels": 0.25}, "conv2": {"sparsity": 0.6}}
    job = job_for({"layers": pruning, "method": "training", "weight_bits": 3, "steps": 200})
    finish(job)
    first, second, _ = read_onnx(job.out / OUTPUT).convs
    assert job.figures["method"] == "training"
    assert first.units == 6
    assert 0.6 <= round(np.mean(second.weights == 0), 2) < 0.65


def test_a_method_that_loses_to_plain_rounding_is_not_kept(job_for, monkeypatch):
    honest = posttraining.quantize

    def spoilt(network, widths, *others):
        return honest(network, dict.fromkeys(widths, 2), *others)

    monkeypatch.setattr(posttraining, "quantize", spoilt)
    job = job_for(QUICK | {"weight_bits": 8, "activation_bits": 8}, board="zcu104")
    assert finish(job)["conv1"]["activation_bits"] == 8
    assert job.figures["drift"] < 0.01


def test_few_images_are_trained_on_only_when_the_gate_would_fail(job_for):
    few = replace(DATASET, train=Split(DATASET.train.images[:12], DATASET.train.labels[:12]))
    job = job_for({"steps": 5, "max_loss": 0.02}, dataset=few, board="zcu104")
    finish(job)
    assert not any(attempt["trained"] for attempt in job.detail["attempts"])
    narrow = {"steps": 5, "max_loss": 0.02, "weight_bits": 2, "activation_bits": 2}
    job = job_for(narrow, dataset=few, board="zcu104")
    STAGE.build(job)
    assert [attempt["trained"] for attempt in job.detail["attempts"]] == [False, True]


def test_a_hopeless_goal_forecasts_no_absurd_loss(job_for, monkeypatch):
    honest = sensitivity._curve
    monkeypatch.setattr(sensitivity, "_curve", lambda m: honest({b: d * 1e4 for b, d in m.items()}))
    with pytest.raises(GateFailed, match="would cost more than 10 points"):
        STAGE.build(job_for(QUICK | {"max_weight_bytes": 500, "prune_channels": 0}, board="zcu104"))


def test_outputs_without_labels_are_gated_on_their_error(job_for):
    splits = (DATASET.train, DATASET.validation, DATASET.test)
    unlabelled = Dataset((), *(Split(each.images, np.full(len(each), -1)) for each in splits))
    job = job_for({}, dataset=unlabelled, board="zcu104")
    finish(job)
    assert 0 < job.figures["relative_error"] < 0.04
    assert job.figures["agreement"] == 1
    assert not any("accuracy" in figure for figure in job.figures)
    with pytest.raises(GateFailed, match="outputs differ"):
        finish(job_for({"weight_bits": 2}, dataset=unlabelled, board="zcu104"))
    with pytest.raises(BadInput, match="needs labelled data"):
        STAGE.build(job_for({"min_accuracy": 0.9}, dataset=unlabelled))


def with_offset(offset):
    """NETWORK, as a model that scales its pixels about `offset` and then pads them."""
    first, *rest = NETWORK.layers
    scaling = replace(
        first,
        name="scaling",
        weights=np.full((1, 1, 1, 1), 0.5, np.float32),
        bias=np.float32([-offset / 2]),
        activation=LINEAR,
    )
    # Padding only on one side, so that the pool which follows drops the extra outputs.
    reader = replace(
        first,
        inputs=("scaling",),
        weights=first.weights * 2,
        bias=first.bias + offset * first.weights.sum(axis=(0, 1, 2)),
        pads=(0, 0, 1, 1),
    )
    return replace(NETWORK, layers=(scaling, reader, *rest))


@pytest.mark.parametrize("settings", [QUICK, {"method": "training", "steps": 5, "sparsity": 0.01}])
def test_pixels_keep_every_bit_under_an_offset_that_matters(job_for, monkeypatch, settings):
    monkeypatch.setattr(compress, "_PIXELS_SHARE", 0)
    job = job_for(settings, with_offset(211), board="zcu104")
    finish(job)
    images = random_images(DATASET.shape, 8)
    padded = reference.maps(read_onnx(job.out / OUTPUT), images)["scaling_padded"]
    wanted = np.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=211)
    np.testing.assert_array_equal(padded, wanted)


def test_an_offset_that_does_not_matter_adds_no_layer(job_for):
    assert "scaling_padded" not in finish(job_for(QUICK, with_offset(128), board="zcu104"))


def test_a_rate_out_of_reach_names_the_nearest_result(job_for):
    with pytest.raises(DoesNotFit, match=r"9,000,000 frames/s.*nearest result.*frames/s"):
        STAGE.build(job_for(firmware={"frames_per_second": 9e6}))


def test_an_accuracy_that_the_float_model_lacks_is_refused(job_for):
    labels = np.where(np.arange(200) < 20, 0, DATASET.validation.labels)
    dataset = replace(DATASET, validation=replace(DATASET.validation, labels=labels))
    with pytest.raises(GateFailed, match=r"frozen model gets 92\.00%"):
        STAGE.build(job_for({"min_accuracy": 0.95}, dataset=dataset))


def test_a_recipe_that_cannot_reach_a_goal_is_refused_before_training(job_for, tmp_path):
    recipe = save_recipe(tmp_path)
    STAGE.check(job_for({"max_weight_bytes": 400}, **recipe).run)
    with pytest.raises(DoesNotFit, match="cannot reach 100 bytes"):
        STAGE.check(job_for({"max_weight_bytes": 100}, **recipe).run)


def test_a_board_for_hls_only_needs_no_plan(job_for):
    assert "luts" not in finish(job_for(board="zcu104"))["conv1"]


def test_a_rate_that_the_real_weights_miss_is_searched_for_again(job_for, monkeypatch):
    judged, honest = [], Compression._judged

    def slow_at_first(self, *arguments, **keywords):
        attempt = honest(self, *arguments, **keywords)
        judged.append(attempt)
        if len(judged) == 1:
            self.attempts[-1] = attempt = replace(attempt, cost=replace(attempt.cost, plan=None))
        return attempt

    monkeypatch.setattr(Compression, "_judged", slow_at_first)
    job = job_for(QUICK | {"max_loss": 0.05}, firmware={"frames_per_second": 1000})
    finish(job)
    assert judged[1].cost.rate > judged[0].cost.rate
    assert not job.detail["attempts"][0]["kept"]
