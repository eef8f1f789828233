"""Settings before they are validated: dicts nested as in a config file."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from nearfab.core.board import board_names
from nearfab.core.errors import BadInput
from nearfab.core.recipe import recipe_names
from nearfab.core.settings.data import NAMES
from nearfab.core.settings.section import parse_toml

Tree = dict[str, Any]
"""None, as a value, puts a setting back to its default."""

_ONLY_PATHS = ("data.test", "data.validation", "firmware.plan", "answer.unknown")
PATH_SETTINGS = ("model", "board", "data.source", *_ONLY_PATHS)


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML, a bare word, or nothing to restore the default."""
    key, equals, word = (part.strip() for part in text.partition("="))
    if not equals:
        raise BadInput(f"--set takes KEY=VALUE, such as train.epochs=10, not {text!r}.")
    try:
        value = parse_toml(f"value = {word}")["value"]
    except ValueError:
        return key, word or None
    # A folder may be named like a number, and anything like a date.
    kinds = str if key in PATH_SETTINGS else int | float | str | list | dict
    return key, value if isinstance(value, kinds) else word


def nested(values: Mapping[str, Any]) -> Tree:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    tree: Tree = {}
    for key, value in values.items():
        value = _paths_as_text(value)
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merge(tree, value, keep_none=True)
    return tree


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(each) for key, each in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def flattened(tree: Tree, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + key
        flat |= flattened(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def merge(base: Tree, over: Tree, keep_none: bool = False) -> Tree:
    merged = dict(base)
    for key, value in over.items():
        if isinstance(value, dict):
            under = merged.get(key)
            value = merge(under if isinstance(under, dict) else {}, value, keep_none)
        merged[key] = value
    return {k: v for k, v in merged.items() if keep_none or not (v is None or v == {})}


def without(tree: Tree, other: Tree) -> Tree:
    return merge(tree, nested(dict.fromkeys(flattened(other))))


def anchored(tree: Tree, base: Path) -> Tree:
    """Makes paths absolute, so that they hold in any later working directory."""

    def absolute(text: str) -> str:
        expanded = os.path.expanduser(text)  # noqa: PTH111 (Path's raises on a file named ~draft)
        return text and os.path.normpath(base / expanded)

    def file_or_name(text: str) -> str:
        is_file = Path(text).suffix or Path(absolute(text)).is_file()
        return absolute(text) if is_file and text not in built_in else text

    def data_or_name(text: str) -> str:
        return text if text in NAMES and not (base / text).exists() else absolute(text)

    def folder_or_name(text: str) -> str:
        is_folder = text not in ("auto", "off") and Path(absolute(text)).is_dir()
        return absolute(text) if is_folder else text

    built_in = {"estimate", *board_names(), *recipe_names()}
    change(tree, _ONLY_PATHS, absolute)
    change(tree, ["data.source"], data_or_name)
    change(tree, ["model", "board"], file_or_name)
    change(tree, ["estimate.pretrained"], folder_or_name)
    return tree


def change(tree: Tree, keys: Iterable[str], changed: Callable[[str], str]) -> None:
    for key in keys:
        section, _, name = key.rpartition(".")
        holder = tree.get(section) if section else tree
        if isinstance(holder, dict) and isinstance(holder.get(name), str):
            holder[name] = changed(holder[name])
