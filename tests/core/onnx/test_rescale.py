"""QONNX as Brevitas writes it, against qonnx's executor."""

import numpy as np
import pytest

from nearfab.core import reference
from nearfab.core.integer import lower
from nearfab.core.onnx.read import from_onnx
from nearfab.core.onnx.write import to_onnx
from tests.core.onnx.models import model, quant
from tests.executors import qonnx_logits

IMAGES = np.random.default_rng(0).integers(0, 256, (60, 5, 4, 2), np.uint8)
ACTIVATIONS = {
    "ReLU": lambda y, x: f"{y}r = Relu ({x})" + quant(y, f"{y}r", 0.37, 3, signed=0),
    "signed": lambda y, x: quant(y, x, 0.61, 4, narrow=1),
    "zero point": lambda y, x: quant(y, x, 0.29, 4, signed=0, zero=5),
    "floor": lambda y, x: quant(y, x, 0.45, 3, mode="FLOOR"),
    "one signed bit": lambda y, x: quant(y, x, 0.8, 1),
    "bipolar": lambda y, x: f" {y} = q.BipolarQuant ({x}, step)",
}


def brevitas_model(activation, seed):
    """Scales for each unit, float biases, batch norms of both signs, a pool and a skip."""
    random = np.random.default_rng(seed)
    nodes = f"""
        {quant("i", "x", 0.0079, 8)} {quant("v1", "w1", "scales", 3, narrow=1)}
        c1 = Conv <pads=[1,1,1,1]> (i, v1, bias)
        n1 = BatchNormalization (c1, gain, bias, bias, variance) {activation("a1", "n1")}
        v2 = q.BipolarQuant (w2, step)
        c2 = Conv <pads=[1,0,1,0], group=2> (a1, v2)
        n2 = BatchNormalization (c2, gain, bias, bias, variance) {activation("a2", "n2")}
        sum = Add (a1, a2)
        most = MaxPool <kernel_shape=[2,2], strides=[2,2]> (sum)
        flat = Flatten (most) {quant("v3", "w3", 0.11, 4, zero=1)}
        turned = Transpose (v3)
        y = MatMul (flat, turned)
    """
    sizes = {"w1": (4, 2, 3, 3), "w2": (4, 2, 3, 1), "w3": (3, 16), "bias": 4, "gain": 4}
    constants = {name: random.normal(0, 0.5, size).astype("f") for name, size in sizes.items()}
    constants["scales"] = random.uniform(0.1, 0.4, (4, 1, 1, 1)).astype("f")
    constants["variance"] = random.uniform(0.2, 1, 4).astype("f")
    return model((1, 2, 5, 4), nodes, 3, step=0.7, **constants)


@pytest.mark.parametrize(("seed", "activation"), list(enumerate(ACTIVATIONS)))
def test_every_rounding_falls_as_in_qonnx(seed, activation):
    proto = brevitas_model(ACTIVATIONS[activation], seed)
    network = from_onnx(proto, None, 1 / 127.5, -1)
    expected = qonnx_logits(proto, np.moveaxis(IMAGES / 127.5 - 1, -1, 1))
    found = reference.logits(network, IMAGES)
    # A single level that differed anywhere would move a logit by a hundred times this.
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    assert len(np.unique(expected.round(3))) > 9
    np.testing.assert_array_equal(reference.logits(from_onnx(to_onnx(network)), IMAGES), found)
    steps = {step.layer.name: step for step in lower(network).layers}
    assert [steps[f"make_{name}"].weight_span.bits for name in ("c1", "c2")] == [3, 2]


def test_logits_whose_sums_tie_stay_tied():
    """Binary networks often tie, and a tie goes to the first class only if it survives."""
    signs = np.random.default_rng(0).choice([-1, 1], (40, 8))
    nodes = """
        f = Flatten (x) c = Sub (f, middle) a = q.BipolarQuant (c, one) v = q.BipolarQuant (w, one)
        m = MatMul (a, v) s = Mul (m, gain) y = Add (s, shift)
    """
    constants = {"middle": 127.5, "one": 1, "gain": 0.01371, "shift": -0.2719}
    proto = model((1, 5, 4, 2), nodes, 8, w=signs.astype("f"), **constants)
    sums = np.where(IMAGES > 127, 1, -1).reshape(-1, 40) @ signs
    logits = reference.logits(from_onnx(to_onnx(from_onnx(proto, (5, 4, 2)))), IMAGES)
    assert len(np.unique(logits)) == len(np.unique(sums))
    np.testing.assert_array_equal(logits.argmax(axis=1), sums.argmax(axis=1))
