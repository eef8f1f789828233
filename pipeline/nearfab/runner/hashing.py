"""Digests of contents and values, and stamps that save reading a file again."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path

from pydantic import BaseModel


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """For JSON values, Sections, and Paths, which count by their content."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, Path):
        return _folder_contents(value) if value.is_dir() else file_digest(value)
    raise TypeError(f"A stage cannot depend on a {type(value).__name__}.")


def _folder_contents(folder: Path) -> dict[str, str]:
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        name.as_posix(): _digest_at(path, stamp(path.stat()))
        for name, path in files.items()
        if not any(part.startswith(".") for part in name.parts)
    }


@cache
def _digest_at(path: Path, stamped: str) -> str:
    """A key is worked out many times in one command."""
    return file_digest(path)


def stamp(status: os.stat_result) -> str:
    """Changes whenever the file does: unlike the other times, ctime cannot be set back."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
