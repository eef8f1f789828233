"""Compiles C++ into a cache that is keyed by content, and shared by all runs."""

import hashlib
import os
import platform
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from nearfab.core.files import cache_folder
from nearfab.toolchain import tools

_KEPT_ENTRIES = 60
_IN_USE_SECONDS = 3600


def find_compiler() -> str:
    return tools.find_program(
        os.environ.get("CXX", "c++"), "Simulation needs a C++ compiler: install g++ or clang."
    )


def compile_cpp(arguments: Sequence[str], folder: Path) -> None:
    command = [find_compiler(), "-std=c++17", "-fPIC", "-w", *arguments]
    tools.run_logged("The C++ compiler", command, folder, "compiler.log")


def library(source: Path, arguments: Sequence[str]) -> Path:
    """A shared library from one source file, which may include the headers beside it."""
    texts = [path.read_text() for path in (source, *sorted(source.parent.glob("*.h")))]
    command = ["-shared", str(source.absolute()), *arguments, "-o", "library.so"]
    return cached((texts, arguments), lambda folder: compile_cpp(command, folder)) / "library.so"


def cached(inputs: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, once for each repr of `inputs`."""
    cache = cache_folder() / "simulations"
    key = hashlib.sha256(repr((inputs, platform.machine())).encode()).hexdigest()[:32]
    entry, draft = cache / key, cache / f"{key}.draft"
    cache.mkdir(exist_ok=True)
    with FileLock(cache / f"{key[:2]}.lock"):
        if entry.exists():
            entry.touch()
            return entry
        # After a failure the draft stays, because the message points at a log in it.
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        build(draft)
        draft.rename(entry)
    _forget_oldest(cache)
    return entry


def _forget_oldest(cache: Path) -> None:
    with FileLock(cache / "forget.lock"):
        used = {entry: entry.stat().st_mtime for entry in cache.glob("[0-9a-f]" * 32)}
        for entry in sorted(used, key=used.__getitem__)[:-_KEPT_ENTRIES]:
            if used[entry] < time.time() - _IN_USE_SECONDS:
                shutil.rmtree(entry)
