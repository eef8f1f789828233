"""What a worker does. Each task gets a run folder's files, and gives back values or files.

No task reads the user's disk, so workers need none in common.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nearfab.core.errors import DoesNotFit, NearfabError
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.explore.choice import Proposal
from nearfab.nn import keras_backend
from nearfab.report.result import Result
from nearfab.runner.capture import output_to
from nearfab.runner.folder import DATASET, RunFolder
from nearfab.runner.options import RememberedOptions
from nearfab.runner.request import as_remembered
from nearfab.runner.run import Run
from nearfab.runner.runner import continue_until
from nearfab.stages.pipeline import PIPELINE
from nearfab.terminal import watching

Files = dict[str, bytes]
"""A folder's files by their paths in it. A run's leave out its dataset."""

_FASTER = (3, 12)
"""The estimator is asked again for these multiples of its fastest candidate's rate."""
_PROBE_SHARE = 1 / 5
_USUAL_BITS = 5, 6
"""What quantize tends to choose for weights and activations."""
_NARROW_BITS = {(4, 4): 1.04, (3, 4): 1.08, (2, 4): 1.2, (2, 3): 1.3}
"""Fixed widths, with a guess at the factor by which each multiplies the errors."""
_NARROW_SETTINGS = {"method": "training", "max_loss": 100}
"""Narrow widths are meant to cost accuracy, and the front shows whether they are worth it."""
_WORTHWHILE = 1.15
"""How much faster narrower widths must be."""


@dataclass(frozen=True)
class Outcome:
    files: Files
    figures: dict[str, Any]
    """With a "message", if a stage failed."""


def read_files(folder: Path, without: str = DATASET) -> Files:
    paths = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        name.as_posix(): path.read_bytes()
        for name, path in paths.items()
        if not name.is_relative_to(without)
    }


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def write_run(folder: Path, files: Files, dataset: Path) -> None:
    """Runs on one disk share their dataset's bytes, where it has hard links."""
    write_files(folder, files)
    (folder / DATASET).mkdir(parents=True)
    for path in dataset.iterdir():
        try:
            os.link(path, folder / DATASET / path.name)
        except OSError:
            shutil.copyfile(path, folder / DATASET / path.name)


@contextmanager
def _opened(dataset: Path, files: Files, name: str = "run") -> Iterator[Run]:
    with (
        tempfile.TemporaryDirectory(dir=dataset.parent) as scratch,
        tempfile.TemporaryFile() as noise,
        output_to(noise),
        watching(quiet=True),
        keras_backend(),
    ):
        folder = RunFolder(Path(scratch, name))
        write_run(folder.root, files, dataset)
        yield as_remembered(folder, RememberedOptions.as_stored(folder))


def propose(dataset: Path, files: Files) -> list[dict[str, Any]]:
    """The estimator's candidates for the run's board, its choice first, and then faster ones."""
    from nearfab.estimate import estimate

    with _opened(dataset, files) as run:
        asked = run.settings.estimate
        first = estimate(run.dataset, run.board.chip, asked, run.seed)
        candidates = [first.chosen, *first.candidates]
        fastest = max(each.plan.frames_per_second for each in candidates if each.plan)
        with suppress(DoesNotFit):
            for factor in _FASTER if asked.strategy != "paper" else ():
                rate = {"frames_per_second": factor * fastest, "candidate": 1}
                faster = asked.model_copy(update=rate)
                candidates += estimate(run.dataset, run.board.chip, faster, run.seed).candidates
        proposals, path = [], run.path("proposal.toml")
        for each in candidates:
            assert each.plan
            each.recipe.save(path)
            text = path.read_text(encoding="utf-8")
            proposals.append(vars(Proposal(text, each.network.macs, each.plan.frames_per_second)))
        return proposals


def probe(dataset: Path, files: Files) -> float:
    """The validation accuracy that a short training reaches."""
    with _opened(dataset, files) as run:
        from nearfab.nn.schedule import with_defaults
        from nearfab.nn.train import train

        method = with_defaults(run.settings.train.over(run.recipe.train), run.dataset.train)
        assert method.epochs
        short = method.model_copy(update={"epochs": max(round(method.epochs * _PROBE_SHARE), 1)})
        trained = train(run.recipe, run.dataset, short, run.seed)
        return trained.history[trained.kept_epoch - 1].validation_accuracy


def forecast(dataset: Path, files: Files) -> list[dict[str, Any]]:
    """The ways to build the run's network for its board. Settings that the user gave stay."""
    from nearfab.accelerator.planner import find_plan
    from nearfab.accelerator.sketch import sketch

    with _opened(dataset, files) as run:
        network = run.recipe.network(run.dataset.shape, len(run.dataset.classes))
        asked, firmware = run.settings.quantize, run.settings.firmware
        usual = asked.weight_bits or _USUAL_BITS[0], asked.activation_bits or _USUAL_BITS[1]
        variants: list[dict[str, Any]] = []

        def add(
            name: str, settings: Any, bits: tuple[int, int], errors: float, least: float
        ) -> str:
            goal = FirmwareSettings(**dict(firmware) | settings.get("firmware", {}))
            with suppress(DoesNotFit):
                plan = find_plan(sketch(network, *bits), run.board.chip, goal)
                if plan.frames_per_second >= least:
                    rate = plan.frames_per_second
                    variants.append(
                        {"name": name, "settings": settings, "rate": rate, "errors": errors}
                    )
                    return plan.style
            return ""

        style = add("", {}, usual, 1, 0)
        if not asked.weight_bits and not asked.activation_bits:
            unset = {k: v for k, v in _NARROW_SETTINGS.items() if k not in asked.model_fields_set}
            for bits, errors in _NARROW_BITS.items():
                widths = {"weight_bits": bits[0], "activation_bits": bits[1]}
                least = _WORTHWHILE * max((each["rate"] for each in variants), default=0)
                add("w{}a{}".format(*bits), {"quantize": widths | unset}, bits, errors, least)
        if style and firmware.style == "auto":
            other = "shared" if style == "streaming" else "streaming"
            add(other, {"firmware": {"style": other}}, usual, 1, 0)
        return variants


def advance(dataset: Path, files: Files, name: str, last: str) -> Outcome:
    """Takes the run on to the stage `last`."""
    with _opened(dataset, files, name) as run:
        try:
            figures = _figures(run, continue_until(PIPELINE, last, run.folder.root))
        except NearfabError as error:
            figures = {"message": str(error).replace(str(run.folder.root), name)}
        return Outcome(read_files(run.folder.root), figures)


def _figures(run: Run, result: Result) -> dict[str, Any]:
    if not (quantized := result.report["stages"].get("quantize")):
        return {}
    return {
        **{name: quantized[name] for name in ("validation_accuracy", "accuracy", "weight_bits")},
        **result.report["network"],
        **planned_firmware(run),
    }


def planned_firmware(run: Run) -> dict[str, Any]:
    """What compile would make of the quantized model, in report.json's terms."""
    from nearfab.accelerator.planner import find_plan
    from nearfab.core.onnx import read_onnx

    network = read_onnx(run.path("quantized.onnx"), run.dataset.shape)
    plan = find_plan(network, run.board.chip, run.settings.firmware)
    names = ("frames_per_second", "style", "luts", "dsps", "brams")
    figures = {name: getattr(plan, name) for name in names}
    return figures | {"latency_ms": plan.latency_cycles / run.board.chip.clock_mhz / 1e3}
