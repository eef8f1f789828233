"""Which kind of model a file holds, and the way out for the kinds that nearfab does not open."""

from pathlib import Path
from typing import Literal

from nearfab.core.errors import BadInput

FileKind = Literal["recipe", "keras", "onnx", "qonnx", "tflite"]

MAX_MODEL_BYTES = 1 << 30

_KINDS: dict[str, FileKind] = {
    ".toml": "recipe",
    ".keras": "keras",
    ".h5": "keras",
    ".hdf5": "keras",
    ".onnx": "onnx",
    ".qonnx": "onnx",
    ".tflite": "tflite",
    ".lite": "tflite",
}
_PYTORCH = (
    "is a PyTorch file, and opening one can run code. Where the model is loaded, export it:\n"
    "    sample = torch.zeros(1, CHANNELS, ROWS, COLUMNS)\n"
    '    torch.onnx.export(model.eval(), (sample,), "model.onnx")'
)
_SAVED_MODEL = (
    "is a TensorFlow SavedModel, and opening one can run code. If you trust it, convert it:\n"
    "    converter = tf.lite.TFLiteConverter.from_saved_model(FOLDER)\n"
    '    open("model.tflite", "wb").write(converter.convert())'
)
_FROZEN_GRAPH = (
    "is a TensorFlow graph, and opening one can run code. If you trust it, convert it:\n"
    "    converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(FILE, [IN], [OUT])\n"
    '    open("model.tflite", "wb").write(converter.convert())'
)
_PICKLE = (
    "is a pickle, and opening one can run code. Where the model is loaded, save it with "
    'model.save("model.keras"), or export it to ONNX.'
)
_HALF_A_MODEL = (
    "holds a model's layers or its weights, but not both. Where the model is loaded, save it "
    'with model.save("model.keras"), or export it to ONNX.'
)
_REFUSALS = {
    **dict.fromkeys((".pt", ".pth", ".pt2", ".ptl", ".ckpt"), _PYTORCH),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".json", ".safetensors"), _HALF_A_MODEL),
    ".pb": _FROZEN_GRAPH,
}


def file_format(path: Path) -> FileKind:
    """What the file's name says, which does not tell QONNX from ONNX. The file is not opened."""
    suffix = path.suffix.lower()
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        raise BadInput(f"{path} {_SAVED_MODEL}")
    if suffix not in _KINDS:
        usual = "is not a .toml recipe or a .keras, .h5, .onnx or .tflite model."
        raise BadInput(f"{path} {_REFUSALS.get(suffix, usual)}")
    if path.is_file() and path.stat().st_size > MAX_MODEL_BYTES:
        raise BadInput(f"{path} is past the limit of {MAX_MODEL_BYTES >> 30} GiB for a model.")
    return _KINDS[suffix]


def model_kind(path: Path) -> FileKind:
    if (kind := file_format(path)) != "onnx":
        return kind
    from nearfab.core.onnx.load import is_quantized, load_model

    return "qonnx" if is_quantized(load_model(path)) else "onnx"
