from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
from hypothesis import given, settings

from nearfab.core import reference
from nearfab.core.network import Network
from nearfab.core.onnx.read import from_onnx
from nearfab.core.onnx.write import to_onnx
from tests.executors import qonnx_logits
from tests.strategies import EXTRA_BLOCKS, random_images, random_network, seeds


def as_float(network):
    layers = tuple(replace(layer, output=None) for layer in network.layers)
    return Network(network.input_shape, layers)


def assert_runs_alike(network):
    model = to_onnx(network)
    onnx.checker.check_model(model, full_check=True)
    images = random_images(network.input_shape, 5)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = reference.logits(network, images)
    for found in (
        session.run(None, {"input": images.astype(np.float32)})[0],
        reference.logits(from_onnx(model, network.input_shape), images),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@given(seeds)
def test_a_float_network_runs_in_onnx_runtime_and_reads_back(seed):
    assert_runs_alike(as_float(random_network(seed, extra=EXTRA_BLOCKS)))


@settings(max_examples=10)
@given(seeds)
def test_qonnx_executes_a_quantized_network_exactly(seed):
    network = random_network(seed, extra=EXTRA_BLOCKS)
    images = random_images(network.input_shape, 6)
    expected = reference.logits(network, images)
    np.testing.assert_array_equal(qonnx_logits(to_onnx(network), images), expected)


@given(seeds)
def test_a_quantized_network_reads_back_with_its_names(seed):
    network = random_network(seed, extra=EXTRA_BLOCKS)
    read = from_onnx(to_onnx(network))
    images = random_images(network.input_shape, 6)
    np.testing.assert_array_equal(reference.logits(read, images), reference.logits(network, images))
    assert read.input_shape == network.input_shape
    assert {layer.name for layer in read.layers} <= {layer.name for layer in network.layers}
