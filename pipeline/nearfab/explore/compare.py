"""`nearfab compare`: runs side by side, each tested against the first on the images they share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nearfab import api
from nearfab.core.errors import BadInput
from nearfab.data import LoadedDataset
from nearfab.explore.tasks import planned_firmware
from nearfab.report import figures
from nearfab.runner.folder import DATASET
from nearfab.runner.options import RememberedOptions
from nearfab.runner.request import as_remembered
from nearfab.runner.result import existing
from nearfab.stages.gates import SIGNIFICANCE
from nearfab.terminal import cell


@dataclass(frozen=True)
class Paired:
    """Only the images that one run alone gets right tell two runs apart."""

    images: int
    gained: int
    lost: int

    @property
    def p_value(self) -> float:
        """McNemar's exact test, two-sided."""
        from scipy.stats import binomtest

        differing = self.gained + self.lost
        return float(binomtest(self.gained, differing).pvalue) if differing else 1.0

    @property
    def verdict(self) -> str:
        if self.p_value >= SIGNIFICANCE:
            return "within noise"
        return "better" if self.gained > self.lost else "worse"


class Entry:
    """One of the runs."""

    def __init__(self, out: Path) -> None:
        self.folder, self.report = existing(out), api.report(out).report
        self.settings = self.report["run"]["settings"]
        self.stage = figures.scored_stage(self.report)
        self.scores = self.report["stages"].get(self.stage, {})
        self.firmware, self.basis = self._firmware()

    def _firmware(self) -> tuple[dict[str, Any], str]:
        firmware = self.report.get("firmware", {})
        if rate := figures.core_rate(firmware):
            basis = "routed" if firmware.get("clock_mhz") else "compiled, at the planned clock"
            is_real = self.report.get("device", {}).get("simulated") is False
            basis += ", tested on a board" if is_real else ", simulated"
            return firmware | {"frames_per_second": rate}, basis
        if self.folder.maker("quantized.onnx"):
            with suppress(BadInput):
                run = as_remembered(self.folder, RememberedOptions.of(self.folder))
                if not run.board.hls_only:
                    return planned_firmware(run) | {"board": run.board.name}, "planned"
        return firmware, ""

    def answers(self, by_pixels: bool) -> dict[tuple[object, str], bool]:
        """Whether each test image was classified rightly, by the image and its class."""
        record = self.folder.record(self.stage) if self.stage else None
        if not record or "predictions" not in record.detail:
            return {}
        dataset = LoadedDataset.load(self.folder.root / DATASET)
        test = dataset.test
        names = [image.tobytes() for image in test.images] if by_pixels else dataset.test_names
        rows = zip(names, test.labels.tolist(), record.detail["predictions"], strict=True)
        return {(name, dataset.classes[label]): label == answer for name, label, answer in rows}


def paired(first: Entry, other: Entry) -> Paired:
    """Runs that prepare the same source differently share images by name, though not by pixels."""
    sources = [
        [run.settings.get(f"data.{n}") for n in ("source", "test")] for run in (first, other)
    ]
    before, after = first.answers(by_pixels=True), other.answers(by_pixels=True)
    if not before.keys() & after.keys() and sources[0] == sources[1]:
        before, after = first.answers(by_pixels=False), other.answers(by_pixels=False)
    changes = [after[image] - before[image] for image in before.keys() & after.keys()]
    return Paired(len(changes), changes.count(1), changes.count(-1))


def compare(runs: Sequence[Path]) -> list[list[str]]:
    """The rows of a table: a title, and then a cell for each run. Empty rows are left out."""
    if len(runs) < 2:
        raise BadInput("Name two or more run folders to compare.")
    entries = [Entry(out) for out in runs]
    pairs = [None, *(paired(entries[0], entry) for entry in entries[1:])]
    rows = []

    def row(title: str, shown: Callable[[Entry], object]) -> None:
        rows.append([title, *(str(shown(entry)) for entry in entries)])

    def pair_row(title: str, shown: Callable[[Paired], str]) -> None:
        rows.append([title, *(shown(pair) if pair and pair.images else "" for pair in pairs)])

    def figure(title: str, section: Callable[[Entry], Any], name: str, style: str = ",") -> None:
        row(title, lambda entry: cell(section(entry).get(name), style))

    for name in sorted({name for entry in entries for name in entry.settings}):
        values = [str(entry.settings.get(name, "(default)")) for entry in entries]
        if len(set(values)) > 1:
            rows.append([name, *values])
    row("Gates", _gates)
    row("Model scored", lambda entry: f"after {entry.stage}" if entry.stage else "")
    figure("Validation accuracy", lambda entry: entry.scores, "validation_accuracy", ".2%")
    figure("Test accuracy", lambda entry: entry.scores, "accuracy", ".2%")
    if any(figures.has_uneven_classes(entry.report) for entry in entries):
        figure("Balanced accuracy", lambda entry: entry.scores, "balanced_accuracy", ".2%")
    figure("Test images", lambda entry: entry.scores, "images")
    rows.append(["Shared with the first", *(f"{pair.images:,}" if pair else "" for pair in pairs)])
    pair_row("Gained, lost", lambda pair: f"{pair.gained:,}, {pair.lost:,}")
    pair_row(
        "Difference", lambda pair: f"{100 * (pair.gained - pair.lost) / pair.images:+.2f} points"
    )
    pair_row("Paired test", lambda pair: f"{pair.verdict} (p = {pair.p_value:.2g})")
    for name, title in {"weights": "Weights", "macs": "MACs", "weight_bytes": "Bytes"}.items():
        figure(title, lambda entry: entry.report.get("network", {}), name)
    figure("Board", lambda entry: entry.firmware, "board", "")
    figure("Style", lambda entry: entry.firmware, "style", "")
    for name, title in {"frames_per_second": "Frames/s", "latency_ms": "Latency, ms"}.items():
        amounts = (entry.firmware.get(name) for entry in entries)
        rows.append([title, *(figures.significant(each) if each else "" for each in amounts)])
    for name, title in {"luts": "LUTs", "dsps": "DSPs", "brams": "Block RAMs"}.items():
        figure(title, lambda entry: entry.firmware, name)
    row("Hardware figures", lambda entry: entry.basis)
    return [row for row in rows if any(row[1:])]


def _gates(entry: Entry) -> str:
    stages = entry.report["stages"]
    if failed := [name for name, stage in stages.items() if not stage["passed"]]:
        return f"{failed[0]} FAILED"
    return f"passed to {list(stages)[-1]}" if stages else ""
