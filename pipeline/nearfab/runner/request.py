"""From a command's options, and what the folder remembers, to a Run."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from nearfab.core.board import load_board
from nearfab.core.errors import BadInput
from nearfab.core.recipe import recipe_path
from nearfab.core.settings import Config, Settings
from nearfab.core.settings.data import NAMES, DataSettings
from nearfab.runner.folder import DATASET, RunFolder
from nearfab.runner.options import RememberedOptions
from nearfab.runner.overrides import anchored, flattened, nested
from nearfab.runner.run import ARCHITECTURE, Level, Run

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Data = PathLike | Mapping[str, Any] | None
"""A mapping holds arrays, named as in an .npz."""
DEFAULT_OUT = Path("build/default")
_FLAGS = {
    "data": "data.source",
    "test_data": "data.test",
    "validation_data": "data.validation",
    "model": "model",
    "board": "board",
    "seed": "seed",
}


class Options(TypedDict, total=False):
    """The command line's options. One that is left out, or None, stays as the run had it."""

    test_data: PathLike | None
    validation_data: PathLike | None
    model: PathLike | None
    board: PathLike | None
    seed: int | None
    config: PathLike | None
    settings: Mapping[str, Any]
    port: str | None
    level: Level


@dataclass
class Request:
    """Working one out reads the folder and changes nothing in it."""

    run: Run
    remembered: RememberedOptions
    files: dict[str, Path] = field(default_factory=dict)
    """The user's own model, board and plan files, by their setting's name."""


def resolve(folder: RunFolder, data: Data, options: Options) -> Request:
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"There is no option {unknown.pop()!r}.")
    remembered = RememberedOptions.of(folder)
    named = _take_in(remembered, folder, data, options)
    config, files = remembered.parse(), {}
    if Path(config.board).is_absolute():
        files["board"] = remembered.file("board", Path(config.board), folder)
    if Path(config.model).is_absolute():
        files["model"] = remembered.file("model", Path(config.model), folder)
    sections = {name: getattr(config, name) for name in Settings.model_fields}
    if config.firmware.plan:
        plan = files["firmware.plan"] = remembered.file(
            "firmware.plan", config.firmware.plan, folder
        )
        sections["firmware"] = config.firmware.model_copy(update={"plan": plan})

    board = load_board(files.get("board", config.board))
    run = Run(folder, Settings(**sections), config.seed, board)
    run.port, run.level = options.get("port"), options.get("level", "rtl")
    _choose_model(run, config, files.get("model"), remembered)
    if run.model_kind == "recipe" and (size := run.recipe.image_size) and not config.data.size:
        fit = config.data.fit if "fit" in config.data.model_fields_set else "crop"
        sized = config.data.model_copy(update={"size": size, "fit": fit})
        run.settings = run.settings.model_copy(update={"data": sized})
    data_is_new = any(name.startswith("data.") or name == "seed" for name in named)
    run.data_stamp = remembered.data_stamp = _data_stamp(run, None if data_is_new else remembered)
    return Request(run, remembered, files)


def _take_in(
    remembered: RememberedOptions, folder: RunFolder, data: Data, options: Options
) -> set[str]:
    """Updates `remembered`, and returns the settings that this command names or changes."""
    if isinstance(data, Mapping):
        data = remembered.keep_arrays(data, folder)
    values: dict[str, Any] = {"data": data, **options}
    flags = {key: values[flag] for flag, key in _FLAGS.items() if values.get(flag) is not None}
    given = anchored(nested({**options.get("settings", {}), **flags}), Path.cwd())
    before = flattened(remembered.tree)
    remembered.update(given, Path(file) if (file := options.get("config")) else None)
    maker = folder.maker(ARCHITECTURE)
    if "model" not in given and maker and folder.changed(maker):
        remembered.given["model"] = "estimate"  # A fresh edit outranks a remembered recipe.
    now = flattened(remembered.tree)
    named = {*flattened(given), *(k for k in {*now, *before} if now.get(k) != before.get(k))}
    # Only what an earlier command named may fall back on the folder's copy.
    remembered.copies = {
        role: copy for role, copy in remembered.copies.items() if role not in named
    }
    if kept := {
        key: value for key, value in flattened(remembered.given).items() if key not in named
    }:
        log.info("As before: %s", ", ".join(f"{key}={value}" for key, value in kept.items()))
    return named


def _choose_model(
    run: Run, config: Config, file: Path | None, remembered: RememberedOptions
) -> None:
    own = run.path(ARCHITECTURE)
    if config.model == "estimate":
        if run.architecture_is_users:
            log.info("Using your %s. Delete it to have one estimated.", own)
            file = own
    elif file is None:
        file = recipe_path(config.model)
    if file is None:
        return
    run.model_file = file
    run.model_stamp = remembered.copies.get("model", "").split("/")[0]
    if file.suffix.lower() == ".toml":
        run.model_kind = "recipe"
    elif file.suffix.lower() in (".keras", ".h5"):
        run.model_kind = "keras"
    elif file.suffix.lower() == ".onnx":
        from nearfab.core.onnx.load import is_quantized, load_model

        run.model_kind = "qonnx" if is_quantized(load_model(file)) else "onnx"
    else:
        raise BadInput(f"{file} is not a .toml recipe or a .keras, .h5 or .onnx model.")


def _data_stamp(run: Run, earlier: RememberedOptions | None) -> str:
    from nearfab.data import fingerprint

    gone = _missing(run.settings.data)
    if gone and earlier and earlier.data_stamp and run.path(DATASET).exists():
        log.info("%s is gone, so the run's own copy of the dataset is used.", gone)
        return earlier.data_stamp
    return fingerprint(run.settings.data)


def _missing(data: DataSettings) -> Path | None:
    paths = [None if data.source in NAMES else Path(data.source), data.test, data.validation]
    return next((path for path in paths if path and not path.exists()), None)
