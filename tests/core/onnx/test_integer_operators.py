"""What ONNX Runtime's quantizers write, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from nearfab.core import reference
from nearfab.core.onnx.execute import onnx_outputs
from nearfab.core.onnx.ranges import split_ranges
from nearfab.core.onnx.read import from_onnx, input_range
from tests.core.onnx.models import model, noise

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 7, 6, 3), np.uint8)
FED = np.moveaxis(IMAGES, -1, 1).astype(np.float32) / 127.5 - 1
NODES = """
    c1 = Conv <pads=[1,1,1,1]> (x, w1, b1)
    r1 = Clip (c1, zero, six)
    p = Pad (r1, pads)
    c2 = Conv <group=4> (p, w2)
    sum = Add (r1, c2)
    r2 = Relu (sum)
    most = MaxPool <kernel_shape=[2,2]> (r2)
    mean = AveragePool <kernel_shape=[3,2], strides=[3,2]> (most)
    flat = Flatten (mean)
    g = Gemm <transB=1> (flat, w3, b3)
    leaky = LeakyRelu <alpha=0.125> (g)
    m = MatMul (leaky, w4)
    y = Add (m, b4)
"""
FORMS = {
    "QDQ": {},
    "QDQ by channel": {"per_channel": True, "activation_type": QuantType.QUInt8},
    "QDQ with float weights": {"extra_options": {"AddQDQPairToWeight": True}},
    "QOperator": {
        "quant_format": QuantFormat.QOperator,
        "per_channel": True,
        "activation_type": QuantType.QUInt8,
    },
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter(FED)

    def get_next(self):
        return next(({"x": sample[None]} for sample in self.left), None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"w1": (4, 3, 3, 3), "w2": (4, 1, 3, 3), "w3": (8, 16), "w4": (8, 5)}
    weights = {
        name: noise(*size) for name, size in (sizes | {"b1": [4], "b3": [8], "b4": [5]}).items()
    }
    pads = np.array([0, 0, 1, 1] * 2)
    path = tmp_path_factory.mktemp("float") / "float.onnx"
    onnx.save(model((1, 3, 7, 6), NODES, 5, zero=0, six=6, pads=pads, **weights), path)
    return path


def error_of(path, quantizers="ignore"):
    network = from_onnx(onnx.load(path), None, 1 / 127.5, -1, quantizers)
    expected = onnx_outputs(path, FED)
    return (reference.logits(network, IMAGES) - expected).std() / expected.std()


@pytest.mark.parametrize("form", FORMS)
def test_static_forms_differ_by_rounding_alone(form, source, tmp_path):
    options = {"reduce_range": True} | FORMS[form]  # Or its own sums overflow on some processors.
    quantization.quantize_static(source, path := tmp_path / "int8.onnx", Samples(), **options)
    assert "Relu" not in {node.op_type for node in onnx.load(path).graph.node}
    assert input_range(onnx.load(path)) == pytest.approx((-1, 1), abs=0.01)
    assert max(error_of(path, quantizers) for quantizers in ("ignore", "clip", "round")) < 0.03
    network, ranges = split_ranges(from_onnx(onnx.load(path), None, 1 / 127.5, -1, "ranges"))
    maps = reference.maps(network, IMAGES)
    assert len(ranges) >= 5
    for name, (low, high) in ranges.items():
        assert low - 0.1 * high <= maps[name].min() <= maps[name].max() <= 1.1 * high


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_tables_products_and_concatenation_in_the_static_forms(form, tmp_path):
    nodes = """
        c = Conv (x, w) h = HardSigmoid (c) swish = Mul (c, h) both = Concat <axis=1> (swish, c)
        mean = GlobalAveragePool (both) gate = Sigmoid (mean) y = Mul (both, gate)
    """
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    proto = model((1, 3, 7, 6), nodes, w=noise(4, 3, 3, 3))
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(proto, source)
    quantization.quantize_static(source, path, Samples(), reduce_range=True, **FORMS[form])
    assert max(error_of(path, quantizers) for quantizers in ("ignore", "clip", "round")) < 0.03


def test_the_dynamic_form_differs_by_rounding_alone(source, tmp_path):
    path = tmp_path / "int8.onnx"
    quantization.quantize_dynamic(source, path, weight_type=QuantType.QUInt8)
    assert {"ConvInteger", "MatMulInteger"} < {node.op_type for node in onnx.load(path).graph.node}
    assert error_of(path) < 0.03
