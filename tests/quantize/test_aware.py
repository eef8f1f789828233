import numpy as np
import pytest
from hypothesis import example, given, settings

from nearfab.core import reference
from nearfab.core.integer import IntegerConv, lower
from nearfab.quantize import aware, qat_model
from nearfab.quantize.posttraining import quantize
from nearfab.quantize.pruning import zero_smallest
from nearfab.quantize.widths import tensors
from tests.quantize.floats import random_float_network, relative_error
from tests.strategies import random_images, seeds


@settings(max_examples=15)
@given(seeds)
@example(140)  # Many totals lie exactly on a step.
def test_the_qat_model_computes_what_the_reference_does(seed):
    original = random_float_network(seed)
    images = random_images(original.input_shape, 64, seed)
    start = quantize(original, dict.fromkeys(tensors(original), 4), images)
    grids = lower(start.network).grids
    steps = {
        c.name: start.steps[c.name] * 2.0 ** grids[c.inputs[0]].exponent for c in original.convs
    }
    for network, bias_steps in ((original, {}), (start.network, steps)):
        maps = reference.maps(network, images)
        convs = {
            c.name: qat_model.Convolution(c, 1.0, maps[c.inputs[0]], None, bias_steps.get(c.name))
            for c in network.convs
        }
        logits = qat_model.build(network, convs)(images.astype(np.float32)).numpy()
        assert relative_error(logits, reference.logits(network, images)) < 1e-4


def test_training_beats_rounding_and_keeps_the_widths(calibration_set):
    start = quantize(
        calibration_set.network,
        dict.fromkeys(tensors(calibration_set.network), 2),
        calibration_set.images,
    )
    trained = aware.train(start, calibration_set, 400)
    assert calibration_set.drift(trained) < 0.7 * calibration_set.drift(start.network)
    steps = [step for step in lower(trained).layers if isinstance(step, IntegerConv)]
    assert [step.weight_span.signed_bits for step in steps] == [2, 2, 2]


def test_training_starts_from_the_rounded_weights(calibration_set, monkeypatch):
    monkeypatch.setattr(aware, "_LEARNING_RATE", 0.0)
    start = quantize(
        calibration_set.network,
        dict.fromkeys(tensors(calibration_set.network), 3),
        calibration_set.images,
    )
    for before, after in zip(
        start.network.convs, aware.train(start, calibration_set, 2).convs, strict=True
    ):
        np.testing.assert_array_equal(after.weights, before.weights)
        np.testing.assert_array_equal(after.bias, before.bias)


def test_training_does_not_spoil_wide_weights(calibration_set):
    network = calibration_set.network
    start = quantize(network, dict.fromkeys(tensors(network), 8), calibration_set.images)
    trained = aware.train(start, calibration_set, 100)
    assert calibration_set.drift(trained) < 1.5 * calibration_set.drift(start.network)


def test_pruned_weights_recover_and_stay_zero_through_training(calibration_set):
    pruned = aware.prune(calibration_set.network, {"conv2": 0.8}, calibration_set, 300)
    gone = pruned.convs[1].weights == 0
    assert gone.mean() == pytest.approx(0.8, abs=0.01)
    assert calibration_set.drift(pruned) < 0.3 * calibration_set.drift(
        zero_smallest(calibration_set.network, {"conv2": 0.8})
    )
    start = quantize(pruned, dict.fromkeys(tensors(pruned), 8), calibration_set.images)
    trained = aware.train(start, calibration_set, 50)
    assert not trained.convs[1].weights[gone].any()
    assert np.count_nonzero(trained.convs[1].weights) > 0.9 * np.count_nonzero(~gone)
