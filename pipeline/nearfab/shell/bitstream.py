"""From a compiled core to a bitstream, at the fastest clock that its routing allows."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from amaranth import Const

from nearfab.core import progress
from nearfab.core.board import Board
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.ports import VECTORS
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell import baud
from nearfab.shell.design import SOURCES, Design, write_design, write_verilog
from nearfab.sim import gate_level
from nearfab.toolchain import routing, tools
from nearfab.toolchain.families.base import NETLIST, Bitstream, OpenFamily, Resources, VendorFamily


def build_bitstream(
    rtl: Path,
    board: Board,
    folder: Path,
    settings: DeviceSettings | None = None,
    *,
    goal_mhz: float | None = None,
    latency_cycles: int = 0,
) -> Bitstream:
    """Builds in `folder`, from the core.v and core.json in `rtl`. Raises DoesNotFit.

    It tries further seeds while the clock is under `goal_mhz`, and returns the best in any case.
    If `rtl` has test vectors, the synthesised netlist must answer them exactly.
    """
    settings = settings or DeviceSettings()
    design = write_design(rtl, board, folder, settings, latency_cycles)
    family = design.family
    if isinstance(family, VendorFamily):
        return family.build(folder, design.planned.pll.mhz, design.planned.baud)
    assert isinstance(family, OpenFamily)

    synthesise(family, folder)
    least = goal_mhz or design.planned.pll.mhz
    goal = next((t for t in design.timings if t.pll.mhz >= least), design.timings[-1])
    # The router uses one processor core, so this check costs no time on another.
    with ThreadPoolExecutor(1) as beside:
        check = beside.submit(gate_level.check_netlist, folder, board, rtl / VECTORS)
        best, notes = routing.best_routing(
            folder, family, settings, design.planned.pll.mhz, goal.pll.mhz, bool(goal_mhz)
        )
        check.result()
    timing = baud.fastest(design.timings, best.fmax_mhz)
    if timing is None:
        slowest = design.timings[0]
        raise GateFailed(
            f"The routed design reaches {best.fmax_mhz:.1f} MHz, and the slowest clock for "
            f"{slowest.baud} baud is {slowest.pll.mhz:.1f} MHz. Lower device.baud or "
            "firmware.logic_share."
        )
    with progress.task("Packing the bitstream", 1):
        _pack(design, family, timing)
    return Bitstream(
        folder / family.bitstream,
        timing.pll.mhz,
        best.fmax_mhz,
        timing.baud,
        **vars(routing.resources(family, best.log)),
        critical_path=best.critical_path,
        notes=tuple(notes),
    )


def count_resources(rtl: Path, board: Board, folder: Path) -> Resources:
    """What core and link take together, even beyond the chip. Nothing is placed or routed."""
    family = write_design(rtl, board, folder).family
    if not isinstance(family, OpenFamily):
        raise BadInput(f"Only the vendor's tools can count resources on {board.name}.")
    synthesise(family, folder)
    return routing.resources(family, routing.nextpnr(family, folder, ["--pack-only"], "pack.log"))


def synthesise(family: OpenFamily, folder: Path) -> None:
    script = [f"read_verilog {' '.join(SOURCES)}", *family.synthesis()]
    script += ["blackbox =A:whitebox", "hierarchy -check -purge_lib", "stat"]
    with progress.task("Synthesising", 1):
        tools.yosys([*script, f"write_json {NETLIST}"], folder)


def _pack(design: Design, family: OpenFamily, timing: baud.Timing) -> None:
    family.pack(design.folder, timing.pll, Const(timing.step, timing.step_bits))
    for bulky in (*design.folder.glob("routed.*"), *design.folder.glob("attempt.*")):
        bulky.unlink()
    write_verilog(design, timing)
    design.save_info(timing)
