"""From a command's options, and what the folder remembers, to a Run."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from nearfab.core.board import load_board
from nearfab.core.errors import BadInput
from nearfab.core.model_kinds import file_format, model_kind
from nearfab.core.peripherals import equipped, suited_to_camera
from nearfab.core.recipe import recipe_names, recipe_path
from nearfab.core.settings import Config, Settings
from nearfab.core.settings.data import NAMES
from nearfab.runner.folder import DATASET, RunFolder
from nearfab.runner.options import RememberedOptions
from nearfab.runner.overrides import anchored, flattened, nested
from nearfab.runner.record import version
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
    rebuild: bool


@dataclass
class Request:
    """Working one out reads the folder and changes nothing in it."""

    run: Run
    remembered: RememberedOptions
    files: dict[str, Path] = field(default_factory=dict)
    """The user's own model, board and plan files, by their setting's name."""
    rebuild: bool = False
    """Whether to make again what other versions of nearfab or of its tools made."""
    names_data: bool = False
    data_is_gone: bool = False


def resolve(folder: RunFolder, data: Data, options: Options) -> Request:
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"There is no option {unknown.pop()!r}.")
    remembered = RememberedOptions.of(folder)
    remembered.version = version()
    named = _take_in(remembered, folder, data, options)
    config = remembered.parse()
    if Path(config.model).exists() and config.model not in ("estimate", *recipe_names()):
        file_format(Path(config.model))  # Refuses what is not worth copying.
    files = {role: remembered.file(role, path, folder) for role, path in _files(config).items()}
    run = _run(folder, remembered, files)
    _check_unknown(run)
    if run.model_file and config.model == "estimate":
        log.info("Using your %s. Delete it to have one estimated.", run.model_file)
    run.port, run.level = options.get("port"), options.get("level", "rtl")
    request = Request(run, remembered, files, bool(options.get("rebuild")))
    request.names_data = any(name.startswith("data.") or name == "seed" for name in named)
    run.data_stamp = remembered.data_stamp = _data_stamp(request)
    return request


def _check_unknown(run: Run) -> None:
    """Keys follow from this folder's files, so it cannot wait for a stage's check."""
    if not (unknown := run.settings.answer.unknown):
        return
    if not unknown.is_dir():
        raise BadInput(
            f"answer.unknown is {unknown}, which is no folder. `--set answer.unknown=` forgets it."
        )
    for source in source_paths(run):
        paths = unknown.resolve(), source.resolve()
        if any(inner.is_relative_to(outer) for inner, outer in (paths, paths[::-1])):
            raise BadInput(
                f"answer.unknown and the data share images: {unknown} and {source}. Move the "
                "unknown ones to a folder beside the data's."
            )


def as_remembered(folder: RunFolder, remembered: RememberedOptions) -> Run:
    """The run as its last command saw it, whatever has become of the user's files since."""
    inputs = folder.private / "inputs"
    files = {role: inputs / remembered.copies[role] for role in _files(remembered.parse())}
    run = _run(folder, remembered, files)
    run.data_stamp = remembered.data_stamp
    return run


def _files(config: Config) -> dict[str, Path]:
    named = {"board": config.board, "model": config.model, "firmware.plan": config.firmware.plan}
    return {role: Path(name) for role, name in named.items() if name and Path(name).is_absolute()}


def _run(folder: RunFolder, remembered: RememberedOptions, files: dict[str, Path]) -> Run:
    config = remembered.parse()
    sections = {name: getattr(config, name) for name in Settings.model_fields}
    if plan := files.get("firmware.plan"):
        sections["firmware"] = config.firmware.model_copy(update={"plan": plan})
    board = equipped(load_board(files.get("board", config.board)), config.device)
    run = Run(folder, Settings(**sections), config.seed, board)
    _choose_model(run, config, files.get("model"), remembered)
    run.settings = suited_to_camera(run.settings, run.is_imported)
    if run.model_kind == "recipe" and (size := run.recipe.image_size) and not config.data.size:
        fit = config.data.fit if "fit" in config.data.model_fields_set else run.recipe.image_fit
        sized = config.data.model_copy(update={"size": size, "fit": fit})
        run.settings = run.settings.model_copy(update={"data": sized})
    return run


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
            file = own
    elif file is None:
        file = recipe_path(config.model)
    if file is None:
        return
    run.model_file = file
    run.model_stamp = remembered.copies.get("model", "").split("/")[0]
    run.model_kind = model_kind(file)


def _data_stamp(request: Request) -> str:
    from nearfab.data import fingerprint

    run, remembered = request.run, request.remembered
    stored = None if request.names_data else run.folder.maker(DATASET)
    gone = next((path for path in source_paths(run) if not path.exists()), None)
    if gone and stored:
        log.info("%s is gone, so the run's own copy of the dataset is used.", gone)
        request.data_is_gone = True
        return remembered.data_stamp
    try:
        stamp = fingerprint(run.settings.data)
    except BadInput as error:
        if request.rebuild or not (stored and stored.is_inherited):
            raise
        log.warning("The run's own copy of the dataset is used, since its source fails: %s", error)
        return remembered.data_stamp
    return remembered.same_data.get(stamp, stamp)


def source_paths(run: Run) -> list[Path]:
    data = run.settings.data
    paths = [None if data.source in NAMES else Path(data.source), data.test, data.validation]
    return [path for path in paths if path]
