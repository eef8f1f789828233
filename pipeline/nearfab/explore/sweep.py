"""`nearfab explore`: propose networks, probe them briefly, and take the best through quantize."""

from __future__ import annotations

import importlib.util
import json
import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nearfab.core.board import load_board
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.progress import Advance, task
from nearfab.explore import store as stored
from nearfab.explore import tasks
from nearfab.explore.choice import Design, Proposal, choose, on_front, shortlist
from nearfab.explore.store import SWEEP, Store
from nearfab.explore.tasks import Files
from nearfab.report.sweep_page import SWEEP_PAGE, SWEEP_REPORT, write_sweep
from nearfab.runner.folder import DATASET, OPTIONS
from nearfab.runner.hashing import digest
from nearfab.runner.options import RememberedOptions
from nearfab.runner.request import Data, Options, PathLike
from nearfab.runner.runner import run_until
from nearfab.stages.pipeline import PIPELINE

if TYPE_CHECKING:
    from nearfab.explore.cluster import Cluster

log = logging.getLogger(__name__)

DEFAULT_TRIALS = 12
_NOT_TRAINED = ("board", "quantize", "firmware")


def explore(
    data: Data,
    boards: Sequence[PathLike],
    out: Path,
    options: Options,
    trials: int | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Returns the content of explore.json. What is left out stays as the folder remembers it."""
    if not all(map(importlib.util.find_spec, ("distributed", "cryptography"))):
        raise BadInput("explore needs Dask: pip install 'nearfab[explore]'")
    from nearfab.explore.cluster import connected

    if scheduler and workers:
        raise BadInput("--workers is for this machine, so it does not go with --scheduler.")
    store = Store(out)
    folder = store.folder
    if folder.read(OPTIONS):
        raise BadInput(
            f"{out} holds a run. A sweep needs a folder of its own: choose another --out."
        )
    with folder.locked(marker=SWEEP):
        earlier = folder.read(SWEEP) or {}
        folder.require_free([] if earlier else [SWEEP_REPORT, SWEEP_PAGE])
        named = [str(board) for board in boards] or earlier.get("boards", ["icebreaker"])
        trials = trials or earlier.get("trials", DEFAULT_TRIALS)
        starts, remembered = _starts(store, data, named, options)
        folder.write(SWEEP, {"boards": remembered, "trials": trials})
        sweep = Sweep(store, starts)
        name = f"nearfab-{digest([str(folder.root), sweep.data_digest])[:16]}"
        with connected(scheduler, workers, name, tasks.read_files(store.dataset)) as cluster:
            report = sweep.run(cluster, trials)
        write_sweep(folder.root, report)
    if not report["trials"]:
        reason = report["failed"][0]["message"] if report["failed"] else "No network fits."
        raise GateFailed(f"No trial passed. {reason}")
    return report


def _starts(
    store: Store, data: Data, boards: list[str], options: Options
) -> tuple[dict[str, Files], list[str]]:
    """For each board by its name, the files of a run that has only read the data."""
    loaded = [load_board(board) for board in boards]
    for board in loaded:
        if board.hls_only:
            raise BadInput(f"{board.name} is HLS-only, so the planner cannot say how fast it is.")
        if any(other.name == board.name and other != board for other in loaded):
            raise BadInput(f"Two boards are named {board.name}. Give each file a name of its own.")
    starts, remembered = {}, {}
    # A backbone would choose another image size for each board, and trials share one dataset.
    settings = {"estimate.pretrained": "off", **options.get("settings", {})}
    options = options | {"settings": settings}
    for board, given in zip(loaded, boards, strict=True):
        run_until(PIPELINE, "data", store.base.root, data, options | {"board": given})
        config = RememberedOptions.of(store.base).parse()
        if config.model != "estimate" or config.firmware.plan:
            raise BadInput(
                "A sweep chooses its own networks and plans. Clear the setting with --set model= "
                "or --set firmware.plan="
            )
        if config.estimate.pretrained != "off":
            raise BadInput("A sweep trains from scratch. Leave estimate.pretrained unset.")
        starts[board.name], remembered[board.name] = store.base_files(), config.board
    return starts, list(remembered.values())


class Sweep:
    def __init__(self, store: Store, starts: dict[str, Files]) -> None:
        self.store, self.starts = store, starts
        record = store.base.maker(DATASET)
        assert record
        self.data, self.data_digest = record.sections["data"], record.detail["digest"]
        self.networks: list[Proposal] = []
        self.failed: list[dict[str, str]] = []

    def run(self, cluster: Cluster, count: int) -> dict[str, Any]:
        self.cluster = cluster
        asked = {board: (tasks.propose, files) for board, files in self.starts.items()}
        found = self._gather("Estimating", asked, lambda board: f"the estimate for {board}")
        proposals = {board: [Proposal(**each) for each in its] for board, its in found.items()}
        self.networks = shortlist(list(proposals.values()), count + count // 3)
        probed, designs = self._probe()
        plain_runs = [
            design
            for design in designs
            if not design.variant
            and design.board in proposals
            and self.networks[design.network].recipe == proposals[design.board][0].recipe
        ]
        chosen = choose(designs, plain_runs, count)
        stopped = [
            {"macs": self.networks[number].macs, "probe_accuracy": accuracy}
            for number, accuracy in probed.items()
            if all(design.network != number for design in chosen)
        ]
        log.info(
            "%d of %d networks go on, to %d trials.",
            len(probed) - len(stopped),
            len(probed),
            len(chosen),
        )
        return self._report(self._try(chosen), stopped)

    def _files(self, network: int, board: str) -> Files:
        return stored.with_recipe(self.starts[board], self.networks[network].recipe)

    def _key(self, what: str, files: Files, ignoring: tuple[str, ...] = ()) -> str:
        return digest([what, self.data_digest, stored.identity(files, ignoring)])[:16]

    def _gather(
        self,
        title: str,
        asked: dict[Any, tuple[Callable[..., Any], Files]],
        in_words: Callable[[Any], str],
    ) -> dict[Any, Any]:
        """The results of tasks that give plain values, in the order of `asked`."""
        results: dict[Any, Any] = {}

        def note(name: Any, key: str, result: Any) -> None:
            if isinstance(result, Exception):
                self._fail({"task": in_words(name)}, str(result))
            else:
                self.store.remember(key, results.setdefault(name, result))
            advance()

        with task(title, len(asked)) as advance:
            for name, (function, files) in asked.items():
                trains = function is tasks.probe
                key = self._key(function.__name__, files, _NOT_TRAINED * trains)
                if (known := self.store.recall(key)) is not None:
                    note(name, key, known)
                else:
                    self.cluster.submit(partial(note, name, key), function, files, trains=trains)
            self.cluster.finish()
        return {name: results[name] for name in asked if name in results}

    def _probe(self) -> tuple[dict[int, float], list[Design]]:
        """Each network's accuracy after a short training, and the designs that it allows."""
        asked: dict[Any, tuple[Callable[..., Any], Files]] = {}
        for number in range(len(self.networks)):
            asked[number, None] = tasks.probe, self._files(number, next(iter(self.starts)))
            asked |= {(number, b): (tasks.forecast, self._files(number, b)) for b in self.starts}
        found = self._gather(
            "Probing", asked, lambda name: f"the probe of {self.networks[name[0]].macs:,} MACs"
        )
        probed = {number: result for (number, board), result in found.items() if board is None}
        designs = [
            Design(
                number,
                board,
                variant["name"],
                variant["settings"],
                variant["rate"],
                1 - (1 - probed[number]) * variant["errors"],
            )
            for (number, board), variants in found.items()
            if board is not None and number in probed
            for variant in variants
        ]
        return probed, designs

    def _try(self, designs: list[Design]) -> list[dict[str, Any]]:
        trials: list[dict[str, Any]] = []
        with task("Trials", len(designs)) as advance:
            for number in dict.fromkeys(design.network for design in designs):
                its = [design for design in designs if design.network == number]
                files = self._files(number, its[0].board)
                key = self._key("network", files, _NOT_TRAINED)
                path = self.store.folder.private / "networks" / key
                then = partial(self._quantize, its, path, trials, advance)
                # The longest go first, so that no worker is left alone with one at the end.
                self._advance(files, path, key, "freeze", then, self.networks[number].macs)
            self.cluster.finish()
        return trials

    def _quantize(
        self,
        designs: list[Design],
        trained: Path,
        trials: list[dict[str, Any]],
        advance: Advance,
        figures: dict[str, Any],
    ) -> None:
        def note(entry: dict[str, Any], figures: dict[str, Any]) -> None:
            if "message" in figures:
                self._fail(entry, figures["message"])
            else:
                trials.append(entry | figures)
                line = "{folder}: {validation_accuracy:.2%} at {frames_per_second:,.0f} frames/s"
                log.info("%s", line.format(**trials[-1]))
            advance()

        for design in designs:
            files = stored.with_settings(self._files(design.network, design.board), design.settings)
            key = self._key("trial", files)
            path = self.store.folder.root / self._name(design, key)
            then = partial(note, {"folder": path.name, "board": design.board})
            if "message" in figures:
                self._keep_failed_training(files, trained, path, key, figures)
                then(figures)
            else:
                self._advance(stored.with_results(files, trained), path, key, "quantize", then)

    def _keep_failed_training(
        self, files: Files, trained: Path, path: Path, key: str, figures: dict[str, Any]
    ) -> None:
        if trained.exists():
            self.store.keep(path, key, tasks.Outcome(stored.with_results(files, trained), figures))

    def _advance(
        self,
        files: Files,
        path: Path,
        key: str,
        last: str,
        then: Callable[[dict[str, Any]], None],
        priority: float = 0,
    ) -> None:
        """Has a worker take the run to `last`, unless `path` holds the result already."""

        def keep(outcome: tasks.Outcome | Exception) -> None:
            if isinstance(outcome, Exception):  # It is not kept, so a resumed sweep tries again.
                return then({"message": str(outcome)})
            self.store.keep(path, key, outcome)
            then(outcome.figures)

        if path.exists() and (known := self.store.recall(key)) is not None:
            return then(known)
        self.cluster.submit(
            keep, tasks.advance, files, path.name, last, trains=last == "freeze", priority=priority
        )

    def _name(self, design: Design, key: str) -> str:
        board = re.sub(r"[^A-Za-z0-9]+", "-", design.board).strip("-")[:40]
        size = f"{self.networks[design.network].macs / 1000:.0f}k"
        return "-".join(filter(None, (board, size, design.variant, key[:6])))

    def _fail(self, entry: dict[str, str], message: str) -> None:
        self.failed.append(entry | {"message": message})
        log.warning("%s failed: %s", entry.get("folder") or entry["task"], message)

    def _report(
        self, trials: list[dict[str, Any]], stopped: list[dict[str, Any]]
    ) -> dict[str, Any]:
        def point(trial: dict[str, Any]) -> tuple[float, float]:
            return trial["frames_per_second"], trial["validation_accuracy"]

        trials.sort(key=lambda trial: (point(trial), trial["folder"]))
        for trial in trials:
            rivals = [point(other) for other in trials if other["board"] == trial["board"]]
            trial["on_front"] = on_front(point(trial), map(point, trials))
            trial["on_board_front"] = on_front(point(trial), rivals)
        return {
            "format": 1,
            "data": self.data,
            "trials": trials,
            "stopped": stopped,
            "failed": sorted(self.failed, key=json.dumps),
        }
