"""Networks as they come from elsewhere: depthwise, residual, with ceilings and dead channels."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from nearfab.core import reference
from nearfab.core.integer import IntegerConv, lower
from nearfab.core.network import INPUT, LINEAR, RELU, Activation, Add, Conv, Network
from nearfab.quantize import calibration, gradients
from nearfab.quantize.balancing import balance
from nearfab.quantize.channels import with_layers
from nearfab.quantize.posttraining import quantize, round_plainly
from nearfab.quantize.pruning import remove_channels
from nearfab.quantize.widths import tensors
from tests.quantize.floats import random_float_network, relative_error
from tests.strategies import random_images, seeds

SHAPE, UNITS = (6, 6, 3), 16
IMAGES, UNSEEN = random_images(SHAPE, 64), random_images(SHAPE, 128, seed=1)[3:]
RELU6 = Activation(0.0, 6.0)


class Stack:
    """Layers whose totals have the given spread about zero, as after a batch norm."""

    def __init__(self):
        self.rng, self.layers = np.random.default_rng(0), []
        self.maps = {INPUT: IMAGES[3:].astype(np.float32)}

    def add(self, layer):
        self.layers.append(layer)
        self.maps[layer.name] = calibration.apply(layer, self.maps)
        return layer.name

    def conv(self, source, spread=1.0, activation=RELU, depthwise=False, bias=0.0, units=UNITS):
        values = self.maps[source]
        size = (3, 3, 1, units) if depthwise else (1, 1, values.shape[3], units)
        sizes = values.std(axis=(0, 1, 2))
        # Every live channel counts alike, whatever its size, and a dead one not at all.
        scale = 1 if depthwise else np.where(sizes > 1e-5, 1 / sizes.clip(1e-5), 1e-30)[:, None]
        conv = Conv(
            name=f"conv{len(self.layers)}",
            inputs=(source,),
            weights=self.rng.normal(size=size) * scale,
            bias=np.zeros(units),
            pads=(int(depthwise),) * 4,
            groups=units if depthwise else 1,
        )
        total = reference.total(conv, [values])
        gain = spread / total.std(axis=(0, 1, 2)).clip(min=0.1)
        bias = bias - total.mean(axis=(0, 1, 2)) * gain
        return self.add(
            replace(conv, weights=conv.weights * gain, bias=bias, activation=activation)
        )

    def finish(self, source):
        self.conv(source, activation=LINEAR, units=4)
        return Network(SHAPE, tuple(self.layers))


def mobile_network():
    """Weight decay has left most pointwise units with weights of 1e-30, and only a bias."""
    stack, source = Stack(), INPUT
    alive = np.arange(UNITS) < 6
    for _ in range(3):
        bias = np.where(alive, 0.5, np.resize([-0.3, 0.02, -1e-3], UNITS))
        source = stack.conv(source, np.where(alive, 1, 1e-30), bias=bias)
        source = stack.conv(source, depthwise=True, bias=np.where(alive, 0.5, -2.0))
    return stack.finish(source)


def uneven_residual_network():
    stack, spread = Stack(), np.geomspace(1, 100, UNITS)
    skip = stack.conv(INPUT, spread)
    branch = stack.conv(stack.conv(skip), spread, LINEAR)
    return stack.finish(stack.add(Add(name="sum", inputs=(branch, skip), activation=RELU)))


def uneven_relu6_network():
    stack = Stack()
    return stack.finish(stack.conv(INPUT, np.geomspace(0.02, 4, UNITS), RELU6))


def error_at(bits, network, method=quantize, balanced=True):
    start = balance(network, IMAGES) if balanced else network
    result = method(start, dict.fromkeys(tensors(network), bits), IMAGES, False).network
    return relative_error(*(reference.logits(each, UNSEEN) for each in (result, network)))


def test_dead_channels_take_no_bits_from_live_ones():
    network = mobile_network()
    errors = [error_at(bits, network) for bits in (4, 6, 8)]
    assert errors[0] > 2 * errors[1] > 4 * errors[2]
    assert errors[2] < error_at(8, network, round_plainly, balanced=False)


@pytest.mark.parametrize("method", [quantize, round_plainly])
def test_sums_and_biases_of_dead_units_fit_24_bits_on_their_products_grid(method):
    network = mobile_network()
    result = method(balance(network, IMAGES), dict.fromkeys(tensors(network), 8), IMAGES, False)
    for step in lower(result.network).layers:
        assert isinstance(step, IntegerConv)
        assert not (step.bias % (1 << step.shifts)).any()
        assert np.abs(step.bias >> step.shifts).max() < 2**22
        assert step.sums.signed_bits <= 24


@pytest.mark.parametrize(("multiple", "units"), [(1, 6), (4, 8)])
def test_dead_channels_leave_through_depthwise_convs(multiple, units):
    network = mobile_network()
    shares = {conv.name: 0 for conv in network.convs}
    lean = remove_channels(network, shares, IMAGES, unused=multiple)
    assert [conv.units for conv in lean.convs] == [units] * 6 + [4]
    assert relative_error(*(reference.logits(each, UNSEEN) for each in (lean, network))) < 1e-4


def test_a_constant_channel_becomes_its_readers_bias():
    stack = Stack()
    network = stack.finish(stack.conv(INPUT, np.arange(UNITS) > 0, LINEAR, bias=3.0, units=UNITS))
    last = network.convs[-1]
    weights = last.weights.copy()
    weights[0, 0, 0] = 1
    network = with_layers(network, [replace(last, weights=weights)])
    lean = remove_channels(network, {"conv0": 1 / UNITS}, IMAGES)
    assert np.abs(lean.convs[0].weights).sum(axis=(0, 1, 2)).all()
    assert relative_error(*(reference.logits(each, UNSEEN) for each in (lean, network))) < 1e-4


@pytest.mark.parametrize("make", [uneven_residual_network, uneven_relu6_network])
def test_balancing_crosses_sums_and_ceilings(make):
    network = make()
    logits = [reference.logits(each, UNSEEN) for each in (balance(network, IMAGES), network)]
    assert relative_error(*logits) < 1e-5
    assert error_at(6, network) < 0.5 * error_at(6, network, balanced=False)


def test_headroom_lets_channels_grow_that_no_bound_keeps_from_the_ceiling():
    stack = Stack()
    deep = stack.conv(stack.conv(stack.conv(INPUT)))
    network = stack.finish(stack.conv(deep, np.geomspace(0.05, 4, UNITS), RELU6))
    raised = balance(network, IMAGES, headroom=2)
    assert relative_error(*(reference.logits(each, UNSEEN) for each in (raised, network))) < 1e-3
    peaks = [
        calibration.peaks(reference.maps(each, IMAGES)["conv3"]).min()
        for each in (raised, balance(network, IMAGES))
    ]
    assert peaks[0] > 3 * peaks[1]


def test_a_ceiling_that_is_reached_becomes_the_top_of_the_range():
    stack = Stack()
    network = stack.finish(stack.conv(INPUT, 4.0, RELU6))
    result = quantize(network, dict.fromkeys(tensors(network), 4), IMAGES)
    assert lower(result.network).grids["conv0"].span.high == 15
    logits = [reference.logits(each, UNSEEN) for each in (result.original, network)]
    assert relative_error(*logits) < 1e-5


@settings(max_examples=25)
@given(seeds)
def test_gradients_predict_a_small_change_of_a_bias(seed):
    network, rng = random_float_network(seed), np.random.default_rng(seed)
    images = random_images(network.input_shape, 11, seed)[3:]
    direction = rng.normal(size=(len(images), network.classes))
    first = network.convs[0]

    def along_direction(bias):
        maps = {INPUT: images.astype(np.float64)}
        for layer in with_layers(network, [replace(first, bias=bias)]).layers:
            maps[layer.name] = calibration.apply(layer, maps)
        return maps, (maps[layer.name].reshape(direction.shape) * direction).sum()

    # Off the grid of the weights, so that no total lies on a kink.
    bias, change = first.bias + rng.normal(0, 0.01, first.units), rng.normal(size=first.units)
    (maps, before), (_, after) = along_direction(bias), along_direction(bias + 1e-8 * change)
    found = {layer.name: at for layer, _, at in gradients.backward(network, maps, direction)}
    predicted = (found[first.name] * change).sum()
    assert predicted == pytest.approx((after - before) / 1e-8, rel=1e-3, abs=1e-3)
