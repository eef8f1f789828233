"""Calibrates "not sure" once a quantized model has passed its gate, and measures the result."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nearfab.core.atomic import write_atomically
from nearfab.core.files import cache_folder
from nearfab.runner.folder import DATASET, RunFolder
from nearfab.runner.hashing import digest
from nearfab.runner.options import RememberedOptions
from nearfab.runner.record import version
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Stage
from nearfab.stages.unknown import unknown_files, unknown_images

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from nearfab.core.certainty import Certainty
    from nearfab.core.dataset import Dataset, Images

    Logits = Callable[[Images], NDArray[Any]]

log = logging.getLogger(__name__)

_MODEL = "quantized.onnx"
_SECTION = "certainty"
_IMAGES = 3000
_PROBES = 32


def with_calibration(stage: Stage) -> Stage:
    """As part of the gate, so that new `answer` settings do not quantize the model again."""

    def check(run: Run) -> None:
        unknown_files(run)
        stage.check(run)

    def gate(job: Job) -> None:
        # A gate with no settings of its own is not made to be run a second time.
        if stage.gate_settings or not job.figures.get("passed"):
            stage.gate(job)
        _record(job)

    return replace(stage, check=check, gate=gate, gate_also_reads=("answer.keep", "answer.unknown"))


def recorded_rule(folder: RunFolder) -> dict[str, Any] | None:
    record = folder.record("quantize")
    return record.sections.get(_SECTION, {}).get("rule") if record else None


def certainty_of(folder: RunFolder) -> Certainty:
    """A run that has none on record, being older or not yet quantized, is calibrated now."""
    from nearfab.core.certainty import Certainty
    from nearfab.data import LoadedDataset

    if recorded := recorded_rule(folder):
        return Certainty(**recorded)
    model = _MODEL if folder.maker(_MODEL) else "frozen.onnx"
    if not (folder.root / model).is_file():  # All that is left of an older run is its bitstream.
        return Certainty()
    keep = RememberedOptions.of(folder).parse().answer.keep
    key = digest([folder.digest(model), folder.digest(DATASET), keep, version()])
    if not (cached := cache_folder() / "certainty" / f"{key}.json").exists():
        dataset = LoadedDataset.load(folder.root / DATASET)
        rule = _calibrated(dataset, _logits_of(folder.root / model, dataset), keep)
        write_atomically(cached, rule.to_json())
    return Certainty.load(cached)


def _logits_of(model: Path, dataset: Dataset) -> Logits:
    from nearfab.core import reference
    from nearfab.core.onnx import read_onnx

    return partial(reference.logits, read_onnx(model, dataset.shape))


def _calibrated(
    dataset: Dataset, logits_of: Logits, keep: float, unknown: Images | None = None
) -> Certainty:
    from nearfab.core.certainty import Certainty
    from nearfab.core.dataset import Split
    from nearfab.core.thresholds import Scored, calibrate

    if not dataset.classes:
        return Certainty()
    validation, train = (
        Split(_spread(split.images), _spread(split.labels))
        for split in (dataset.validation, dataset.train)
    )
    scored = Scored(validation.images, logits_of(validation.images))
    strangers = None if unknown is None else Scored(_spread(unknown), logits_of(_spread(unknown)))
    return calibrate(scored, validation.labels, train, keep, strangers)


def _spread(values: NDArray[Any]) -> NDArray[Any]:
    """No more than is needed, from all over the array."""
    return values[:: -(-len(values) // _IMAGES)]


def _record(job: Job) -> None:
    from nearfab.core.thresholds import calibration_error

    run, dataset = job.run, job.run.dataset
    job.sections.pop(_SECTION, None)
    if not dataset.classes:
        return
    logits_of, unknown = _logits_of(job.out / _MODEL, dataset), unknown_images(run)
    keep = run.settings.answer.keep
    rule = _calibrated(dataset, logits_of, keep, unknown.learned if unknown else None)

    logits = logits_of(dataset.test.images) if job.test_logits is None else job.test_logits
    answers = rule.answers(dataset.test.images, logits)
    right = answers.classes == dataset.test.labels
    groups = {"right": answers.sure[right], "wrong": answers.sure[~right]}
    strangers = _probes(dataset.shape, run.seed)
    if unknown and len(unknown.held_out):
        strangers["unknown"] = _spread(unknown.held_out)
    groups |= {name: rule.answers(each, logits_of(each)).sure for name, each in strangers.items()}
    job.sections[_SECTION] = {
        "rule": asdict(rule),
        "keep": keep,
        "calibration_error": calibration_error(answers.probabilities, right),
        "sure": {name: {"images": len(v), "sure": int(v.sum())} for name, v in groups.items()},
    }
    fooling = [name for name in ("blank", "noise") if groups[name].any()]
    if fooling and dataset.preparation.is_picture:
        log.warning(
            "Some %s frames get a sure answer, since the data's pictures are very small, or like "
            "them. Put such frames in the folder answer.unknown to have them turned away.",
            " and ".join(fooling),
        )


def _probes(shape: tuple[int, int, int], seed: int) -> dict[str, Images]:
    """Flat frames from black to white, and noise from a sensor's own to the whole range."""
    import numpy as np

    random, size = np.random.default_rng(seed), (_PROBES, *shape)
    levels = np.linspace(0, 255, _PROBES).round().reshape(-1, 1, 1, 1)
    strengths = random.permutation(np.geomspace(2, 128, _PROBES)).reshape(-1, 1, 1, 1)
    noise = random.normal(levels, strengths, size).round().clip(0, 255)
    return {
        "blank": np.broadcast_to(levels, size).astype(np.uint8),
        "noise": noise.astype(np.uint8),
    }
