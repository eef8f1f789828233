"""Runs a .tflite file in TensorFlow Lite's own interpreter."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput


def tflite_outputs(path: Path, inputs: NDArray[Any]) -> NDArray[np.float32]:
    """One row of real values for each input, which is real values too."""
    from tensorflow.lite.python.interpreter import Interpreter

    try:
        with warnings.catch_warnings(action="ignore"):  # It advertises a separate package.
            interpreter = Interpreter(model_content=path.read_bytes())
        interpreter.allocate_tensors()
        (entry,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
        batch, rows = int(entry["shape"][0]), []
        for start in range(0, len(inputs), batch):
            fed = np.resize(inputs[start : start + batch], entry["shape"])
            interpreter.set_tensor(entry["index"], _stored(fed, entry))
            interpreter.invoke()
            rows.append(interpreter.get_tensor(result["index"]).reshape(batch, -1))
    except (ValueError, RuntimeError) as error:
        raise BadInput(f"TensorFlow Lite cannot run {path.name}: {error}") from None
    scale, zero = result["quantization"]
    return (np.concatenate(rows)[: len(inputs)].astype(np.float32) - zero) * (scale or 1)


def _stored(values: NDArray[Any], entry: dict[str, Any]) -> NDArray[Any]:
    kind, (scale, zero) = entry["dtype"], entry["quantization"]
    if np.issubdtype(kind, np.integer):
        values = np.rint(values / (scale or 1) + zero).clip(np.iinfo(kind).min, np.iinfo(kind).max)
    return values.astype(kind)
