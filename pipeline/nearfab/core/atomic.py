"""Files that are never seen half written."""

import os
from pathlib import Path


def holds(path: Path, content: str | bytes) -> bool:
    return path.is_file() and path.read_bytes() == _encoded(content)


def write_atomically(path: Path, content: str | bytes) -> None:
    if holds(path, content):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(_encoded(content))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content
