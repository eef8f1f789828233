"""Networks with tables, gates and concatenations, whose channels differ widely in size."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from nearfab.core import reference
from nearfab.core.functions import HARD_SIGMOID, HARD_SWISH
from nearfab.core.integer import IntegerConcat, IntegerTable, lower
from nearfab.core.network import (
    INPUT,
    LINEAR,
    Activation,
    Concat,
    Format,
    Pool,
    Product,
    Table,
    Window,
)
from nearfab.quantize import range_fitting, tables
from nearfab.quantize.balancing import balance
from nearfab.quantize.bounds import bounds
from nearfab.quantize.posttraining import quantize
from nearfab.quantize.pruning import can_lose_channels, remove_channels
from nearfab.quantize.widths import tensors
from tests.quantize.floats import random_float_network, relative_error
from tests.quantize.test_deep import IMAGES, SHAPE, UNITS, UNSEEN, Stack, error_at
from tests.strategies import random_images, seeds


def swish(stack, source):
    channels = stack.maps[source].shape[3]
    return stack.add(Table.plain(f"{source}_swish", source, HARD_SWISH, channels))


def excited(stack, source, level):
    mean = stack.add(Pool(name="mean", inputs=(source,), kind="average", window=Window(SHAPE[:2])))
    gate = stack.conv(stack.conv(mean), level / 8, Activation(0.0, 1.0), bias=level)
    return stack.add(Product(name="product", inputs=(source, gate)))


def uneven_swish_network():
    stack = Stack()
    return stack.finish(swish(stack, stack.conv(INPUT, np.geomspace(0.2, 30, UNITS), LINEAR)))


def uneven_gate_network():
    stack = Stack()
    return stack.finish(excited(stack, stack.conv(INPUT), np.geomspace(0.02, 1, UNITS)))


def distance(*networks):
    return relative_error(*(reference.logits(each, UNSEEN) for each in networks))


def test_channels_on_each_side_of_a_table_get_their_own_scales_in_a_few_tables():
    network = uneven_swish_network()
    balanced = balance(network, IMAGES)
    assert distance(balanced, network) < 1e-5
    assert error_at(8, network) < 0.25 * error_at(8, network, balanced=False)
    result = quantize(balanced, dict.fromkeys(tensors(network), 8), IMAGES).network
    (step,) = (step for step in lower(result).layers if isinstance(step, IntegerTable))
    assert 4 <= len(step.tables) <= tables.MOST_TABLES


def test_small_gates_leave_their_product_its_bits():
    network = uneven_gate_network()
    gated = tables.with_gate_tables(network)
    assert distance(gated, network) < 1e-6
    assert error_at(8, gated) < 0.5 * error_at(8, network)


@given(seeds)
def test_shared_sizes_are_few_and_never_smaller(seed):
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.normal(0, 2, (2, rng.integers(1, 300))))
    shared = tables.shared_sizes(sizes)
    assert (shared >= sizes).all()
    assert np.unique(shared, axis=1).shape[1] <= tables.MOST_TABLES


def test_no_bits_go_to_inputs_that_a_table_treats_alike():
    stack = Stack()
    wide = stack.conv(INPUT, 40.0, LINEAR)
    network = stack.finish(stack.add(Table.plain("gate", wide, HARD_SIGMOID, UNITS)))
    result = quantize(network, dict.fromkeys(tensors(network), 8), IMAGES)
    top = 127 * 2.0 ** result.network.layers[0].output.exponent
    assert top / result.original.layers[1].input_gains.min() < 4


def test_the_value_at_which_a_channel_rests_is_put_on_the_grid():
    network, rng = uneven_swish_network(), np.random.default_rng(0)
    table = network.layers[1]
    network = replace(network, input_shape=(16, 16, 3))
    is_flat = rng.random((32, 16, 16, UNITS)) < rng.random((32, 1, 1, 1))
    inputs = np.where(is_flat, -1.5, rng.uniform(3, 30, is_flat.shape)).astype(np.float32)
    trims = range_fitting.trims(network, table, {"conv0": inputs}, Format(8, True, -2))
    steps = -0.375 * trims * 4
    assert np.abs(steps - steps.round()).max() < 0.15  # Untrimmed, it is half a step off.


@pytest.mark.parametrize("bits", [4, 8])
def test_branches_share_the_step_of_their_concatenation_and_lose_no_bits(bits):
    stack = Stack()
    branches = (stack.conv(INPUT, 100.0), stack.conv(INPUT, 1.0))
    network = stack.finish(stack.add(Concat(name="joined", inputs=branches)))
    result = quantize(network, dict.fromkeys(tensors(network), bits), IMAGES).network
    (step,) = (step for step in lower(result).layers if isinstance(step, IntegerConcat))
    assert (step.shifts, step.tail.shift) == ((0, 0), 0)
    assert distance(result, network) < 5 / 2**bits


def test_dead_channels_leave_through_tables_gates_and_concatenations():
    stack, alive = Stack(), np.arange(UNITS) % 4 > 0
    spread, bias = np.where(alive, 1, 1e-30), np.where(alive, 0.5, -5)
    first = excited(stack, swish(stack, stack.conv(INPUT, spread, LINEAR, bias=bias)), 0.5)
    second = stack.conv(INPUT, spread[::-1], bias=bias[::-1])
    network = stack.finish(stack.add(Concat(name="joined", inputs=(second, first))))
    lean = remove_channels(network, {"conv0": 0, second: 0}, IMAGES, unused=4)
    assert lean.shapes["joined"][2] == 24
    assert distance(lean, network) < 1e-3


@settings(max_examples=30)
@given(seeds)
def test_any_network_can_lose_channels_and_stays_within_its_bounds(seed):
    network = random_float_network(seed | 1)
    images = random_images(network.input_shape, 16, seed)
    free = [conv for conv in network.convs if can_lose_channels(network, conv)]
    lean = remove_channels(network, {conv.name: 0.5 for conv in free}, images)
    assert all(lean.shapes[conv.name][2] < conv.units for conv in free if conv.units > 1)
    reach = bounds(lean)
    for name, values in reference.maps(lean, images).items():
        room = 1e-3 * (np.abs(reach[name]).max() + 1e-3)
        assert ((values >= reach[name][0] - room) & (values <= reach[name][1] + room)).all()
