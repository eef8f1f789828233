"""Classifying new images with what a run has made."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nearfab.core.errors import BadInput
from nearfab.runner.artifacts import PREPARATION, board_as_built, classes, output
from nearfab.runner.capture import output_to
from nearfab.runner.folder import RunFolder
from nearfab.runner.options import RememberedOptions

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nearfab.core.dataset import Images

Target = Literal["frozen", "quantized", "hls", "rtl", "device"]
_OUTPUTS = {
    "frozen": "frozen.onnx",
    "quantized": "quantized.onnx",
    "hls": "hls",
    "rtl": "rtl",
    "device": "bitstream",
}


@dataclass(frozen=True)
class Prediction:
    file: str | None
    """None for an image that came in an array."""
    label: str
    logits: list[float]


def predictions(
    folder: RunFolder,
    images: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | NDArray[Any],
    on: Target | None,
    port: str | None,
) -> list[Prediction]:
    import numpy as np

    from nearfab.core.preparation import Preparation

    on = on or ("device" if port else "quantized" if folder.maker("quantized.onnx") else "frozen")
    if on not in _OUTPUTS or (port and on != "device"):
        raise BadInput(f"Predict on one of {', '.join(_OUTPUTS)}; only device takes a port.")
    path = output(folder, _OUTPUTS[on])
    preparation = Preparation.load(folder.root / PREPARATION)
    files: list[Any]
    if isinstance(images, np.ndarray):
        files, pixels = [None] * len(images), preparation.arrays(images)
    else:
        paths = [images] if isinstance(images, str | os.PathLike) else images
        files = [os.fspath(path) for path in paths]
        pixels = np.array([preparation.file(file) for file in files])
    if not files:
        return []
    with tempfile.TemporaryFile() as noise, output_to(noise):
        logits = _logits(on, path, pixels, folder, port)
    names = classes(folder)
    return [
        Prediction(file, names[row.argmax()], row.tolist())
        for file, row in zip(files, logits, strict=True)
    ]


def _logits(
    on: Target, path: Path, images: Images, folder: RunFolder, port: str | None
) -> NDArray[Any]:
    if on == "frozen":
        from nearfab.nn.imported import onnx_outputs

        return onnx_outputs(path, images)
    if on == "quantized":
        from nearfab.core import reference
        from nearfab.core.onnx import read_onnx

        _, height, width, channels = images.shape
        return reference.logits(read_onnx(path, (height, width, channels)), images)
    if on == "hls":
        from nearfab.backend.csim import simulate

        return simulate(path, images)
    if on == "rtl":
        from nearfab.sim.core import CoreSimulation

        return CoreSimulation(path).run(images).logits
    from nearfab.sim.connect import open_device

    timeout = RememberedOptions.of(folder).parse().device.timeout_seconds
    with open_device(path, board_as_built(folder), port, timeout=timeout) as device:
        return device.logits(images)
