"""Builds with AMD's tools where they are installed, and otherwise says how to."""

import shlex
import shutil
from pathlib import Path

from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.files import HW
from nearfab.toolchain import tools
from nearfab.toolchain.families.base import Bitstream, Family

VIVADO = ("vivado", "-mode", "batch", "-source", "build.tcl")
VITIS = ("vitis-run", "--mode", "hls", "--tcl", "build_prj.tcl")


def build_with_vivado(folder: Path, family: Family, clock_mhz: float, baud: int) -> Bitstream:
    script = (HW / "vendor" / "vivado.tcl").read_text()
    (folder / "build.tcl").write_text(f"set part {family.part.device}\n{script}")
    result = folder / "result.txt"
    for stale in (result, folder / family.bitstream):
        stale.unlink(missing_ok=True)
    try:
        _run("Vivado", VIVADO, folder)
    except tools.ToolFailed as failure:
        if result.exists():
            raise GateFailed(f"{failure} If timing failed, lower device.max_clock_mhz.") from None
        raise
    setup, _, *cells = result.read_text().split()
    luts, dsps, halves, wholes = map(int, cells)
    return Bitstream(
        path=folder / family.bitstream,
        clock_mhz=clock_mhz,
        fmax_mhz=1000 / (1000 / clock_mhz - float(setup)),
        baud=baud,
        luts=luts,
        dsps=dsps,
        brams=halves + 2 * wholes,
        critical_path=(folder / "critical-path.txt").read_text(errors="replace"),
    )


def build_with_vitis(project: Path) -> None:
    """Synthesises hls4ml's project in place."""
    _run("Vitis", VITIS, project)


def missing(name: str, command: tuple[str, ...], folder: Path) -> BadInput:
    return BadInput(
        f"{name} is not installed. The project is written; where {name} is, run: "
        f"cd {shlex.quote(str(folder))} && {shlex.join(command)}"
    )


def _run(name: str, command: tuple[str, ...], folder: Path) -> None:
    if not shutil.which(command[0]):
        raise missing(name, command, folder)
    tools.run_logged(name, command, folder, "build.log")
