"""Files as TensorFlow's converter really writes them, against its own interpreter."""

from pathlib import Path

import numpy as np
import pytest

from nearfab.core import reference
from nearfab.core.errors import BadInput
from nearfab.core.settings.train import TrainSettings
from nearfab.nn.imported import TrainedModel
from nearfab.stages.original_gate import relative_error

EXPORTS = Path(__file__).with_name("tflite_exports")


def error_of(path, quantizers="ignore", scaling=None):
    model = TrainedModel(path)
    scaling = model.scaling(TrainSettings(scaling=scaling))
    network = model.network(scaling, None, quantizers)
    images = np.random.default_rng(0).integers(0, 256, (40, *network.input_shape), np.uint8)
    logits = reference.logits(network, images)
    return relative_error(logits, model.outputs(scaling(images), logits))


@pytest.mark.parametrize(
    "name", ["picture_float", "picture_float16", "signal_float", "mobile_float"]
)
def test_a_float_file_is_exact(name):
    assert error_of(EXPORTS / f"{name}.tflite", scaling="0..1") < 1e-4


@pytest.mark.parametrize("quantizers", ["ignore", "clip", "round"])
@pytest.mark.parametrize("name", ["picture_int8", "picture_uint8", "signal_int8"])
def test_an_int8_file_differs_by_rounding_alone(name, quantizers):
    assert error_of(EXPORTS / f"{name}.tflite", quantizers) < 0.03


@pytest.mark.parametrize("quantizers", ["clip", "round"])
def test_tables_products_and_concatenation_in_int8(quantizers):
    """The converter gives a concatenation's inputs one range, which clips the hard-swish."""
    assert error_of(EXPORTS / "mobile_int8.tflite", quantizers) < 0.03


def test_int8_weights_alone_are_dequantized():
    assert TrainedModel(EXPORTS / "picture_weights.tflite").is_int8
    assert error_of(EXPORTS / "picture_weights.tflite", scaling="0..1") < 0.03


def test_the_inputs_range_gives_the_default_scaling():
    scaling = TrainedModel(EXPORTS / "picture_int8.tflite").scaling(TrainSettings())
    assert (scaling.scale, scaling.offset) == (1 / 255, 0)


@pytest.mark.parametrize("name", ["picture_int8", "signal_float", "mobile_int8"])
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    whole, path = (EXPORTS / f"{name}.tflite").read_bytes(), tmp_path / "model.tflite"
    random, refused = np.random.default_rng(0), 0
    for trial in range(100):
        content = np.frombuffer(whole, np.uint8).copy()
        content[random.integers(len(content), size=3)] = random.choice([0, 1, 127, 128, 255], 3)
        path.write_bytes(content[: random.integers(len(content)) if trial % 10 == 0 else None])
        try:
            model = TrainedModel(path)
            model.network(model.scaling(TrainSettings()))
        except BadInput as error:
            assert "model.tflite" in str(error)
            refused += 1
    assert refused > 20


def test_an_operation_without_hardware_is_refused_by_name(tmp_path):
    from tensorflow.lite.python.schema_py_generated import BuiltinOperator
    from tensorflow.lite.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model(str(EXPORTS / "signal_float.tflite"))
    (code,) = (c for c in model.operatorCodes if c.builtinCode == BuiltinOperator.LEAKY_RELU)
    code.builtinCode = code.deprecatedBuiltinCode = BuiltinOperator.SIN
    flatbuffer_utils.write_model(model, str(path := tmp_path / "model.tflite"))
    with pytest.raises(BadInput, match=r"\(SIN\) has no counterpart in hardware: use"):
        error_of(path)
