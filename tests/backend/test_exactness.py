"""The reference, qonnx's executor, C simulation and the RTL agree on every logit."""

from dataclasses import replace

import numpy as np
import pytest

from nearfab.core import functions, reference
from nearfab.core.network import (
    INPUT,
    PIXELS,
    RELU,
    Activation,
    Add,
    Concat,
    Conv,
    Format,
    Network,
    Pool,
    Product,
    Table,
    Window,
)
from tests.differential import disagreements, random_disagreements
from tests.strategies import random_images

pytestmark = pytest.mark.needs("c++")
SAME = (1, 1, 1, 1)


def conv(*shape, exponent=-3, bias=0.0, **fields):
    weights = np.ldexp(np.random.default_rng(1).choice([-4, -3, -1, 1, 2, 3], shape), exponent)
    return Conv(name="", inputs=(), weights=weights, bias=np.full(shape[3], bias), **fields)


def pool(kind, size, stride, pads=(0, 0, 0, 0), **fields):
    window = Window((size, size), (stride, stride), pads)
    return Pool(name="", inputs=(), kind=kind, window=window, **fields)


def chain(shape, *layers):
    names = [INPUT, *(f"layer{number}" for number in range(len(layers)))]
    linked = (
        replace(layer, name=name, inputs=(source, *layer.inputs))
        for layer, source, name in zip(layers, names, names[1:], strict=False)
    )
    return Network(shape, tuple(linked), PIXELS)


ALL_ONES = Conv(name="", inputs=(), weights=np.ones((5, 5, 1, 1)), bias=np.zeros(1))
KNOWN_FAULTS = {
    "all-ones 5x5 on full scale, then a 7x7 average as the last layer": chain(
        (11, 11, 1), ALL_ONES, pool("average", 7, 7, output=Format(15, False, -2, "even"))
    ),
    "same pooling on 7x7, signed 3x3 average, global average before dense": chain(
        (7, 7, 2),
        pool("max", 2, 1, (0, 0, 1, 1)),
        conv(1, 1, 2, 2, bias=-20),
        pool("average", 3, 2, SAME, output=Format(10, True, -1)),
        pool("average", 4, 4),
        conv(1, 1, 2, 3),
    ),
    "pools of 1 and 3 with stride 2 on odd sizes, padded over negative values": chain(
        (13, 9, 1), conv(1, 1, 1, 2, bias=-200), pool("max", 1, 2), pool("max", 3, 2, SAME)
    ),
    "depthwise, one-row kernels with a stride, groups and a depth multiplier": chain(
        (9, 8, 2),
        conv(2, 3, 1, 2, groups=2, output=Format(8, True, 2)),
        conv(1, 2, 1, 4, groups=2, stride=(2, 1), output=Format(8, True, 1)),
        conv(1, 2, 1, 4, groups=4, stride=(2, 2)),
    ),
    "ReLU6, a long leaky slope and narrow formats": chain(
        (3, 4, 3),
        conv(1, 1, 3, 2, exponent=-7, bias=3, activation=Activation(0, 6)),
        conv(
            1, 1, 2, 3, activation=Activation(819 / 4096), output=Format(6, True, -5, narrow=True)
        ),
        conv(1, 1, 3, 4, bias=0.25, activation=RELU, output=Format(4, False, -5, "even", True)),
    ),
    "the layers that hls4ml lacks, a square, and a concatenation of three": chain(
        (5, 4, 2),
        pool("average", 3, 1, SAME, counts_padding=False, output=Format(8, False, 0, "even")),
        Table(
            name="",
            inputs=(),
            function=functions.GELU.of(functions.X - 3.0),
            input_gains=np.array([32.0, 40.0]),
            output_gains=np.array([1.0, 2.0]),
            output=Format(7, True, -3, "even"),
        ),
        Product(name="", inputs=("layer1",), output=Format(8, False, -2)),
        Concat(name="", inputs=(INPUT, "layer1")),
    ),
    "a skip connection around two windows, under backpressure": chain(
        (8, 8, 2),
        conv(3, 3, 2, 2, pads=SAME, output=Format(8, True, 2)),
        conv(3, 3, 2, 2, pads=SAME, output=Format(8, True, 3)),
        Add(name="", inputs=(INPUT,), activation=RELU),
    ),
}


@pytest.mark.parametrize("fault", KNOWN_FAULTS)
def test_where_stock_hls4ml_and_other_tools_go_wrong(fault, tmp_path):
    network = KNOWN_FAULTS[fault]
    assert len(np.unique(reference.logits(network, random_images(network.input_shape, 12)))) > 9
    assert disagreements(network, tmp_path) == []


@pytest.mark.parametrize("seed", range(3))
def test_random_networks(seed, tmp_path):
    assert random_disagreements(seed, tmp_path) == []
