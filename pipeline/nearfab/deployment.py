"""What the last bitstream that passed is used for: a bundle, a simulation, or a camera's frames."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from nearfab.core import progress
from nearfab.core.errors import BadInput
from nearfab.inference import prepared, scenes
from nearfab.runner.artifacts import bitstream, board_as_built, classes, deployable, output
from nearfab.runner.deployed import PREPARATION
from nearfab.runner.folder import DATASET
from nearfab.runner.options import RememberedOptions
from nearfab.runner.result import existing
from nearfab.stages.certainty import certainty_of

if TYPE_CHECKING:
    from nearfab.core.preparation import Pixels

_SHOWN_IMAGES = 1000
_SEPARATORS = '/\\:*?"<>|'


def bundle(out: Path, destination: Path) -> Path:
    from nearfab.board.bundle import write_bundle

    folder = deployable(out)
    for name in ("rtl", "bitstream"):
        output(folder, name)
    board, preparation = board_as_built(folder), folder.root / PREPARATION
    meaning = classes(folder), certainty_of(folder)
    return write_bundle(folder.root, board, preparation, *meaning, destination)


def simulated_port(out: Path, level: str, files: list[Path]) -> AbstractContextManager[str]:
    from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
    from nearfab.core.preparation import Preparation
    from nearfab.data import LoadedDataset
    from nearfab.sim.pseudo_terminal import serve

    folder, board = bitstream(out)
    pictures: list[Pixels] = []
    if files:
        preparation = Preparation.load(folder.parent / PREPARATION)
        pictures = scenes(*prepared(files, preparation), preparation)
    elif DeviceInfo.load(folder / DEVICE_FILE).camera and existing(out).maker(DATASET):
        pictures = list(LoadedDataset.load(out / DATASET).test.images[:_SHOWN_IMAGES])
    return serve(folder, board, level, pictures)


def capture(out: Path, port: str, label: str, to: Path, count: int, interval: float) -> list[Path]:
    """Adds `count` of the camera's frames to the folder `to`/`label`, `interval` seconds apart."""
    from nearfab.board.driver import Device
    from nearfab.board.protocol import DEVICE_FILE, DeviceInfo

    _require_folder_name(label)
    if any(path.exists() and not path.is_dir() for path in (to, to / label)):
        raise BadInput(f"{to / label} cannot be a folder: a file is in the way.")
    run, saved = deployable(out), []
    device_file = output(run, "bitstream") / DEVICE_FILE
    if not DeviceInfo.load(device_file).camera:
        raise BadInput(
            f"The bitstream in {out} has no camera. Build one with --set device.camera=NAME, and "
            "flash it. Any model with the input size that you want will do."
        )
    timeout = RememberedOptions.of(existing(out)).parse().device.timeout_seconds
    with (
        Device.open(port, device_file, timeout) as device,
        progress.task(f"Capturing {label}", count) as advance,
    ):
        names, due = _file_names(to / label), 0.0
        for _ in range(count):
            time.sleep(max(due - time.monotonic(), 0))
            due = time.monotonic() + interval
            saved.append(_save(device.frame(), names))
            advance()
    return saved


def _require_folder_name(label: str) -> None:
    """One that every system can store, and that reading a dataset will not pass over."""
    if (
        not label.isprintable()
        or label != label.strip(" .")
        or set(label) & set(_SEPARATORS)
        or not 0 < len(label.encode()) <= 255
    ):
        raise BadInput(
            f"{label!r} cannot name a class's folder. Leave out {' '.join(_SEPARATORS)}, and any "
            "space or dot at either end."
        )


def _file_names(folder: Path) -> Iterator[Path]:
    """They start with the time of the take, so that a later one sorts after it."""
    take = time.strftime("%Y%m%d-%H%M%S")
    return (folder / f"{take}-{number:04}.png" for number in itertools.count(1))


def _save(picture: Pixels, names: Iterator[Path]) -> Path:
    """Under the first name that is free. Ctrl-C leaves no part of a file."""
    import io

    from PIL import Image

    from nearfab.core.atomic import write_atomically

    path, png = next(name for name in names if not name.exists()), io.BytesIO()
    Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture).save(png, "PNG")
    write_atomically(path, png.getvalue())
    return path
