import numpy as np
import pytest

from nearfab.accelerator.planner import find_plan
from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.network import INPUT, Conv, Network
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.quantize import pixels
from nearfab.quantize.posttraining import quantize
from nearfab.quantize.widths import tensors
from nearfab.sim.core import CoreSimulation
from tests.quantize.floats import relative_error
from tests.strategies import random_images

IMAGES = random_images((5, 4, 3), 16)


def scaled_network(offsets):
    scale = np.float32([0.02, -0.5, 3])
    scaling = Conv(
        name="scaling",
        inputs=(INPUT,),
        weights=scale.reshape(1, 1, 1, 3),
        bias=-scale * offsets,
        groups=3,
    )
    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 2)).astype(np.float32)
    conv = Conv(
        name="conv",
        inputs=("scaling",),
        weights=weights,
        bias=np.ones(2),
        stride=(2, 2),
        pads=(3, 1, 2, 2),
    )
    return Network(IMAGES.shape[1:], (scaling, conv))


def test_padding_with_the_offset_keeps_the_function():
    network = scaled_network([0, 104, 255])
    assert pixels.offset_layer(network) is network.layers[0]
    padded = pixels.pad_with_offset(network)
    assert pixels.pixel_layers(padded) == ["scaling", "scaling_padded"]
    assert relative_error(*(reference.logits(each, IMAGES) for each in (padded, network))) < 1e-5


@pytest.mark.parametrize("offset", [-3, 256])
def test_an_offset_that_is_no_pixel_value_is_left_alone(offset):
    assert pixels.offset_layer(scaled_network([10, offset, 10])) is None


def test_a_streaming_core_computes_windows_that_hold_only_padding(tmp_path):
    padded = pixels.pad_with_offset(scaled_network([211, 104, 17]))
    network = quantize(padded, dict.fromkeys(tensors(padded), 8), IMAGES).network
    goal = FirmwareSettings(style="streaming", max_multipliers=6)
    find_plan(network, load_board("ulx3s-25f").chip, goal).write(tmp_path)
    logits = CoreSimulation(tmp_path).run(IMAGES).logits
    np.testing.assert_array_equal(logits, reference.logits(network, IMAGES))
