"""What a stage is. Each stages/<name>.py defines one, as STAGE.

Heavy libraries are imported inside `build`, `gate` and `check`, never by the module or `depends`:
a run with nothing to do imports every stage and calls every `depends`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import GateFailed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from nearfab.runner.folder import RunFolder
    from nearfab.runner.record import Record
    from nearfab.runner.run import Run


@dataclass
class Job:
    """One execution of a stage. What it has recorded reaches the report even if it then fails."""

    run: Run
    out: Path
    """An empty folder to write the outputs in. They enter the run folder once the gate passes."""
    work: Path
    """Scratch space and checkpoints. It outlives a kill or a failure, for the same inputs only."""
    logs: Path
    """The folder for tools' logs. Anything printed, by any library, is already sent there."""
    summary: str = ""
    """A few words for the terminal and the page, beside the accuracy: "21,840 weights"."""
    figures: dict[str, Any] = field(default_factory=dict)
    """The stage's entry in report.json. The runner adds the verdict, the times and the memory."""
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Entries for report.json's "network", "firmware" or "device". Later stages' entries win."""
    detail: dict[str, Any] = field(default_factory=dict)
    """What only report.html shows. Like the rest, it is JSON, and may hold NumPy values."""
    test_logits: NDArray[Any] | None = None
    """Those of the whole test split, once they have been scored. They are not recorded."""

    def score(self, logits: NDArray[Any], indices: NDArray[np.intp] | None = None) -> None:
        """Record the accuracy of logits for the whole test split, or for `indices` of it."""
        from nearfab.core import metrics

        labels = self.run.dataset.test.labels
        labels = labels if indices is None else labels[indices]
        self.figures["images"] = len(labels)
        if not self.run.dataset.classes:
            return
        self.figures["accuracy"] = metrics.accuracy(logits, labels)
        if indices is None:
            self.test_logits = logits
            self.figures["balanced_accuracy"] = metrics.balanced_accuracy(logits, labels)
            self.figures["uneven_classes"] = metrics.uneven(labels)
            self.detail["predictions"] = logits.argmax(axis=1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    name: str
    outputs: tuple[str, ...]
    """The files and folders that `build` may write in `job.out`."""
    depends: Callable[[Run], object]
    """Everything that the result follows from; the stage is stale when any of it changes.

    JSON values, Sections and `run.digest(...)`s, nested freely. A Path counts by its content.
    """
    build: Callable[[Job], None]
    gate: Callable[[Job], None]
    """Judges the files in `job.out`, as read back from disk, and raises GateFailed.

    The message holds the figures and what to try; the runner puts the stage's name before it.
    """
    check: Callable[[Run], None] = lambda run: None
    """Raises BadInput, before any stage runs, if this one is sure to fail.

    That refuses a command which asks for this stage, and is a warning for one that stops earlier.
    No stage's outputs exist yet.
    """
    tools: tuple[str, ...] | Callable[[], tuple[str, ...]] = ()
    """The Python distributions that make the result, besides nearfab. --rebuild heeds them."""
    gate_settings: tuple[str, ...] = ()
    """Settings that `gate` reads and no stage's `build` does. Changing one reruns the gate alone.

    Every `depends` sees them at their defaults. That gate gets the outputs and what the job
    recorded, but an empty `job.work`.
    """
    gate_also_reads: tuple[str, ...] = ()
    """The same, for settings that an earlier stage may build from. Its `depends` sees them."""
    prepares: bool = False
    """Whether it only takes in the user's input, and so has no verdict in the report."""
    plans: bool = False
    """Whether a later stage's Replan starts again from here."""
    observes: Callable[[Run], str | None] = lambda run: None
    """The output that this run tries on real hardware, if any. Then the stage always runs."""
    deploys: tuple[str, ...] = ()
    """The outputs that it takes to put this stage's result on a board, its own first."""


@dataclass(frozen=True)
class Pipeline:
    """All that the runner knows of the stages."""

    names: tuple[str, ...]
    """In order. Those that only prepare are not among them."""
    stages_of: Callable[[Run], list[Stage]]
    """Those that a run can go through. The first one stores the dataset."""
    last_of: Callable[[Run, str | None], str]
    """Where a command stops, given the stage that it names, if any."""
    known_faults: Callable[[RunFolder, Record], list[str]]
    """What is wrong or unsafe in a result that an earlier version made."""

    def position(self, name: str) -> int:
        """Those that only prepare come before all others."""
        return self.names.index(name) if name in self.names else -1

    def in_order(self, records: Iterable[Record]) -> list[Record]:
        return sorted(records, key=lambda record: self.position(record.stage))


class Replan(GateFailed):
    """The design missed, but may not if it is compiled for less of the chip or a slower clock."""

    def __init__(
        self, message: str, logic_share: float | None = None, clock_mhz: float | None = None
    ) -> None:
        super().__init__(message)
        changes = {"logic_share": logic_share, "clock_mhz": clock_mhz}
        self.changes = {name: float(value) for name, value in changes.items() if value}
