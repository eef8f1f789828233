"""Loads a bitstream onto a board, through openFPGALoader."""

import shlex
import subprocess
from pathlib import Path
from typing import Literal

from nearfab.core import progress
from nearfab.core.board import Board
from nearfab.core.errors import BadInput, NearfabError
from nearfab.toolchain import tools
from nearfab.toolchain.families import family_of

LOADER = "openFPGALoader"
ADVICE = "Install it: `apt install openfpgaloader`, or `brew install openfpgaloader`."
Target = Literal["ram", "flash"]


def loader_command(board: Board, bitstream: str, target: Target | None = None) -> list[str]:
    """The default target is RAM, where the board allows it, because that overwrites nothing."""
    loader = board.loader
    if loader is None:
        raise BadInput(f"{board.name} has no [loader] table, so load {bitstream} yourself.")
    if target == "ram" and not loader.ram:
        raise BadInput(f"{board.name} can be loaded only through its flash: use --to flash.")
    command = [LOADER]
    for option, name in (("--board", loader.board), ("--cable", loader.cable)):
        command += [option, name] if name else []
    to_ram = loader.ram and target != "flash"
    return [*command, "--write-sram" if to_ram else "--write-flash", bitstream]


def flash(folder: Path, board: Board, target: Target | None = None) -> str:
    """`folder` is a run's bitstream folder. Returns a sentence on what was done."""
    bitstream = (folder / family_of(board).bitstream).absolute()
    command = loader_command(board, str(bitstream), target)
    tools.find_program(LOADER, f"{ADVICE} The command is: {shlex.join(command)}")
    with progress.task(f"Loading {board.name}", 1):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = " ".join((done.stderr.strip() or done.stdout.strip()).splitlines()[-3:])
        advice = "Check that the board is plugged in, and run `nearfab doctor`."
        raise NearfabError(f"{LOADER} failed: {said} {advice} {board.note}".rstrip())
    if "--write-sram" in command:
        return f"Loaded {bitstream.name} into {board.name}'s RAM, until it loses power."
    return f"Wrote {bitstream.name} to {board.name}'s flash."
