"""Functions of one value, products and concatenations, against ONNX Runtime and qonnx."""

import numpy as np
import pytest

from nearfab.core import reference
from nearfab.core.integer import lower
from nearfab.core.network import Table
from nearfab.core.onnx.read import from_onnx
from nearfab.core.onnx.write import to_onnx
from tests.core.onnx.models import model, noise, quant
from tests.core.onnx.test_read import PLANES, assert_reads_exactly
from tests.executors import qonnx_logits
from tests.strategies import random_images

CONSTANTS = {"zero": 0, "one": 1, "three": 3, "six": 6, "half": 0.5, "root": 2**0.5}
HARD_SIGMOID = "p = Add (c, three) q = Clip (p, zero, six)"


def between_convs(nodes, channels=4, **constants):
    """`nodes` lead from c, which has four channels, to f."""
    nodes = f"c = Conv (x, w, b) {nodes} y = Conv (f, v)"
    weights = {"w": noise(4, 3, 1, 1) / 40, "b": noise(4), "v": noise(2, channels, 1, 1) * 100}
    return model(PLANES, nodes, opset=20, **CONSTANTS, **weights, **constants)


@pytest.mark.parametrize(
    ("nodes", "name"),
    [
        ("f = HardSwish (c)", "hard-swish"),
        ("h = HardSigmoid <alpha=0.1666667> (c) f = Mul (c, h)", "hard-swish"),
        (f"{HARD_SIGMOID} r = Mul (c, q) f = Div (r, six)", "hard-swish"),
        (f"{HARD_SIGMOID} r = Div (q, six) f = Mul (r, c)", "hard-swish"),
        ("f = Sigmoid (c)", "sigmoid"),
        ("n = Neg (c) e = Exp (n) d = Add (e, one) f = Div (one, d)", "function"),
        ("f = Tanh (c)", "tanh"),
        ("s = Sigmoid (c) f = Mul (s, c)", "SiLU"),
        ("f = Gelu (c)", "GELU"),
        ('f = Gelu <approximate="tanh"> (c)', "GELU"),
        ("d = Div (c, root) e = Erf (d) s = Add (e, one) m = Mul (c, s) f = Mul (m, half)", "GELU"),
        ("s = Softplus (c) t = Tanh (s) f = Mul (c, t)", "mish"),
        ("f = Elu (c)", "ELU"),
        ("f = Selu (c)", "SELU"),
        ("f = Celu <alpha=2.0> (c)", "function"),
        ("a = Abs (c) d = Add (a, one) f = Div (c, d)", "softsign"),
        ("f = Pow (c, three)", "function"),
        ("h = Mul (c, half) f = Max (c, h)", "function"),
        ("f = LeakyRelu <alpha=-0.5> (c)", "function"),
    ],
)
def test_a_chain_on_one_value_becomes_one_table(nodes, name):
    proto = between_convs(nodes)
    assert_reads_exactly(proto)
    for network in (read := from_onnx(proto), from_onnx(to_onnx(read))):
        tables = [layer.function.name for layer in network.layers if isinstance(layer, Table)]
        assert (tables, len(network.layers) - len(network.convs)) == ([name], 1)


@pytest.mark.parametrize(
    "gate", ["g = HardSigmoid (e)", "q = Clip (e, zero, six) g = Div (q, six)"]
)
def test_a_hard_sigmoid_gate_needs_no_layer_of_its_own(gate):
    nodes = f"m = GlobalAveragePool (c) e = Conv (m, u) {gate} f = Mul (g, c)"
    proto = between_convs(nodes, u=noise(4, 4, 1, 1))
    assert_reads_exactly(proto)
    kinds = [type(layer).__name__ for layer in from_onnx(proto).layers]
    assert kinds[:5] == ["Conv", "Pool", "Conv", "Product", "Conv"]


@pytest.mark.parametrize(
    ("nodes", "channels"),
    [
        ("r = Relu (c) f = Concat <axis=1> (r, x, c, x)", 14),
        ("g = Gather <axis=1> (c, picks) f = Concat <axis=-3> (x, g)", 5),
        ("e = Conv (c, u) f = Mul (c, e)", 4),
        ("e = Conv (c, u) f = Min (c, e, one)", 4),
        ("e = Conv (c, lone) s = Sigmoid (e) f = Mul (s, c)", 4),
        ("f = LRN <size=3, alpha=0.7, bias=2.0> (c)", 4),
        ("m = GlobalMaxPool (c) s = Shape (c) e = Expand (m, s) f = Mul (e, c)", 4),
        ("f = PRelu (c, slopes)", 4),
        ("p = Pad (c, pads) f = Sigmoid (p)", 4),
        ("p = Pad (c, pads) f = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (p)", 4),
        *(
            (f"f = AveragePool <kernel_shape=[3,3], strides=[3,3], ceil_mode=1, {more}> (c)", 4)
            for more in ("pads=[1,1,1,1]", "pads=[0,1,1,1], count_include_pad=1")
        ),
    ],
)
def test_maps_join_and_average_as_in_onnx_runtime(nodes, channels):
    weights = {"u": noise(4, 4, 1, 1), "lone": noise(1, 4, 1, 1), "slopes": noise(4, 1, 1)}
    places = {"picks": np.array([3, 1]), "pads": np.array([0, 0, 1, 0, 0, 0, 0, 2])}
    assert_reads_exactly(between_convs(nodes, channels, **weights, **places))


@pytest.mark.parametrize(
    ("nodes", "allowed"),
    [
        (quant("a", "c", 0.07, 8) + "f = Tanh (a)", 0),
        (quant("a", "c", 0.07, 6, zero=3) + "h = HardSigmoid (a) f = Mul (a, h)", 0),
        (quant("a", "c", 0.07, 4) + quant("e", "c", 0.03, 5) + "f = Concat <axis=1> (a, e)", 0),
        (quant("a", "c", 0.17, 4) + quant("e", "c", 0.03, 5, zero=2) + "f = Mul (a, e)", 0.01),
        ("f = Sigmoid (c)", 0.06),
    ],
)
def test_a_quantized_model_with_real_scales_gives_qonnxs_levels(nodes, allowed):
    """`allowed` is the share of values that may be one level off."""
    start = quant("i", "x", 1, 8, 0) + quant("wq", "w", 0.0013, 4) + "c = Conv (i, wq, b)"
    end = quant("r", "f", 0.0131, 8) + "y = Flatten (r)"
    logits = 42 * (8 if "Concat" in nodes else 4)
    proto = model(PLANES, start + nodes + end, logits, w=noise(4, 3, 1, 1) / 100, b=noise(4))
    images, network = random_images((7, 6, 3), 6), from_onnx(proto)
    lower(network)
    expected = qonnx_logits(proto, np.moveaxis(images, -1, 1))
    levels = np.rint(np.abs(reference.logits(network, images) - expected) / 0.0131)
    assert levels.max() <= 1
    assert levels.mean() <= allowed + 0.005
    assert len(np.unique(expected)) > 10
