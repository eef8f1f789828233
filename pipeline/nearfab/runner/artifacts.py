"""Handing out what a run has made, without running any stage."""

from pathlib import Path

from nearfab.core.board import Board, load_board
from nearfab.core.errors import BadInput
from nearfab.runner.deployed import holder, observations
from nearfab.runner.folder import DATASET, RunFolder
from nearfab.runner.hashing import file_digest
from nearfab.runner.options import RememberedOptions
from nearfab.runner.result import existing
from nearfab.runner.stage import Pipeline


def output(folder: RunFolder, name: str) -> Path:
    """An output that passed its gate, and is still as it was then."""
    record = folder.maker(name)
    if not record or not folder.is_whole(record):
        raise BadInput(f"{folder.root} has no {name}; `nearfab run` makes it.")
    folder.require_unchanged(record)
    return folder.root / name


def deployable(out: Path) -> RunFolder:
    """Where the last bitstream that passed is, with all that goes with it."""
    return holder(existing(out), "bitstream")


def deployment_warnings(out: Path, pipeline: Pipeline) -> list[str]:
    folder = deployable(out)
    kept = [record for record in pipeline.in_order(folder.records()) if record.is_inherited]
    warnings = [fault for record in kept for fault in pipeline.known_faults(folder, record)]
    if not all(record.figures["passed"] for record in observations(existing(out))):
        warnings.append("This bitstream failed its last test on a real board.")
    if folder.root != out.resolve():
        warnings.append(
            "The run has changed since this bitstream was made. It is the last one that passed; "
            "`nearfab run` makes a new one."
        )
    return warnings


def bitstream(out: Path) -> tuple[Path, Board]:
    folder = deployable(out)
    return output(folder, "bitstream"), board_as_built(folder)


def classes(folder: RunFolder) -> list[str]:
    record = folder.maker(DATASET)
    assert record, "every output follows from the data"
    return record.sections["data"]["classes"]


def board_as_built(folder: RunFolder) -> Board:
    remembered = RememberedOptions.of(folder)
    named, copy = Path(remembered.parse().board), remembered.copies.get("board")
    if not copy:
        return load_board(named)
    kept = folder.private / "inputs" / copy
    if named.is_file() and file_digest(named) != file_digest(kept):
        raise BadInput(f"{named} has changed since this run was built. Run `nearfab run` first.")
    return load_board(kept)
