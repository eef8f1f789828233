from dataclasses import replace

import numpy as np
from hypothesis import given

from nearfab.core import reference
from nearfab.quantize.channels import with_layers
from nearfab.quantize.pruning import can_lose_channels, remove_channels, zero_smallest
from tests.quantize.floats import random_float_network, relative_error
from tests.strategies import random_images, seeds


def first_conv_with(network, sources, gains):
    conv = network.convs[0]
    changed = replace(
        conv, weights=conv.weights[..., sources] * gains, bias=conv.bias[sources] * gains
    )
    return with_layers(network, [changed])


def assert_same_logits(pruned, network, images):
    assert relative_error(*(reference.logits(each, images) for each in (pruned, network))) < 0.01


def test_copies_go_first_and_their_work_is_taken_over(calibration_set):
    network = first_conv_with(calibration_set.network, [0, 1, 2, 0, 4, 5, 2, 7], np.arange(1, 9))
    pruned = remove_channels(network, {"conv1": 0.25}, calibration_set.images)
    assert [conv.weights.shape[2:] for conv in pruned.convs[:2]] == [(1, 6), (6, 12)]
    assert_same_logits(pruned, network, calibration_set.probes)


def test_only_unused_channels_go_unasked(calibration_set):
    network = first_conv_with(calibration_set.network, range(8), np.array([1, 0, 1, 1, 1, 1, 0, 1]))
    pruned = remove_channels(network, {"conv1": 0, "conv2": 0}, calibration_set.images, unused=1)
    assert [conv.units for conv in pruned.convs] == [6, 12, 6]
    assert_same_logits(pruned, network, calibration_set.probes)


@given(seeds)
def test_any_network_keeps_its_classes_and_a_channel_in_each_layer(seed):
    network = random_float_network(seed)
    images = random_images(network.input_shape, 16, seed)
    shares = {conv.name: 0.95 for conv in network.convs if can_lose_channels(network, conv)}
    pruned = remove_channels(network, shares, images)
    assert all(conv.units == 1 for conv in pruned.convs if conv.name in shares)
    logits = reference.logits(pruned, images)
    assert logits.shape == (16, network.classes)
    assert np.isfinite(logits).all()


def test_the_smallest_weights_go_to_zero(calibration_set):
    before, after = (
        calibration_set.network.convs[1],
        zero_smallest(calibration_set.network, {"conv2": 0.75}).convs[1],
    )
    gone = after.weights == 0
    assert gone.mean() == 0.75
    assert np.abs(before.weights[gone]).max() <= np.abs(before.weights[~gone]).min()
