"""One execution of a stage: built aside, measured, judged, and only then published."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from nearfab.core.errors import BadInput, GateFailed, NearfabError
from nearfab.core.progress import task
from nearfab.runner.capture import collected_warnings, output_to
from nearfab.runner.folder import FAILURE, Record, RunFolder
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Stage
from nearfab.runner.usage import Usage

_FULL_DISK_BYTES = 2**20


def execute(stage: Stage, run: Run, record: Record, usage: Usage) -> None:
    folder = run.folder
    out, work = folder.staging(), folder.work(stage.name, record.key)
    job = Job(run, out, work, folder.logs, "", record.figures, record.sections, record.detail)
    folder.logs.mkdir(exist_ok=True)
    try:
        with (
            recording_failure(folder, record, usage),
            (folder.logs / f"{stage.name}.log").open("wb") as log_file,
            output_to(log_file),
            collected_warnings(record.figures),
            usage.measuring(),
            task(stage.name, 0),
        ):
            stage.build(job)
            stage.gate(job)
    except GateFailed:
        folder.reject(stage.name, out)
        raise
    record.figures |= {"passed": True, "summary": job.summary, **usage.figures()}
    folder.publish(record, out, stage.outputs)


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
