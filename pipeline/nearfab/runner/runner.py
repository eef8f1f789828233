"""Runs the stages that are missing or stale, and keeps the folder true to what was asked."""

import logging
import tempfile
from collections import defaultdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

from nearfab.core.errors import BadInput, DoesNotFit, GateFailed
from nearfab.report.result import PAGE, REPORT, Result
from nearfab.runner.capture import output_to
from nearfab.runner.execute import execute, recording_failure
from nearfab.runner.folder import DATASET, FAILURE, OPTIONS, Record, RunFolder
from nearfab.runner.hashing import digest
from nearfab.runner.request import Data, Options, Request, resolve
from nearfab.runner.result import verdict, write_report
from nearfab.runner.run import ARCHITECTURE
from nearfab.runner.stage import Pipeline, Replan, Stage
from nearfab.runner.usage import Usage

log = logging.getLogger(__name__)

MAX_REPLANS = 3
_version = cache(version)


def run_until(
    pipeline: Pipeline, last: str | None, out: Path, data: Data, options: Options
) -> Result:
    """Bring every stage up to `last` up to date. None is as far as the board goes."""
    folder = RunFolder(out)
    with folder.locked(), tempfile.TemporaryFile() as noise, output_to(noise):
        runner = Runner(pipeline, resolve(folder, data, options), last)
        runner.check()
        return runner.execute()


class Runner:
    def __init__(self, pipeline: Pipeline, request: Request, last: str | None) -> None:
        self.request, self.run, self.remembered = request, request.run, request.remembered
        self.folder, self.settings, self.board = self.run.folder, self.run.settings, self.run.board
        self.pipeline, self.stages = pipeline, pipeline.stages_of(self.run)
        end = pipeline.position(pipeline.last_of(self.run, last))
        self.wanted = [stage for stage in self.stages if pipeline.position(stage.name) <= end]
        self.planner = next(stage for stage in self.stages if stage.plans)
        self.usage: dict[str, Usage] = defaultdict(Usage)
        self.built: set[str] = set()

    def key(self, stage: Stage) -> str:
        self._set_up(stage)
        # The stored dataset outlasts an upgrade, since its source may be long gone.
        tools = [_version(t) for t in ("nearfab", *stage.tools) if not stage.prepares]
        return digest([stage.name, tools, stage.depends(self.run)])

    def _set_up(self, stage: Stage) -> None:
        """From the planner on, a re-plan's changes stand in for the user's settings and board."""
        self.run.settings, self.run.board = self.settings, self.board
        if self.stages.index(stage) < self.stages.index(self.planner):
            return
        changes = self._replanned()
        if share := changes.get("logic_share"):
            firmware = self.settings.firmware.model_copy(update={"logic_share": share})
            self.run.settings = self.settings.model_copy(update={"firmware": firmware})
        if clock := changes.get("clock_mhz"):
            chip = self.board.chip.model_copy(update={"clock_mhz": clock})
            self.run.board = self.board.model_copy(update={"chip": chip})

    def _replanned(self) -> dict[str, float]:
        return self.remembered.replans.get(self._plan_key(), {})

    def _plan_key(self) -> str:
        return digest([self.run.digest("quantized.onnx"), self.board, self.settings.firmware])

    def is_current(self, stage: Stage) -> bool:
        record = self.folder.record(stage.name)
        if stage.observes(self.run) and stage.name not in self.built:
            return False  # Nothing on disk says what is on the board now.
        return bool(record and self.folder.is_whole(record) and record.key == self.key(stage))

    def check(self) -> None:
        """Refuse now, with the folder as it was, whatever is known to fail later."""
        self._check_names()
        first = next((stage for stage in self.wanted if not self.is_current(stage)), None)
        if first is None:
            return
        self._set_up(self.stages[0])
        self.remembered.warnings = []
        for stage in self.stages[self.stages.index(first) :]:
            try:
                with self.usage[stage.name].measuring():
                    stage.check(self.run)
            except BadInput as error:
                if stage in self.wanted:
                    raise
                self.remembered.warnings = [f"This run cannot go on to {stage.name}. {error}"]
                log.warning(self.remembered.warnings[0])
                break

    def _check_names(self) -> None:
        """No output may land on a file that is the user's, or that is this run's input."""
        ours = {output for record in self.folder.records() for output in record.outputs}
        names = [output for stage in self.wanted for output in stage.outputs if output not in ours]
        is_new = not self.folder.read(OPTIONS)
        self.folder.require_free(names + [REPORT, PAGE] * is_new)
        made = {output for stage in self.stages for output in stage.outputs} - {ARCHITECTURE}
        for path in self.request.files.values():
            for output in made:
                if path.resolve().is_relative_to(self.run.path(output).resolve()):
                    raise BadInput(f"This run would replace {path}. Copy it, and name the copy.")

    def execute(self) -> Result:
        earlier = {name: self.folder.read(name) for name in (OPTIONS, FAILURE)}
        before = self.folder.records()
        self._hand_over()
        if self._data_only_moved():
            self._bring_up(self.wanted.pop(0))
        self.settle()
        self.remembered.save(self.folder, self.request.files)
        self.folder.write(FAILURE, None)
        try:
            self._advance()
        except BadInput:
            if earlier[OPTIONS] and all(s.prepares for s in self.stages if s.name in self.built):
                self._go_back(before, earlier)
            self._report_failure()
            raise
        except BaseException:
            self._report_failure()
            raise
        self.remembered.drop_unused_copies(self.folder)
        return write_report(self.folder, self.pipeline)

    def _data_only_moved(self) -> bool:
        """Then it is taken in before anything is judged stale, and later results stay put."""
        is_stale = self.folder.maker(DATASET) and not self.is_current(self.stages[0])
        return bool(is_stale) and self.run.dataset.digest == self.run.digest("dataset")

    def _hand_over(self) -> None:
        """An output that the user edited to train from, or names as the model, is now theirs."""
        model = self.run.model_file and self.run.model_file.resolve()
        for record in self.folder.records():
            edited = ARCHITECTURE in record.outputs and self.folder.changed(record)
            if edited or model in [self.run.path(name).resolve() for name in record.outputs]:
                self.folder.disown(record)

    def _go_back(self, records: list[Record], private: dict[str, object]) -> None:
        """Bad input that showed only once a stage had begun still costs no earlier result."""
        for record in self.folder.records():
            if record not in records:
                self.folder.shelve(record)
        for record in records:
            if not self.folder.record(record.stage):
                self.folder.restore(record.stage, record.key)
        for name, value in private.items():
            self.folder.write(name, value)

    def _report_failure(self) -> None:
        try:
            write_report(self.folder, self.pipeline)
        except Exception:  # On a full disk, say. The first failure is the one to tell.
            log.debug("No report could be written", exc_info=True)

    def settle(self) -> None:
        """Leave only results that follow from the request, bringing back shelved ones that do."""
        for record in self.folder.records():
            if record.stage not in [stage.name for stage in self.stages]:
                self.folder.shelve(record)
        unbroken = True
        for stage in self.stages:
            if unbroken and self.is_current(stage):
                continue
            if stale := self.folder.record(stage.name):
                self.folder.shelve(stale)
            unbroken = unbroken and self.folder.restore(stage.name, self.key(stage))

    def _advance(self) -> None:
        index = replans = 0
        while index < len(self.wanted):
            stage = self.wanted[index]
            try:
                self._bring_up(stage)
                index += 1
            except Replan as miss:
                if replans == MAX_REPLANS or self.settings.firmware.plan:
                    raise
                replans += 1
                self._replan(miss)

    def _replan(self, miss: Replan) -> None:
        change, failure = _in_words(miss.changes), self.folder.read(FAILURE)
        log.warning("%s Compiling again, for %s.", miss, change)
        self.folder.write(FAILURE, None)
        before = self.remembered.replans
        self.remembered.replans = {self._plan_key(): self._replanned() | miss.changes}
        self.settle()
        try:
            self._bring_up(self.planner)
        except DoesNotFit as error:
            self.remembered.replans = before
            self.settle()
            failure["figures"]["message"] += f" There is no plan for {change}. {error}"
            self.folder.write(FAILURE, failure)
            raise GateFailed(
                f"{failure['stage']} failed. {failure['figures']['message']}"
            ) from None
        self.remembered.save(self.folder, {})

    def _bring_up(self, stage: Stage) -> None:
        record = self.folder.record(stage.name)
        if record and self.is_current(stage):
            with recording_failure(self.folder, Record(stage=stage.name), Usage()):
                self.folder.require_unchanged(record)
            _tell(stage, record, "up to date")
            return
        if record:
            self.folder.shelve(record)
        write_report(self.folder, self.pipeline, page=False)
        record = Record(stage=stage.name, key=self.key(stage))
        if stage.plans and (changes := self._replanned()):
            note = f"The first plan was too large or slow; this one has {_in_words(changes)}."
            record.figures["warnings"] = [note]
        execute(stage, self.run, record, self.usage[stage.name])
        _tell(stage, record, f"{record.figures['seconds']:.0f} s")
        self.built.add(stage.name)
        self.settle()


def _tell(stage: Stage, record: Record, how: str) -> None:
    if record.figures["summary"] or not stage.prepares:
        log.info("%s (%s)", verdict(stage, record.figures), how)


def _in_words(changes: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:.3g}" for name, value in changes.items())
