"""What may be on a real board: the last result that passed, and what the board made of it.

A board goes on running its bitstream whatever becomes of the run folder, so both outlive changes.
"""

import shutil

from nearfab.runner.folder import DATASET, OPTIONS, RunFolder
from nearfab.runner.hashing import digest
from nearfab.runner.options import RememberedOptions
from nearfab.runner.record import Record

PREPARATION = f"{DATASET}/preparation.json"


def holder(folder: RunFolder, output: str) -> RunFolder:
    """The folder itself, or until it has a new `output`, its copy of the last that passed."""
    last = _last(folder)
    return last if not folder.maker(output) and last.maker(output) else folder


def keep_last(folder: RunFolder, outputs: tuple[str, ...]) -> None:
    """Copies the outputs into a small run folder of their own, before they go stale."""
    newest, last = folder.maker(outputs[0]), _last(folder)
    if not newest or not folder.is_whole(newest) or folder.changed(newest):
        return
    draft = RunFolder(folder.staging())
    for record in folder.records():
        names = [
            name
            for name in record.files
            if (name == PREPARATION or name.split("/")[0] in outputs)
            and (folder.root / name).is_file()
        ]
        for name in names:
            (draft.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder.root / name, draft.root / name)
        record.files = {name: record.files[name] for name in names}
        draft.save(record)
    remembered = RememberedOptions.of(folder)
    board = remembered.parse().board
    if copy := remembered.copies.get("board"):
        board = str(shutil.copy(folder.private / "inputs" / copy, draft.private))
    draft.write(
        OPTIONS, RememberedOptions(root=str(draft.root), given={"board": board}).model_dump()
    )
    drop_last(folder)
    draft.root.rename(last.root)


def drop_last(folder: RunFolder) -> None:
    if (last := _last(folder).root).exists():
        shutil.rmtree(last.rename(folder.staging() / last.name))


def _last(folder: RunFolder) -> RunFolder:
    return RunFolder(folder.private / "last")


def keep_observation(folder: RunFolder, record: Record) -> None:
    folder.write(_observation_name(folder, record), dict(record))


def observations(folder: RunFolder) -> list[Record]:
    """Real tests of the outputs that would be deployed now. Those of others are not told."""
    names = sorted(f"observed/{path.name}" for path in folder.private.glob("observed/*.json"))
    found = {name: Record(**folder.read(name)) for name in names}
    return [record for name, record in found.items() if name == _observation_name(folder, record)]


def _observation_name(folder: RunFolder, record: Record) -> str:
    assert record.observed
    maker = holder(folder, record.observed).maker(record.observed)
    # Logs hold times, and the same design built again would fail on the board again.
    contents = {
        name: content
        for name, (content, _) in (maker.files if maker else {}).items()
        if not name.endswith(".log")
    }
    return f"observed/{record.stage}-{digest(contents)[:16]}.json"
