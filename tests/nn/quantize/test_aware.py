import numpy as np
import pytest
from hypothesis import given, settings

from nearfab.core import reference
from nearfab.core.integer import IntegerConv, lower
from nearfab.nn.quantize import aware, mirror
from nearfab.nn.quantize.posttraining import quantize
from nearfab.nn.quantize.pruning import zero_smallest
from nearfab.nn.quantize.widths import tensors
from tests.nn.quantize.floats import random_float_network, relative_error
from tests.strategies import random_images, seeds


@settings(max_examples=15)
@given(seeds)
def test_the_mirror_computes_what_the_reference_does(seed):
    original = random_float_network(seed)
    images = random_images(original.input_shape, 64, seed)
    for network in (
        original,
        quantize(original, dict.fromkeys(tensors(original), 4), images).network,
    ):
        maps = reference.maps(network, images)
        convs = {c.name: mirror.Convolution(c, 1.0, maps[c.inputs[0]]) for c in network.convs}
        logits = mirror.build(network, convs)(images.astype(np.float32)).numpy()
        # A total that is exactly on a step may fall either side of it in float32.
        typical = np.median(list(map(relative_error, logits, reference.logits(network, images))))
        assert typical < 1e-3


def test_training_beats_rounding_and_keeps_the_widths(study):
    start = quantize(study.network, dict.fromkeys(tensors(study.network), 2), study.images)
    trained = aware.train(start, study, 400)
    assert study.drift(trained) < 0.7 * study.drift(start.network)
    steps = [step for step in lower(trained).layers if isinstance(step, IntegerConv)]
    assert [step.weight_span.signed_bits for step in steps] == [2, 2, 2]


def test_training_starts_from_the_rounded_weights(study, monkeypatch):
    monkeypatch.setattr(aware, "_LEARNING_RATE", 0.0)
    start = quantize(study.network, dict.fromkeys(tensors(study.network), 3), study.images)
    for before, after in zip(start.network.convs, aware.train(start, study, 2).convs, strict=True):
        np.testing.assert_array_equal(after.weights, before.weights)


def test_pruned_weights_recover_and_stay_zero_through_training(study):
    pruned = aware.prune(study.network, {"conv2": 0.8}, study, 300)
    gone = pruned.convs[1].weights == 0
    assert gone.mean() == pytest.approx(0.8, abs=0.01)
    assert study.drift(pruned) < 0.3 * study.drift(zero_smallest(study.network, {"conv2": 0.8}))
    start = quantize(pruned, dict.fromkeys(tensors(pruned), 8), study.images)
    trained = aware.train(start, study, 50)
    assert not trained.convs[1].weights[gone].any()
    assert np.count_nonzero(trained.convs[1].weights) > 0.9 * np.count_nonzero(~gone)
