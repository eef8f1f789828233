from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearfab.core import reference
from nearfab.core.integer import IntegerConv, lower
from nearfab.core.network import INPUT, RELU, Conv, Network
from nearfab.core.onnx.write import to_onnx
from nearfab.quantize import calibration, rounding
from nearfab.quantize.balancing import balance
from nearfab.quantize.posttraining import quantize
from nearfab.quantize.rounding import weight_format
from nearfab.quantize.widths import Tensor, tensors
from tests.executors import qonnx_logits
from tests.quantize.floats import random_float_network, relative_error
from tests.strategies import random_images, seeds


def at(network, bits):
    return dict.fromkeys(tensors(network), bits)


def dense(name, source, weights, **fields):
    bias = np.zeros(weights.shape[1])
    return Conv(name=name, inputs=(source,), weights=weights[None, None], bias=bias, **fields)


@given(seeds)
def test_balancing_keeps_the_function(seed):
    network = random_float_network(seed)
    images = random_images(network.input_shape, 32, seed)
    balanced = balance(network, images[-2:])
    logits = [reference.logits(each, images) for each in (balanced, network)]
    assert relative_error(*logits) < 1e-4


@given(seeds, st.booleans())
def test_any_widths_are_obeyed_and_zeros_stay(seed, narrow):
    network, rng = random_float_network(seed), np.random.default_rng(seed)
    widths = {tensor: int(rng.integers(2, 9)) for tensor in tensors(network)}
    result = quantize(network, widths, random_images(network.input_shape, 32, seed), narrow)
    for step, before in zip(lower(result.network).layers, network.layers, strict=True):
        if isinstance(step, IntegerConv):
            grid = weight_format(widths[Tensor(before.name, "weight")], narrow)
            assert grid.low <= step.weight_span.low <= step.weight_span.high <= grid.high
            assert not step.weights[before.weights == 0].any()
        if bits := widths.get(Tensor(before.name, "activation")):
            assert step.layer.output.bits == bits


@given(seeds)
def test_eight_bits_follow_the_float_network(seed):
    network = random_float_network(seed)
    images = random_images(network.input_shape, 256, seed)
    result = quantize(network, at(network, 8), images)
    wanted = reference.logits(network, images)
    assert relative_error(reference.logits(result.network, images), wanted) < 0.06
    assert relative_error(reference.logits(result.original, images), wanted) < 1e-4


@settings(max_examples=8)
@given(seeds)
def test_qonnx_computes_the_same_logits(seed):
    network = random_float_network(seed)
    images = random_images(network.input_shape, 16, seed)
    result = quantize(network, at(network, 8), images).network
    assert np.array_equal(qonnx_logits(to_onnx(result), images), reference.logits(result, images))


def test_long_sums_stay_exact_in_float32():
    weights = np.random.default_rng(0).uniform(0.5, 1, (3000, 2))
    network = Network((1, 1, 3000), (dense("wide", INPUT, weights),))
    images = random_images(network.input_shape, 64)
    (step,) = lower(quantize(network, at(network, 8), images).network).layers
    assert 2**21 < step.sums.high < 2**24


def test_uneven_channels_cost_neither_accuracy_nor_exponents():
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-3, 3, 16)
    first = dense("first", INPUT, rng.normal(size=(20, 16)) * sizes, activation=RELU)
    last = dense("last", "first", rng.normal(size=(16, 4)) / sizes[:, None])
    network = Network((1, 1, 20), (first, last))
    images = random_images(network.input_shape, 512)
    balanced = balance(network, images)
    result = quantize(balanced, at(network, 6), images).network
    assert relative_error(*(reference.logits(n, images) for n in (result, network))) < 0.05
    assert np.ptp(lower(result).layers[0].shifts) <= 2


@pytest.mark.parametrize("block", [1024, 16])
def test_compensation_beats_rounding_to_nearest(monkeypatch, block):
    monkeypatch.setattr(rounding, "_BLOCK", block)
    rng = np.random.default_rng(0)
    conv = dense("dense", INPUT, rng.normal(size=(48, 8)))
    values = (rng.normal(size=(2000, 6)) @ rng.normal(size=(6, 48)) + 3)[:, None, None]
    patches, grid = calibration.patches(conv, values), weight_format(4, narrow=False)
    steps = rounding.trial_steps(conv, grid, powers_of_two=False)[:1]
    rounded = rounding.round_weights(conv, grid, steps, patches, patches).applied_to(conv)
    nearest = replace(conv, weights=np.round(conv.weights / steps) * steps)
    errors = [
        reference.total(c, [values]) - reference.total(conv, [values]) for c in (rounded, nearest)
    ]
    assert errors[0].std() < 0.6 * errors[1].std()
    assert np.abs(errors[0].mean(axis=0)).max() < 1e-3


def test_an_outlier_saturates_instead_of_setting_the_range():
    values = np.append(np.random.default_rng(0).uniform(0, 1, 100_000), 12.0)
    grid, _ = calibration.fit_format(values, 4, signed=False)
    assert grid.high * 2.0**grid.exponent < 2


def test_flooring_rounds_to_nearest(calibration_set):
    result = quantize(
        calibration_set.network,
        at(calibration_set.network, 8) | {("conv1", "activation"): 4},
        calibration_set.images,
    )
    ours, ideal = (
        reference.maps(n, calibration_set.images)["conv1"]
        for n in (result.network, result.original)
    )
    step = 2.0 ** result.network.layers[0].output.exponent
    assert abs((ours - ideal)[ideal > step].mean()) < 0.1 * step


def test_blank_images_and_empty_layers_still_quantize():
    first = dense("first", INPUT, np.zeros((4, 3)), activation=RELU)
    network = Network((1, 1, 4), (first, dense("last", "first", np.ones((3, 2)))))
    images = np.zeros((8, 1, 1, 4), np.uint8)
    result = quantize(balance(network, images), at(network, 4), images)
    assert not reference.logits(result.network, images).any()
