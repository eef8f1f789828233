"""A sweep's folder. Whatever has finished is written at once, so a killed sweep resumes."""

import json
import shutil
from pathlib import Path
from typing import Any

from nearfab.explore.tasks import Files, Outcome, read_files, write_run
from nearfab.runner.folder import DATASET, OPTIONS, PRIVATE, RunFolder
from nearfab.runner.options import RememberedOptions
from nearfab.runner.overrides import Tree, merge
from nearfab.runner.record import version
from nearfab.runner.run import ARCHITECTURE

SWEEP = "sweep.json"
_OPTIONS = f"{PRIVATE}/{OPTIONS}"


class Store:
    def __init__(self, root: Path) -> None:
        self.folder = RunFolder(root)
        self.base = RunFolder(self.folder.private / "base")
        """A run of the data alone. It remembers the sweep's options, and trials start from it."""

    @property
    def dataset(self) -> Path:
        return self.base.root / DATASET

    def recall(self, key: str) -> Any:
        return self.folder.read(f"results/{key}.json")

    def remember(self, key: str, value: object) -> None:
        self.folder.write(f"results/{key}.json", value)

    def base_files(self) -> Files:
        """As few as make a run: no logs, no earlier results, and no copy of the data's source."""
        copies = RememberedOptions.of(self.base).copies.values()
        inputs = [self.base.private / "inputs" / copy for copy in copies]
        paths = [self.base.private / OPTIONS, *self.base.private.glob("stages/*.json"), *inputs]
        return {path.relative_to(self.base.root).as_posix(): path.read_bytes() for path in paths}

    def keep(self, path: Path, key: str, outcome: Outcome) -> None:
        """The run folder appears whole. One that is there already may hold the user's work."""
        self.remember(key, outcome.figures)
        if path.exists():
            return
        draft = self.folder.staging() / path.name
        options = json.loads(outcome.files[_OPTIONS]) | {"root": str(path)}
        write_run(draft, outcome.files | {_OPTIONS: json.dumps(options).encode()}, self.dataset)
        path.parent.mkdir(exist_ok=True)
        draft.rename(path)
        shutil.rmtree(draft.parent)


def with_recipe(files: Files, recipe: str) -> Files:
    """The trial's own architecture.toml, which its later commands train from and never replace."""
    return files | {ARCHITECTURE: recipe.encode()}


def with_settings(files: Files, settings: Tree) -> Files:
    options = json.loads(files[_OPTIONS])
    options["given"] = merge(options["given"], settings)
    return files | {_OPTIONS: json.dumps(options).encode()}


def with_results(files: Files, trained: Path) -> Files:
    """The results of the run `trained`, under the options and inputs in `files`."""
    return read_files(trained) | files


def identity(files: Files, ignoring: tuple[str, ...] = ()) -> list[object]:
    """What results follow from, apart from the dataset. Paths and stamps are not part of it."""
    remembered = RememberedOptions(**json.loads(files[_OPTIONS]))
    settings = remembered.tree | {"board": remembered.copies.get("board", remembered.tree["board"])}
    for name in ("data", "device", *ignoring):
        settings.pop(name, None)
    return [version(), settings, files.get(ARCHITECTURE, b"").decode()]
