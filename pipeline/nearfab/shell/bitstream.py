"""From a compiled core to a bitstream, at the fastest clock that its routing allows."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from amaranth import Const

from nearfab.core import progress
from nearfab.core.board import Board
from nearfab.core.camera import Fit
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.ports import LINK_VERILOG, SELF_TEST, VECTORS
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell import baud
from nearfab.shell.answer.table import Meaning
from nearfab.shell.design import SOURCES, Design, write_design, write_program, write_verilog
from nearfab.sim import gate_level
from nearfab.sim.connect import simulate
from nearfab.sim.vectors import check_vectors
from nearfab.toolchain import engine_cache, routing, tools
from nearfab.toolchain.families.base import NETLIST, Bitstream, OpenFamily, Resources, VendorFamily

_SELF_TEST_CYCLES = 500_000
"""More than it takes on any engine, for the driver's patience."""


@dataclass(frozen=True)
class _Request:
    design: Design
    family: OpenFamily
    settings: DeviceSettings
    rtl: Path
    goal_mhz: float
    asked: bool
    """Whether the user's frame rate needs that clock, or it is only the board's usual one."""


def build_bitstream(
    rtl: Path,
    board: Board,
    folder: Path,
    settings: DeviceSettings | None = None,
    *,
    goal_mhz: float | None = None,
    latency_cycles: int = 0,
    fit: Fit = "crop",
    meaning: Meaning | None = None,
) -> Bitstream:
    """Builds in `folder`, from the core.v and core.json in `rtl`. Raises DoesNotFit.

    It tries further seeds while the clock is under `goal_mhz`, and returns the best in any case.
    If `rtl` has test vectors, the synthesised netlist must answer them exactly.
    An engine whose program is not in the bitstream is routed once, and then comes from a cache.
    """
    settings = settings or DeviceSettings()
    design = write_design(rtl, board, folder, settings, latency_cycles, fit=fit, meaning=meaning)
    family = design.family
    if isinstance(family, VendorFamily):
        return family.build(folder, design.planned.pll.mhz, design.planned.baud)
    assert isinstance(family, OpenFamily)

    least = goal_mhz or design.planned.pll.mhz
    if design.camera:  # The sensor's rate follows the clock.
        least = max(least, design.planned.pll.mhz)
    goal = next((t for t in design.timings if t.pll.mhz >= least), design.timings[-1])
    request = _Request(design, family, settings, rtl, goal.pll.mhz, bool(goal_mhz))
    if design.spec.ports.program is None:
        return _build(request)
    with engine_cache.entry(_engine_key(request)) as entry:
        built = _reuse(request, entry)
        if built is None:
            built = _build(request)
            _keep(request, built, entry)
    if (rtl / VECTORS).exists():
        with progress.task("Starting a simulated board from the new weights", 1):
            advice = "No setting causes this: please report it, with quantized.onnx."
            check_vectors(simulate(folder, board, "rtl"), rtl / VECTORS, "The engine", advice)
    return built


def _check_netlist(request: _Request) -> None:
    """An engine that will serve many models is checked with its self-test."""
    folder, board, test = request.design.folder, request.family.board, request.rtl / SELF_TEST
    if not (request.design.store and test.exists()):
        return gate_level.check_netlist(folder, board, request.rtl / VECTORS)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(test, Path(scratch, SELF_TEST))
        for name in (LINK_VERILOG, NETLIST):
            shutil.copyfile(folder / name, copy / name)
        write_program(request.design, copy, _SELF_TEST_CYCLES)
        gate_level.check_netlist(copy, board, copy / VECTORS)


def _build(request: _Request) -> Bitstream:
    design, family, folder = request.design, request.family, request.design.folder
    synthesise(design)
    # The router uses one processor core, so this check costs no time on another.
    with ThreadPoolExecutor(1) as beside:
        check = beside.submit(_check_netlist, request)
        best, notes = routing.best_routing(
            folder,
            family,
            request.settings,
            design.planned.pll.mhz,
            request.goal_mhz,
            request.asked,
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


def _engine_key(request: _Request) -> str:
    """Of all that the bitstream follows from. The goal is left out, since the program sets it."""
    design, family, settings = request.design, request.family, request.settings
    sources = [design.folder / name for name in (*SOURCES, family.constraints_file)]
    # The scripts and the margins are in nearfab's own code, which its version may not identify.
    code = [Path(__file__), *sorted(Path(routing.__file__).parent.rglob("*.py"))]
    values = (
        family.board.chip.family,
        family.part,
        design.timings,
        design.planned,
        (settings.router_seed, settings.router_tries),
        [tool.version() for tool in family.tools()],
    )
    return engine_cache.key_of([*sources, *code], values)


def _keep(request: _Request, built: Bitstream, entry: engine_cache.Entry) -> None:
    folder = request.design.folder
    files = [folder / name for name in (*SOURCES, NETLIST)]
    files += [built.path, *folder.glob("*.log"), *folder.glob("*.ys")]
    figures = {name: value for name, value in vars(built).items() if name != "path"}
    entry.store(files, {"figures": figures, "goal_mhz": request.goal_mhz, "asked": request.asked})


def _reuse(request: _Request, entry: engine_cache.Entry) -> Bitstream | None:
    """None if there is no such engine, or if further seeds might reach a goal that it misses."""
    design, stored = request.design, entry.read()
    if stored is None:
        return None
    figures = stored.about["figures"]
    # Seeds were tried until one met the goal of that time. Only a goal that was not asked for lets
    # a large design settle for less.
    gave_up = figures["clock_mhz"] < stored.about["goal_mhz"]
    tried_enough = gave_up and stored.about["asked"] >= request.asked
    if figures["clock_mhz"] < request.goal_mhz and not tried_enough:
        return None
    timing = baud.fastest(design.timings, figures["clock_mhz"])
    assert timing is not None
    stored.restore(design.folder)
    design.save_info(timing)
    figures |= {"notes": tuple(figures["notes"]), "reused": True}
    return Bitstream(design.folder / request.family.bitstream, **figures)


def count_resources(rtl: Path, board: Board, folder: Path) -> Resources:
    """What core and link take together, even beyond the chip. Nothing is placed or routed."""
    design = write_design(rtl, board, folder)
    family = design.family
    if not isinstance(family, OpenFamily):
        raise BadInput(f"Only the vendor's tools can count resources on {board.name}.")
    synthesise(design)
    return routing.resources(family, routing.nextpnr(family, folder, ["--pack-only"], "pack.log"))


def synthesise(design: Design) -> None:
    family, folder = design.family, design.folder
    assert isinstance(family, OpenFamily)
    script = [f"read_verilog {' '.join(SOURCES)}", *family.synthesis()]
    script += ["blackbox =A:whitebox", "hierarchy -check -purge_lib", "stat"]
    with progress.task("Synthesising", 1):
        tools.yosys([*script, f"write_json {NETLIST}"], folder)


def _pack(design: Design, family: OpenFamily, timing: baud.Timing) -> None:
    family.pack(design.folder, timing.pll, Const(timing.step, timing.step_bits))
    for bulky in design.folder.glob("routed.*"):
        bulky.unlink()
    write_verilog(design, timing)
    design.save_info(timing)
