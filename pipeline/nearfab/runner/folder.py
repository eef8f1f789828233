"""The run folder on disk: whose files are whose, and how they change without ever being torn.

docs/run-folder.md has the layout. Folders outlive versions of nearfab, so every version reads all
earlier formats; tests/runner/stored/ holds one of each.
"""

import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nearfab.core.atomic import write_atomically
from nearfab.core.errors import BadInput, GateFailed
from nearfab.runner.hashing import digest, file_digest, stamp
from nearfab.runner.record import PRIVATE, Record

log = logging.getLogger(__name__)

FORMAT = 1
DATASET = f"{PRIVATE}/dataset"
OPTIONS, FAILURE, _MOVES = "run.json", "failure.json", "moves.json"
EARLIER_RESULTS = 2
"""How many superseded results each stage keeps, so that going back to one costs nothing.

What another version made is kept besides, for good.
"""


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.private = self.root / PRIVATE
        self.logs = self.private / "logs"

    @contextmanager
    def locked(self, marker: str = OPTIONS) -> Iterator[None]:
        """Take the folder for writing, and finish whatever a killed run left half done.

        A new folder that gets no private file `marker` is removed again.
        """
        from filelock import FileLock, Timeout

        if self.root.exists() and not self.root.is_dir():
            raise BadInput(f"{self.root} is a file; --out needs a folder.")
        created = [path for path in (self.private, *self.private.parents) if not path.exists()]
        self.private.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.private / "lock").acquire(blocking=False)
        except Timeout:
            raise BadInput(
                f"Another nearfab is at work in {self.root}. Wait for it, or choose another --out."
            ) from None
        with lock:
            self.read(OPTIONS)
            self._finish_moves()
            shutil.rmtree(self.private / "staging", ignore_errors=True)
            try:
                yield
            finally:
                if not (self.private / _MOVES).exists():
                    shutil.rmtree(self.private / "staging", ignore_errors=True)
                if created and not (self.private / marker).exists():
                    shutil.rmtree(self.private, ignore_errors=True)
                    for path in created[1:]:
                        with suppress(OSError):
                            path.rmdir()

    def read(self, name: str) -> Any:
        """One of the private JSON files; None if it is not there."""
        path = self.private / name
        try:
            value = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise BadInput(f"{path} is damaged ({error}). Choose another --out.") from None
        if name == OPTIONS and value["format"] > FORMAT:
            raise BadInput(
                f"{self.root} has format {value['format']}, and this nearfab reads up to format "
                f"{FORMAT}. Upgrade nearfab."
            )
        return value

    def write(self, name: str, value: object) -> None:
        write_atomically(self.private / name, _json(value))

    def record(self, stage: str) -> Record | None:
        values = self.read(f"stages/{stage}.json")
        return Record(**values) if values else None

    def save(self, record: Record) -> None:
        write_atomically(self._record_path(record.stage), _json(dict(record)))

    def records(self) -> list[Record]:
        names = sorted(path.stem for path in self.private.glob("stages/*.json"))
        return [record for name in names if (record := self.record(name))]

    def maker(self, output: str) -> Record | None:
        return next((record for record in self.records() if output in record.outputs), None)

    def digest(self, output: str) -> str:
        """Stands for an output's content as its stage checked it."""
        return digest(
            {
                name: content
                for record in self.records()
                for name, (content, _) in record.files.items()
                if name == output or name.startswith(f"{output}/")
            }
        )

    def is_whole(self, record: Record) -> bool:
        return all((self.root / name).is_file() for name in record.files)

    def changed(self, record: Record) -> list[str]:
        """The files that are no longer as their stage left them."""
        return [
            name
            for name, (content, stamped) in record.files.items()
            if (path := self.root / name).is_file()
            and stamp(path.stat()) != stamped
            and file_digest(path) != content
        ]

    def require_unchanged(self, record: Record) -> None:
        """Gates check samples, so an altered file could pass one again; its digest cannot."""
        if changed := self.changed(record):
            raise GateFailed(
                f"{self.root / changed[0]} has changed since it was checked, so the results no "
                "longer hold for it. Delete it, and it will be made again."
            )

    def staging(self) -> Path:
        """A new name each time, since a killed run's tools may still be writing to the last."""
        (self.private / "staging").mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.private / "staging"))

    def work(self, stage: str, key: str) -> Path:
        """The stage's scratch folder, emptied if it was last used for other inputs."""
        path = self.private / "work" / stage / key[:16]
        if not path.exists():
            self.clear_work(stage)
            path.mkdir(parents=True)
        return path

    def clear_work(self, stage: str) -> None:
        shutil.rmtree(self.private / "work" / stage, ignore_errors=True)

    def publish(self, record: Record, staging: Path, outputs: Iterable[str]) -> None:
        _seal(record, staging, outputs)
        self._bring_in(record, staging)
        shutil.rmtree(staging, ignore_errors=True)
        self.clear_work(record.stage)
        shelves = sorted(self.private.glob(f"earlier/{record.stage}/*"), key=os.path.getmtime)
        own = [path for path in shelves if not ((r := _record_in(path)) and r.is_inherited)]
        for path in own[:-EARLIER_RESULTS]:
            shutil.rmtree(path)

    def reject(self, record: Record, staging: Path, reusable: Iterable[str]) -> None:
        """Keep what failed its gate where it can be looked at, but not used by mistake."""
        if reusable:
            _seal(record, staging, reusable)
        path = self.private / "rejected" / record.stage
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(exist_ok=True)
        staging.rename(path)

    def take_rejected(self, wanted: Record, staging: Path) -> Record | None:
        """Moves in the outputs that were built as `wanted` would be, but failed another gate."""
        path = self.private / "rejected" / wanted.stage
        record, rejected = _record_in(path), RunFolder(path)
        if not record or record.gate_key == wanted.gate_key:
            return None
        is_alike = (record.key, record.made_with) == (wanted.key, wanted.made_with)
        if not is_alike or not rejected.is_whole(record) or rejected.changed(record):
            return None
        path.replace(staging)
        return record

    def disown(self, record: Record) -> None:
        """Forget the stage. Its files stay, as the user's."""
        self._record_path(record.stage).unlink()

    def shelve(self, record: Record) -> None:
        """Take a stale result out of the folder. What the user touched is kept for good."""
        outputs = [name for name in record.outputs if (self.root / name).exists()]
        found = {
            p.relative_to(self.root).as_posix() for p in _files(self.root / n for n in outputs)
        }
        if self.changed(record) or found - set(record.files):
            shelf = self.private / "edited" / f"{record.stage}-{time.time_ns()}"
            log.warning("%s was out of date and held your changes; see %s.", outputs[0], shelf)
        else:
            shelf = self._shelf(record)
            shutil.rmtree(shelf, ignore_errors=True)
        moves = [(self._record_path(record.stage), shelf / "record.json")]
        self._move(moves + [(self.root / name, shelf / name) for name in outputs])

    def restore(self, stage: str, key: str, like: Record | None = None) -> bool:
        """Bring back a shelved result, if there is a whole one for this key.

        This version's comes first, unless `like` asks for another's.
        """
        shelves = self.private.glob(f"earlier/{stage}/{key[:16]}*")
        for shelf in [self._shelf(like)] if like else sorted(shelves):
            if not (record := _record_in(shelf)):
                continue
            whole = all((shelf / name).is_file() for name in record.files)
            if whole:
                self._bring_in(record, shelf)
            shutil.rmtree(shelf)
            return whole
        return False

    def _shelf(self, record: Record) -> Path:
        # A rebuilt result has the same key as the one that it replaced.
        maker = f"-{digest(record.made_by)[:8]}" * record.is_inherited
        return self.private / "earlier" / record.stage / (record.key[:16] + maker)

    def _record_path(self, stage: str) -> Path:
        return self.private / "stages" / f"{stage}.json"

    def require_free(self, outputs: Iterable[str]) -> None:
        for name in outputs:
            if os.path.lexists(self.root / name):
                raise BadInput(
                    f"{self.root / name} is in the way, and this run did not make it. "
                    "Move it, or choose another --out."
                )

    def _bring_in(self, record: Record, source: Path) -> None:
        self.require_free(record.outputs)
        moves = [(source / name, self.root / name) for name in record.outputs]
        self._move([*moves, (source / "record.json", self._record_path(record.stage))])

    def _move(self, moves: list[tuple[Path, Path]]) -> None:
        """Several renames as one: once the list is on disk, this run or the next finishes it."""
        self._finish_moves()
        for _, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
        self.write(_MOVES, [[str(p.relative_to(self.root)) for p in m] for m in moves])
        self._finish_moves()

    def _finish_moves(self) -> None:
        for move in self.read(_MOVES) or ():
            source, target = (self.root / name for name in move)
            # A run folder may come from someone else, and must not reach outside itself.
            inside = all(p.resolve().is_relative_to(self.root) for p in (source, target))
            if inside and source.exists() and not target.exists():
                source.rename(target)
        (self.private / _MOVES).unlink(missing_ok=True)


def _seal(record: Record, staging: Path, outputs: Iterable[str]) -> None:
    for path in _files(staging / output for output in outputs):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        name = path.relative_to(staging).as_posix()
        record.files[name] = file_digest(path), stamp(path.stat())
    write_atomically(staging / "record.json", _json(dict(record)))


def _record_in(shelf: Path) -> Record | None:
    path = shelf / "record.json"
    return Record(**json.loads(path.read_bytes())) if path.exists() else None


def _files(paths: Iterable[Path]) -> list[Path]:
    return [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def _json(value: object) -> str:
    return json.dumps(value, default=lambda array: array.tolist()) + "\n"
