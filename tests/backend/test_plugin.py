"""The Amaranth backend as an hls4ml user meets it, with none of nearfab's pipeline."""

import subprocess
import sys

import hls4ml
import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.transformation.gemm_to_matmul import GemmToMatMul
from qonnx.util.cleanup import cleanup_model

from nearfab.backend.graph import read_graph
from nearfab.core import reference
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.network import INPUT, PIXELS, RELU, Conv, Format, Network, Pool, Window
from nearfab.core.onnx.write import to_onnx
from tests.core.onnx.models import brevitas_style, model, noise, quant
from tests.executors import qonnx_logits
from tests.strategies import random_images

needs_compiler = pytest.mark.needs("c++")


def converted(proto, folder, granularity=None, **options):
    """The steps that hls4ml's manual gives."""
    cleaned = cleanup_model(ModelWrapper(proto.SerializeToString()))
    cleaned = cleaned.transform(ConvertToChannelsLastAndClean()).transform(GemmToMatMul())
    cleaned = cleanup_model(cleaned)
    config = granularity and hls4ml.utils.config_from_onnx_model(cleaned, granularity, "Amaranth")
    return hls4ml.converters.convert_from_onnx_model(
        cleaned, output_dir=str(folder), backend="Amaranth", hls_config=config, **options
    )


def near_tie():
    """Two logits that differ by one part in 2**14, under a softmax."""
    nodes = (
        quant("i", "x", 1, 8) + quant("v", "w", 2**-14, 16) + "m = MatMul (i, v) y = Softmax (m)"
    )
    return model((1, 2), nodes, 2, w=[[1, 1], [0, 2**-14]])


def two_convs(shape, first, second):
    rng = np.random.default_rng(0)

    def conv(name, source, *size, **fields):
        weights = rng.integers(-7, 8, size) / 32
        return Conv(name=name, inputs=(source,), weights=weights, bias=np.ones(size[3]), **fields)

    hidden = {"activation": RELU, "output": Format(8, False, 1), "pads": (1, 1, 1, 1)}
    layers = (
        conv("a", INPUT, 3, 3, shape[2], first, **hidden),
        conv("b", "a", 3, 3, first, second, **hidden),
        Pool(name="p", inputs=("b",), kind="max", window=Window((8, 8), (8, 8))),
        conv("d", "p", shape[0] // 8, shape[1] // 8, second, 2),
    )
    return Network(shape, layers, PIXELS)


@needs_compiler
def test_two_models_in_one_process_stay_exact_from_call_to_call(tmp_path):
    proto = brevitas_style()
    x = np.random.default_rng(0).uniform(-1.2, 1.2, (67, 3, 6, 8)).astype(np.float32)
    expected = qonnx_logits(proto, x)
    first = converted(proto, tmp_path / "first", "name", max_multipliers=8)
    second = converted(near_tie(), tmp_path / "second")
    first.compile()
    second.compile()
    for _ in range(2):
        np.testing.assert_array_equal(first.predict(x), expected)
        np.testing.assert_array_equal(first.predict(x[5]), expected[5])
        assert second.predict([[100, 1], [100, -1]]).argmax(axis=1).tolist() == [1, 0]
    with pytest.raises(BadInput, match="samples of 3x6x8"):
        first.predict(x[:1, :2])


@needs_compiler
def test_the_verilog_follows_the_model_graph(tmp_path):
    graph = converted(near_tie(), tmp_path)
    (dense,) = (layer for layer in graph.get_layers() if "weight" in layer.weights)
    dense.weights["weight"].data[0, 0] = -3
    graph.compile()
    assert graph.predict([2, 0]).tolist() == [-6, 2]


def test_build_makes_a_bitstream(tmp_path):
    report = converted(near_tie(), tmp_path).build(csim=False)
    assert report["path"].stat().st_size > 100_000
    assert report["clock_mhz"] <= report["fmax_mhz"]


@pytest.mark.parametrize("granularity", [None, "model", "name"])
def test_quantized_onnx_goes_in_by_the_usual_steps(granularity, tmp_path):
    network = two_convs((8, 16, 3), 2, 3)
    read = read_graph(converted(to_onnx(network), tmp_path, granularity)).network
    images = random_images(network.input_shape, 4)
    np.testing.assert_array_equal(reference.logits(read, images), reference.logits(network, images))


def test_a_global_pool_keeps_its_axes(tmp_path):
    nodes = quant("i", "x", 1, 8, 0) + "g = GlobalAveragePool (i) f = Flatten (g) y = MatMul (f, w)"
    proto = model((1, 4, 4, 4), nodes, 4, w=np.eye(4, dtype=np.float32))
    images = random_images((4, 4, 4), 5)
    read = read_graph(converted(proto, tmp_path)).network
    np.testing.assert_array_equal(reference.logits(read, images), images.mean(axis=(1, 2)))


def test_a_pool_that_hls4ml_misreads_is_refused(tmp_path):
    pool = "p = MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[0,0,0,0], ceil_mode=1> (i)"
    nodes = quant("i", "x", 1, 8) + pool + "g = GlobalMaxPool (p) y = Flatten (g)"
    with pytest.raises(BadInput, match="ceil_mode"):
        converted(model((1, 2, 5, 5), nodes, 2), tmp_path)


def test_a_wide_layer_on_a_large_image_is_folded_or_refused(tmp_path):
    proto = to_onnx(two_convs((64, 64, 3), 16, 32))
    graph = converted(proto, tmp_path, board="ulx3s-85f", max_multipliers=16)
    graph.write()
    assert graph.accelerator.plan.multipliers <= 16
    with pytest.raises(DoesNotFit):
        converted(to_onnx(two_convs((64, 64, 3), 64, 128)), tmp_path).write()


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        (quant("i", "x", 1, 8) + "s = Softmax (i) y = Relu (s)", "'Relu_0'.*follows a softmax"),
        (quant("i", "x", 1, 8) + "y = MatMul (i, w)", "weights wider than"),
    ],
)
def test_what_cannot_be_exact_is_refused_at_conversion(nodes, complaint, tmp_path):
    with pytest.raises(BadInput, match=complaint):
        converted(model((1, 2), nodes, 2, w=noise(2, 2)), tmp_path)


def test_a_keras_model_follows_the_types_of_its_layers(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    signal = keras.Sequential(
        [
            *(keras.Input((12, 2), name="signal"), layers.Conv1D(3, 3, padding="same")),
            *(layers.BatchNormalization(), layers.LeakyReLU(0.25), layers.MaxPooling1D(2)),
            *(
                layers.DepthwiseConv1D(2, depth_multiplier=2, activation="relu"),
                layers.GlobalAveragePooling1D(),
            ),
            layers.Dense(3),
        ]
    )
    graph = hls4ml.converters.convert_from_keras_model(signal, str(tmp_path), backend="Amaranth")
    x = np.random.default_rng(0).normal(0, 2, (9, 12, 2))
    found = reference.logits(read_graph(graph).network, x[:, None])
    np.testing.assert_allclose(found, signal(x), atol=0.02)
    with pytest.raises(BadInput, match="scale them, or widen the type"):
        graph.predict(x * 255)


@pytest.mark.parametrize("imports", ["keras, hls4ml", "nearfab.backend.vitis, hls4ml"])
def test_the_backend_registers_whatever_is_imported_first(imports):
    code = f"import {imports}; hls4ml.backends.get_backend('Amaranth')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "WARNING" not in done.stdout
