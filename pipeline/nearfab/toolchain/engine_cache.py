"""Keeps routed engines, so that a new program for the same engine needs no synthesis.

An entry is one zip file, named by the hash of all that the bitstream depends on. It appears whole
or not at all, and its checksums show damage. A cache that cannot be used only costs time.
"""

import hashlib
import json
import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nearfab.core.files import cache_folder

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
_ABOUT = "about.json"


def key_of(files: Iterable[Path], values: object) -> str:
    """From the files' names and contents, and the repr of `values`."""
    digests = [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    return hashlib.sha256(repr((digests, values)).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Stored:
    files: dict[str, bytes]
    about: dict[str, Any]

    def restore(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / Path(name).name).write_bytes(content)


@dataclass(frozen=True)
class Entry:
    path: Path

    def read(self) -> Stored | None:
        """None if it is missing or damaged."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
            listed = json.loads(files.pop(_ABOUT))
        except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.error, zlib.error):
            return None
        if sorted(files) != listed["files"]:
            return None
        with suppress(OSError):
            self.path.touch()
        return Stored(files, listed["about"])

    def store(self, files: Iterable[Path], about: dict[str, Any]) -> None:
        draft = self.path.with_suffix(".draft")
        try:
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for file in files:
                    archive.writestr(file.name, file.read_bytes())
                listed = {"files": sorted(archive.namelist()), "about": about}
                archive.writestr(_ABOUT, json.dumps(listed))
            draft.replace(self.path)
            _forget_oldest(self.path.parent)
        except OSError as error:
            log.debug("The routed engine was not cached: %s", error)
            with suppress(OSError):
                draft.unlink()


@contextmanager
def entry(key: str) -> Iterator[Entry]:
    """One process has an entry at a time, so a second waits for the first one's result."""
    folder = cache_folder() / "engines"
    # Keys share locks, so that lock files do not pile up.
    lock = FileLock(folder / f"{key[:2]}.lock")
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log.info("Waiting for another run, which may be routing the same engine.")
                stack.enter_context(lock)
        yield Entry(folder / f"{key}.zip")


def _forget_oldest(folder: Path) -> None:
    """Drafts count too, since a process that is killed leaves its own behind."""
    found = []
    for path in (*folder.glob("*.zip"), *folder.glob("*.draft")):
        with suppress(FileNotFoundError):
            status = path.stat()
            found.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
