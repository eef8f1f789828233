"""Taking over a folder that another version of nearfab left, without rebuilding anything.

Settings, boards and readers change between versions, so the keys in such a folder cannot be worked
out again. But a command leaves only results that follow from the options that the folder remembers.
So each result is given the key that those options have today, and from then on goes stale as usual.
"""

from contextlib import suppress
from pathlib import Path

from nearfab.core.errors import BadInput
from nearfab.runner.deployed import keep_observation
from nearfab.runner.folder import DATASET, FAILURE, OPTIONS, RunFolder
from nearfab.runner.keys import Keys
from nearfab.runner.options import RememberedOptions
from nearfab.runner.record import Record, version
from nearfab.runner.request import as_remembered, source_paths
from nearfab.runner.run import ARCHITECTURE, Run
from nearfab.runner.stage import Pipeline


def is_foreign(folder: RunFolder) -> bool:
    return bool(options := folder.read(OPTIONS)) and options.get("version") != version()


def take_over(folder: RunFolder, pipeline: Pipeline) -> None:
    """Changes only private files. If it is cut short, the next command does it again."""
    remembered = RememberedOptions.of(folder)
    run = as_remembered(folder, remembered)
    stages = pipeline.stages_of(run)
    _move_board_tests(folder)
    keys, edited = Keys(run, stages, {}), _architecture_was_edited(run)
    for stage in stages:
        if not (record := folder.record(stage.name)):
            continue
        if edited and not stage.prepares:
            break
        run.level = record.sections.get("device", {}).get("level", "rtl")
        record.key, record.gate_key = keys.of(stage), keys.of_gate(stage)
        folder.save(record)
    if (data := folder.maker(DATASET)) and not _changed_since(source_paths(run), data):
        from nearfab.data import fingerprint

        with suppress(BadInput):
            remembered.same_data[fingerprint(run.settings.data)] = remembered.data_stamp
    remembered.version, remembered.replans = version(), {}
    remembered.save(folder, {})


def _move_board_tests(folder: RunFolder) -> None:
    """Up to 0.2.0, a real board's result was a record or a failure like any other."""
    failure = folder.read(FAILURE)
    for record in (*folder.records(), *([Record(**failure)] if failure else [])):
        if record.sections.get("device", {}).get("level") == "board" and not record.observed:
            if not record.figures.get("message", "").startswith("Cannot open"):
                keep_observation(folder, record.model_copy(update={"observed": "bitstream"}))
            if record.figures["passed"]:
                folder.disown(record)


def _architecture_was_edited(run: Run) -> bool:
    """Since the folder's last command: then no result follows from it."""
    folder, path = run.folder, run.path(ARCHITECTURE)
    if not run.model_file or run.model_file.resolve() != path.resolve():
        return False
    if maker := folder.maker(ARCHITECTURE):
        return bool(folder.changed(maker))
    # The user's own file has no digest on record. Times tell, unless a copy has reset them.
    made = [
        _written_ns(stamp)
        for record in folder.records()
        if DATASET not in record.outputs
        for name, (_, stamp) in record.files.items()
        if run.path(name).is_file() and run.path(name).stat().st_mtime_ns == _written_ns(stamp)
    ]
    return bool(made) and path.stat().st_mtime_ns > min(made)


def _changed_since(sources: list[Path], data: Record) -> bool:
    stored = max(_written_ns(stamp) for _, stamp in data.files.values())
    paths = (path for source in sources for path in (source, *source.rglob("*")))
    return any(not path.exists() or path.stat().st_ctime_ns > stored for path in paths)


def _written_ns(stamp: str) -> int:
    return int(stamp.split(":")[1])


def notices(folder: RunFolder, pipeline: Pipeline) -> list[str]:
    """Says which results another version made, and which of them are known to be at fault."""
    kept = [record for record in pipeline.in_order(folder.records()) if record.is_inherited]
    names = [r.stage for r in kept if r.stage in pipeline.names or DATASET in r.outputs]
    if not names:
        return []
    versions = " and ".join(sorted({record.made_by for record in kept}))
    return [
        f"nearfab {versions} made the results of {', '.join(names)}, and they are kept as they "
        "are. Add --rebuild to make them again.",
        *(fault for record in kept for fault in pipeline.known_faults(folder, record)),
    ]
