"""What every stage may know about the run that it is part of."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nearfab.core.settings import Settings
from nearfab.runner.folder import DATASET, RunFolder
from nearfab.runner.record import Record

if TYPE_CHECKING:
    from nearfab.core.board import Board
    from nearfab.core.recipe import Recipe
    from nearfab.data import LoadedDataset

ModelKind = Literal["estimate", "recipe", "keras", "onnx", "qonnx", "tflite"]
Level = Literal["rtl", "bitstream"]
ARCHITECTURE = "architecture.toml"


@dataclass
class Run:
    folder: RunFolder
    settings: Settings
    seed: int
    board: Board
    model_kind: ModelKind = "estimate"
    """Recipes enter the pipeline at train, float models at freeze, and QONNX at compile."""
    model_file: Path | None = None
    """The recipe or trained model that the user gave."""
    model_stamp: str = ""
    data_stamp: str = ""
    port: str | None = None
    """The serial port of a real board. None is a simulated one."""
    level: Level = "rtl"

    @cached_property
    def dataset(self) -> LoadedDataset:
        from nearfab.data import LoadedDataset

        return LoadedDataset.load(self.path(DATASET))

    @property
    def recipe(self) -> Recipe:
        """The recipe to train: the user's, or else the estimated one."""
        from nearfab.core.recipe import load_recipe

        return load_recipe(self.model_file or self.path(ARCHITECTURE))

    @property
    def is_imported(self) -> bool:
        return self.model_kind not in ("estimate", "recipe")

    @property
    def architecture_is_users(self) -> bool:
        """Whether the folder has an architecture.toml that the user wrote, edited or named."""
        path, maker = self.path(ARCHITECTURE), self.folder.maker(ARCHITECTURE)
        named = self.model_file and self.model_file.resolve() == path.resolve()
        return path.exists() and bool(named or not maker or self.folder.changed(maker))

    def path(self, output: str) -> Path:
        """Where an earlier stage's output is: `run.path("frozen.onnx")`. Only read it."""
        return self.folder.root / output

    def digest(self, output: str) -> str:
        """For `depends`: stands for the content of an output, of "dataset" or of "model"."""
        if output == "model":
            return self.model_stamp
        if output == "dataset" and (data := self.folder.maker(DATASET)):
            return data.detail["digest"]
        return self.folder.digest(output)

    def record(self, stage: str) -> Record | None:
        """An earlier stage's `figures`, `sections` and `detail`; None if it did not run."""
        return self.folder.record(stage)
