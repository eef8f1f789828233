"""The base of everything that users write by hand: settings, recipes, boards and plans."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from nearfab.core.errors import BadInput

MAX_TOML_CHARACTERS = 2**20
MAX_TOML_DEPTH = 16
_DEEP_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,99}+"|'[^'\n]{0,99}+')[ \t]*+){200}"""
)


class Section(BaseModel):
    """Frozen and strict about names. A field's docstring is its entry in the manual."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                close = difflib.get_close_matches(name, cls.model_fields, n=1)
                known = ", ".join(cls.model_fields)
                hint = f"did you mean {close[0]!r}?" if close else f"choose from {known}"
                raise ValueError(f"{name!r} is unknown; {hint}")
        return values

    @classmethod
    def parse(cls, values: dict[str, Any], source: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            problem = first["msg"].removeprefix("Value error, ")
            raise BadInput(": ".join(filter(None, (source, where, problem)))) from None

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(read_toml(path), str(path))


class Stored(Section):
    """A file that users keep. Every later nearfab must open it, so it states its format."""

    format: int = 1

    @model_validator(mode="before")
    @classmethod
    def _readable_format(cls, values: Any) -> Any:
        current = cls.model_fields["format"].default
        stated = values.get("format", current) if isinstance(values, dict) else current
        if isinstance(stated, int) and stated > current:
            raise ValueError(f"format {stated} needs a newer nearfab than this one")
        if stated != current:
            raise ValueError(f"format must be the number {current}, not {stated!r}")
        return values


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return parse_toml(file.read(MAX_TOML_CHARACTERS + 1))
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {error}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError, also for text that is too long or too deeply nested to be ours."""
    if len(text) > MAX_TOML_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {MAX_TOML_CHARACTERS:,} characters")
    too_deep = ValueError(f"it is nested more than the limit of {MAX_TOML_DEPTH} levels deep")
    if _DEEP_KEY.search(text):  # tomllib takes quadratic time and memory over a.b.c...
        raise too_deep
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [values]
    for _ in range(MAX_TOML_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for each in inner for value in each if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return values
