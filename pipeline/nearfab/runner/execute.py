"""One execution of a stage: built aside, measured, judged, and only then published."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nearfab.core.errors import BadInput, GateFailed, NearfabError
from nearfab.core.progress import task
from nearfab.runner.capture import collected_warnings, output_to
from nearfab.runner.deployed import keep_observation
from nearfab.runner.folder import FAILURE, RunFolder
from nearfab.runner.record import Record
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Stage
from nearfab.runner.usage import Usage

_FULL_DISK_BYTES = 2**20


def execute(stage: Stage, run: Run, record: Record, usage: Usage) -> None:
    """Builds the stage, unless only its gate has changed since it failed that gate."""
    folder, out = run.folder, run.folder.staging()
    rejected = folder.take_rejected(record, out)
    if rejected:
        record.sections, record.detail = rejected.sections, rejected.detail
        record.figures = {k: v for k, v in rejected.figures.items() if k != "message"}
        usage.add(record.figures)
    job = _job(run, out, folder.work(stage.name, record.key), record)
    is_built = False
    try:
        with _supervised(stage, folder, record, usage):
            if not rejected:
                stage.build(job)
            is_built = True
            stage.gate(job)
    except GateFailed:
        if record.observed:
            keep_observation(folder, record)
        record.figures["summary"] = job.summary
        folder.reject(record, out, stage.outputs if is_built and stage.gate_settings else ())
        raise
    record.figures |= {"passed": True, "summary": job.summary, **usage.figures()}
    if record.observed:
        keep_observation(folder, record)
    else:
        folder.publish(record, out, stage.outputs)


def judge_again(stage: Stage, run: Run, record: Record, gate_key: str) -> Record:
    """Runs the gate alone, on a copy of the outputs. They stay in place whatever it finds."""
    folder, record = run.folder, record.model_copy(update={"gate_key": gate_key}, deep=True)
    job = _job(run, folder.staging(), folder.staging(), record)
    for name in record.files:
        (job.out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run.path(name), job.out / name)
    with _supervised(stage, folder, record, Usage(), f"{stage.name}-gate"):
        stage.gate(job)
    record.figures["summary"] = job.summary
    folder.save(record)
    return record


def _job(run: Run, out: Path, work: Path, record: Record) -> Job:
    recorded = record.figures, record.sections, record.detail
    return Job(run, out, work, run.folder.logs, record.figures.get("summary", ""), *recorded)


@contextmanager
def _supervised(
    stage: Stage, folder: RunFolder, record: Record, usage: Usage, log_name: str = ""
) -> Iterator[None]:
    folder.logs.mkdir(exist_ok=True)
    with (
        recording_failure(folder, record, usage),
        (folder.logs / f"{log_name or stage.name}.log").open("wb") as log_file,
        output_to(log_file),
        collected_warnings(record.figures),
        usage.measuring(),
        task(stage.name, 0),
    ):
        yield


@contextmanager
def recording_failure(folder: RunFolder, record: Record, usage: Usage) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _was_interrupted(error):
            raise KeyboardInterrupt from error
        # Libraries and tools each have their own way of saying that the disk is full.
        is_full = shutil.disk_usage(folder.root).free < _FULL_DISK_BYTES
        if is_full and not isinstance(error, GateFailed | BadInput):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        known = isinstance(error, NearfabError | OSError)
        message = str(error) if known else f"A fault in nearfab: {error!r}"
        record.figures |= {"passed": False, "message": message, **usage.figures()}
        folder.write(FAILURE, dict(record))
        if isinstance(error, NearfabError) and not isinstance(error, BadInput):
            error.args = (f"{record.stage} failed. {error}",)
        raise


def _was_interrupted(error: BaseException | None) -> bool:
    """Ctrl-C during an import, or in a callback from C, comes out wrapped in another error."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None
