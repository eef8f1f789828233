"""Loads a run's bitstream onto the board that a board file describes."""

from pathlib import Path

from nearfab.core import progress
from nearfab.core.board import Board
from nearfab.core.errors import BadInput
from nearfab.toolchain.families import family_of
from nearfab.toolchain.loader import WEIGHTS_FILE, LoadPlan, Target


def weights_offset(folder: Path, board: Board) -> int | None:
    """None if the design in `folder` has its weights in its bitstream."""
    if not (folder / WEIGHTS_FILE).exists():
        return None
    if board.flash is None:
        raise BadInput(f"This design's weights go in a flash, and {board.name} describes none.")
    return board.flash.weights_offset


def load_plan(folder: Path, board: Board) -> LoadPlan:
    """`folder` is a run's bitstream folder."""
    family, loader, offset = family_of(board), board.loader, weights_offset(folder, board)
    if loader is None:
        weights = f", and write {WEIGHTS_FILE} to its flash at {offset:#x}" if offset else ""
        raise BadInput(
            f"{board.name} has no [loader] table, so load {folder / family.bitstream} "
            f"yourself{weights}."
        )
    options = {"--board": loader.board, "--cable": loader.cable}
    return LoadPlan(
        board=board.name,
        options=[word for option, name in options.items() if name for word in (option, name)],
        bitstream=family.bitstream,
        ram=loader.ram,
        weights_offset=offset,
        bootloader_bytes=loader.bootloader_bytes,
        plain_bitstream=family.plain_bitstream,
        note=board.note,
    )


def flash(folder: Path, board: Board, target: Target | None = None) -> str:
    """Returns a sentence or two on what was done."""
    plan = load_plan(folder, board)
    with progress.task(f"Loading {board.name}", 1):
        return plan.load(folder, target)
