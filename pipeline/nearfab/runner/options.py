"""What a run was asked for. Its folder remembers that, so a bare command continues the run."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from nearfab.core.errors import BadInput
from nearfab.core.settings import Config, require_known
from nearfab.core.settings.section import read_toml
from nearfab.runner.folder import FORMAT, OPTIONS, RunFolder
from nearfab.runner.hashing import digest
from nearfab.runner.overrides import PATH_SETTINGS, Tree, anchored, change, merge, without

log = logging.getLogger(__name__)


class RememberedOptions(BaseModel):
    """The content of run.json."""

    format: int = FORMAT
    version: str = ""
    """The nearfab whose keys the records have."""
    root: str = ""
    """Where the folder was, to find its inputs again if they have moved with it."""
    config: str | None = None
    configured: Tree = {}
    given: Tree = {}
    """From flags and --set. It wins over `configured`."""
    copies: dict[str, str] = {}
    """The folder's own copy of each input file, by the setting that names it."""
    data_stamp: str = ""
    same_data: dict[str, str] = {}
    """Stamps of sources that hold an inherited dataset's images, each with that dataset's stamp."""
    replans: dict[str, dict[str, float]] = {}
    """The logic share and clock that the bitstream stage asked for, by what was being compiled."""
    warnings: list[str] = []
    unjudged: list[str] = []
    """Stages past the last command's, whose gates have new settings."""

    @classmethod
    def as_stored(cls, folder: RunFolder) -> Self:
        return cls(**folder.read(OPTIONS) or {})

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        """With the paths of inputs that have moved along with the folder put right."""
        remembered = cls.as_stored(folder)
        before, remembered.root = remembered.root, str(folder.root)

        def moved(path: str) -> str:
            beside = os.path.normpath(folder.root / os.path.relpath(path, before))
            return beside if Path(path).is_absolute() and Path(beside).exists() else path

        if before not in ("", remembered.root):
            remembered.config = remembered.config and moved(remembered.config)
            for tree in (remembered.configured, remembered.given):
                change(tree, PATH_SETTINGS, moved)
        return remembered

    def update(self, given: Tree, config: Path | None) -> None:
        """Take in a new command."""
        source = self.parse().data.source
        path = config or Path(self.config or "")
        if config or path.is_file():
            base = path.parent.resolve()
            self.config, self.configured = str(base / path.name), anchored(read_toml(path), base)
            require_known(self.configured, str(path))
        if config:
            self.given = without(self.given, self.configured)
        require_known(given, "--set")
        if given.get("data", {}).get("source", source) != source:
            self.given.pop("data", None)  # They described the other dataset.
        self.given = merge(self.given, given)

    @property
    def tree(self) -> Tree:
        return merge(self.configured, self.given)

    def parse(self) -> Config:
        return Config.parse(self.tree, "Settings")

    def file(self, role: str, path: Path, folder: RunFolder) -> Path:
        """`path`, or if it was given earlier and is gone, the folder's copy."""
        if not path.exists() and role in self.copies:
            log.info("%s is gone, so the run's own copy of it is used.", path)
            return folder.private / "inputs" / self.copies[role]
        if not path.is_file():
            raise BadInput(f"There is no file {path}.")
        self.copies[role] = f"{digest(_parts(path))[:16]}/{path.name}"
        return path

    def save(self, folder: RunFolder, files: Mapping[str, Path]) -> None:
        for role, path in files.items():
            copy = folder.private / "inputs" / self.copies[role]
            if not copy.exists():
                staging = folder.staging()
                for part in _parts(path):
                    name = path.name if part == path else part.relative_to(path.parent.resolve())
                    target = staging / name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(part, target)
                copy.parent.parent.mkdir(exist_ok=True)
                shutil.rmtree(copy.parent, ignore_errors=True)
                staging.rename(copy.parent)
        folder.write(OPTIONS, self.model_dump())

    def keep_arrays(self, arrays: Mapping[str, Any], folder: RunFolder) -> Path:
        """Arrays from Python become a file, so that any later command can continue the run."""
        from nearfab.data import save_arrays

        draft = save_arrays(folder.staging() / "arrays.npz", **arrays)
        path = folder.private / "inputs" / digest(draft)[:16] / draft.name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
        return path

    def drop_unused_copies(self, folder: RunFolder) -> None:
        used = {name.split("/")[0] for name in self.copies.values()}
        used.add(Path(self.parse().data.source).parent.name)
        for path in folder.private.glob("inputs/*"):
            if path.name not in used:
                shutil.rmtree(path)


def _parts(path: Path) -> list[Path]:
    if path.suffix.lower() != ".onnx":
        return [path]
    from nearfab.core.onnx.load import model_files

    return model_files(path)
