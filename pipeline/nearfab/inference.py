"""Classifying new images with what a run has made."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nearfab.core.errors import BadInput
from nearfab.runner.artifacts import board_as_built, classes, output
from nearfab.runner.capture import output_to
from nearfab.runner.deployed import PREPARATION
from nearfab.runner.folder import RunFolder
from nearfab.runner.options import RememberedOptions
from nearfab.stages.certainty import certainty_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from PIL.Image import Image

    from nearfab.core.dataset import Images
    from nearfab.core.preparation import Pixels, Preparation

    Sample = str | os.PathLike[str] | Image | ArrayLike
    Samples = Sample | Iterable[Sample]

Target = Literal["frozen", "quantized", "hls", "rtl", "device", "camera"]
_OUTPUTS = {
    "frozen": "frozen.onnx",
    "quantized": "quantized.onnx",
    "hls": "hls",
    "rtl": "rtl",
    "device": "bitstream",
    "camera": "bitstream",
}


@dataclass(frozen=True)
class Prediction:
    file: str | None
    """None for an image that came in an array."""
    label: str
    """Empty for a model that came with no labelled data."""
    logits: list[float]
    probability: float
    """That the label is right, as calibrated on the validation split."""
    sure: bool
    """False if the image seems to be none of the classes, or the answer is a close call."""


def predictions(
    folder: RunFolder,
    images: Samples,
    on: Target | None,
    port: str | None,
) -> list[Prediction]:
    from nearfab.core.preparation import Preparation

    on = on or ("device" if port else "quantized" if folder.maker("quantized.onnx") else "frozen")
    if on not in _OUTPUTS or (port and on != "device"):
        raise BadInput(f"Predict on one of {', '.join(_OUTPUTS)}; only device takes a port.")
    for record in folder.records() if on == "hls" else ():
        if reason := record.figures.get("vitis_left_out"):
            raise BadInput(reason)
    path = output(folder, _OUTPUTS[on])
    preparation = Preparation.load(folder.root / PREPARATION)
    files, pixels = prepared(images, preparation)
    if not files:
        return []
    with tempfile.TemporaryFile() as noise, output_to(noise):
        if on == "camera":
            from nearfab.sim.camera import through_camera

            seen = through_camera(path, board_as_built(folder), scenes(files, pixels, preparation))
            pixels, logits = seen.frames, seen.logits
        else:
            logits = _logits(on, path, pixels, folder, port)
        answers = certainty_of(folder).answers(pixels, logits)
    names = classes(folder)
    return [
        Prediction(file, names[best] if names else "", row.tolist(), float(chance), bool(sure))
        for file, row, best, chance, sure in zip(files, logits, *answers, strict=True)
    ]


def prepared(samples: Any, preparation: Preparation) -> tuple[list[str | None], Images]:
    """The file of each sample that has one, and the pixels."""
    import numpy as np
    from PIL.Image import Image

    from nearfab.core.preparation import naming

    if isinstance(samples, str | os.PathLike | Image):
        samples = [samples]
    with naming("the images"):
        if not hasattr(samples, "__array__"):
            samples = list(samples)
        is_array = not isinstance(samples, list) or (samples and _is_nested_list(samples))
        if is_array and len(samples):
            batch = preparation.arrays(preparation.as_batch(np.asarray(samples)))
            return [None] * len(batch), batch

    files: list[str | None] = []
    pixels, problems = [], []
    for at, sample in enumerate(samples):
        files.append(os.fsdecode(sample) if isinstance(sample, str | os.PathLike) else None)
        try:
            if (file := files[-1]) is None:
                with naming(f"image {at}"):
                    pixels.append(preparation.sample(sample))
            else:
                pixels.append(preparation.file(file))
        except BadInput as error:
            problems.append(str(error))
    if problems:
        raise BadInput("\n".join(problems))
    return files, np.array(pixels)


def scenes(files: list[str | None], pixels: Images, preparation: Preparation) -> list[Pixels]:
    """What a simulated sensor is shown: a picture file keeps all the detail that it could see."""
    from nearfab.core.camera import SENSORS

    height, width, channels = preparation.shape
    zoom = -(-max(sensor.columns for sensor in SENSORS.values()) // max(height, width))
    detailed = replace(preparation, shape=(zoom * height, zoom * width, channels))
    return [
        detailed.file(file) if file and not file.lower().endswith(".npy") else small
        for file, small in zip(files, pixels, strict=True)
    ]


def _is_nested_list(samples: list[Any]) -> bool:
    """Whether the list is an array written out, rather than a list of files, images or arrays."""
    return isinstance(samples[0], list | Number)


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
