"""Runs a vendor's tools where they are installed, and otherwise says how to."""

import shlex
import shutil
from pathlib import Path

from nearfab.core.errors import BadInput
from nearfab.toolchain import tools

VITIS = ("vitis-run", "--mode", "hls", "--tcl", "build_prj.tcl")


def build_with_vitis(project: Path) -> None:
    """Synthesises hls4ml's project in place."""
    run("Vitis", VITIS, project)


def missing(name: str, command: tuple[str, ...], folder: Path) -> BadInput:
    return BadInput(
        f"{name} is not installed. The project is written; where {name} is, run: "
        f"cd {shlex.quote(str(folder))} && {shlex.join(command)}"
    )


def run(name: str, command: tuple[str, ...], folder: Path) -> None:
    if not shutil.which(command[0]):
        raise missing(name, command, folder)
    tools.run_logged(name, command, folder, "build.log")
