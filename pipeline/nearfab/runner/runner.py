"""Runs the stages that are missing or stale, and keeps the folder true to what was asked."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from nearfab.core.errors import BadInput, DoesNotFit, GateFailed
from nearfab.report.result import PAGE, REPORT, Result
from nearfab.runner import deployed, upgrade
from nearfab.runner.capture import output_to
from nearfab.runner.execute import execute, judge_again, recording_failure
from nearfab.runner.folder import DATASET, FAILURE, OPTIONS, RunFolder
from nearfab.runner.kept_dataset import compare_source
from nearfab.runner.keys import Changes, Keys
from nearfab.runner.options import RememberedOptions
from nearfab.runner.record import Record, version
from nearfab.runner.request import Data, Options, Request, as_remembered, resolve
from nearfab.runner.result import standing_warnings, verdict, write_report
from nearfab.runner.run import ARCHITECTURE
from nearfab.runner.stage import Pipeline, Replan, Stage
from nearfab.runner.usage import Usage

log = logging.getLogger(__name__)

MAX_REPLANS = 3


def run_until(
    pipeline: Pipeline, last: str | None, out: Path, data: Data, options: Options
) -> Result:
    """Bring every stage up to `last` up to date. None is as far as the board goes."""
    return _run(pipeline, last, out, lambda folder: resolve(folder, data, options))


def continue_until(pipeline: Pipeline, last: str, out: Path) -> Result:
    """The same on another machine: from the folder's own copies, never the user's files."""

    def request(folder: RunFolder) -> Request:
        remembered = RememberedOptions.as_stored(folder)
        return Request(as_remembered(folder, remembered), remembered)

    return _run(pipeline, last, out, request)


def _run(
    pipeline: Pipeline, last: str | None, out: Path, request: Callable[[RunFolder], Request]
) -> Result:
    folder = RunFolder(out)
    with folder.locked(), tempfile.TemporaryFile() as noise, output_to(noise):
        if upgrade.is_foreign(folder):
            upgrade.take_over(folder, pipeline)
        runner = Runner(pipeline, request(folder), last)
        runner.check()
        return runner.execute()


class Runner:
    def __init__(self, pipeline: Pipeline, request: Request, last: str | None) -> None:
        self.request, self.run, self.remembered = request, request.run, request.remembered
        self.folder = self.run.folder
        self.pipeline, self.stages = pipeline, pipeline.stages_of(self.run)
        end = pipeline.position(pipeline.last_of(self.run, last))
        self.wanted = [stage for stage in self.stages if pipeline.position(stage.name) <= end]
        self.keys = Keys(self.run, self.stages, self.remembered.replans)
        self.usage: dict[str, Usage] = defaultdict(Usage)
        self.built: set[Stage] = set()

    def is_current(self, stage: Stage) -> bool:
        record = self.folder.record(stage.name)
        return bool(
            record
            and not stage.observes(self.run)  # Nothing on disk says what is on the board now.
            and self.folder.is_whole(record)
            and record.key == self.keys.of(stage)
        )

    def _is_due(self, stage: Stage) -> bool:
        """Whether it must be built, as things stand."""
        if not self.is_current(stage):
            return True
        record = self.folder.record(stage.name)
        can_be_made = not (DATASET in stage.outputs and self.request.data_is_gone)
        is_asked = self.request.rebuild and stage in self.wanted and can_be_made
        return bool(is_asked and record and record.made_with != _versions(stage))

    def _has_new_gate(self, stage: Stage) -> bool:
        record = self.folder.record(stage.name)
        return bool(record and record.gate_key != self.keys.of_gate(stage))

    def check(self) -> None:
        """Refuse now, with the folder as it was, whatever is known to fail later."""
        self._check_names()
        self._keep_inherited_dataset()
        first = next((stage for stage in self.wanted if self._is_due(stage)), None)
        if first is None:
            return
        self.keys.set_up(self.stages[0])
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

    def _keep_inherited_dataset(self) -> None:
        """Touched or moved files would be split anew, and so cost every later result."""
        reader, record = self.stages[0], self.folder.maker(DATASET)
        if not record or not record.is_inherited or self.request.rebuild or self.is_current(reader):
            return
        stamp, stored = self.run.data_stamp, self.folder.read(OPTIONS)["data_stamp"]
        self.run.data_stamp = stored
        is_same = self.is_current(reader) and compare_source(
            self.run, reader, self.request.names_data
        )
        if is_same is False:
            self.run.data_stamp = stamp
            return
        vars(self.run).pop("dataset", None)
        self.remembered.data_stamp = stored
        if is_same:
            self.remembered.same_data[stamp] = stored

    def execute(self) -> Result:
        earlier = {name: self.folder.read(name) for name in (OPTIONS, FAILURE)}
        before = self.folder.records()
        self._hand_over()
        self._keep_deployed()
        if self._data_only_moved():
            self._bring_up(self.wanted.pop(0))
        self.settle()
        later = [stage for stage in self.stages if stage not in self.wanted]
        self.remembered.unjudged = [stage.name for stage in later if self._has_new_gate(stage)]
        self.remembered.save(self.folder, self.request.files)
        self.folder.write(FAILURE, None)
        try:
            self._advance()
        except BadInput:
            if earlier[OPTIONS] and all(stage.prepares for stage in self.built):
                self._go_back(before, earlier)
            self._report_failure()
            raise
        except BaseException:
            self._report_failure()
            raise
        self.remembered.drop_unused_copies(self.folder)
        if any(stage.deploys and self.folder.record(stage.name) for stage in self.stages):
            deployed.drop_last(self.folder)
        for warning in standing_warnings(self.folder, self.pipeline):
            log.warning("%s", warning)
        return write_report(self.folder, self.pipeline)

    def _data_only_moved(self) -> bool:
        """Then it is taken in before anything is judged stale, and later results stay put."""
        is_stale = self.folder.maker(DATASET) and not self.is_current(self.stages[0])
        return bool(is_stale) and self.run.dataset.digest == self.run.digest("dataset")

    def _keep_deployed(self) -> None:
        for index, stage in enumerate(self.stages):
            earlier = self.stages[: index + 1]
            if stage.deploys and any(self._is_due(s) or self._has_new_gate(s) for s in earlier):
                deployed.keep_last(self.folder, stage.deploys)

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
                self.folder.restore(record.stage, record.key, like=record)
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
            if unbroken and not self.is_current(stage):
                self._shelve(stage)
                unbroken = self.folder.restore(stage.name, self.keys.of(stage))
            elif not unbroken:
                self._shelve(stage)

    def _shelve(self, stage: Stage) -> None:
        if record := self.folder.record(stage.name):
            self.folder.shelve(record)

    def _advance(self) -> None:
        index = replans = 0
        while index < len(self.wanted):
            stage = self.wanted[index]
            try:
                self._bring_up(stage)
                index += 1
            except Replan as miss:
                if replans == MAX_REPLANS or self.keys.settings.firmware.plan:
                    raise
                replans += 1
                self._replan(miss)

    def _replan(self, miss: Replan) -> None:
        change, failure = _in_words(miss.changes), self.folder.read(FAILURE)
        log.warning("%s Compiling again, for %s.", miss, change)
        self.folder.write(FAILURE, None)
        before = self.keys.replans
        self._plan_for({self.keys.of_plan(): self.keys.replanned | miss.changes})
        try:
            self._bring_up(next(stage for stage in self.stages if stage.plans))
        except DoesNotFit as error:
            self._plan_for(before)
            figures = failure["figures"]
            figures["message"] += f" There is no plan for {change}. {error}"
            self.folder.write(FAILURE, failure)
            raise GateFailed(f"{failure['stage']} failed. {figures['message']}") from None
        self.remembered.save(self.folder, {})

    def _plan_for(self, replans: dict[str, Changes]) -> None:
        self.remembered.replans = self.keys.replans = replans
        self.settle()

    def _bring_up(self, stage: Stage) -> None:
        record = self.folder.record(stage.name)
        if record and not self._is_due(stage):
            self._confirm(stage, record)
            return
        self._shelve(stage)
        write_report(self.folder, self.pipeline, page=False)
        record = Record(
            stage=stage.name,
            key=self.keys.of(stage),
            gate_key=self.keys.of_gate(stage),
            made_with=_versions(stage),
            observed=stage.observes(self.run),
        )
        if stage.plans and (changes := self.keys.replanned):
            note = f"The first plan was too large or slow; this one has {_in_words(changes)}."
            record.figures["warnings"] = [note]
        execute(stage, self.run, record, self.usage[stage.name])
        _tell(stage, record, f"{record.figures['seconds']:.0f} s")
        self.built.add(stage)
        self.settle()

    def _confirm(self, stage: Stage, record: Record) -> None:
        with recording_failure(self.folder, Record(stage=stage.name), Usage()):
            self.folder.require_unchanged(record)
        if self._has_new_gate(stage):
            record = judge_again(stage, self.run, record, self.keys.of_gate(stage))
            _tell(stage, record, "checked again")
            self.settle()  # A later stage may depend on what the gate records.
        else:
            kept = f"kept from {record.made_by}"
            _tell(stage, record, kept if record.is_inherited else "up to date")


def _versions(stage: Stage) -> dict[str, str]:
    tools = stage.tools() if callable(stage.tools) else stage.tools
    return {name: version(name) for name in ("nearfab", *tools)}


def _tell(stage: Stage, record: Record, how: str) -> None:
    if record.figures["summary"] or not stage.prepares:
        log.info("%s (%s)", verdict(stage, record.figures), how)


def _in_words(changes: Changes) -> str:
    return ", ".join(f"{name} = {value:.3g}" for name, value in changes.items())
