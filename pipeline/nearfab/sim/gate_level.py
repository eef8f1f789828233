"""Simulates what was built instead of its source: an iCE40's bitstream, or an ECP5's netlist."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import Board, PinGroup
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.peripherals import connected, pin_groups
from nearfab.sim import compiled, event_driven, icestorm, pads
from nearfab.sim.board import SIM, SimulatedBoard, baud_step_of
from nearfab.sim.memories import Memories
from nearfab.sim.netlist_cpp import Json
from nearfab.sim.vectors import check_vectors
from nearfab.toolchain import tools
from nearfab.toolchain.families import family_of
from nearfab.toolchain.families.base import NETLIST, STEP_CELL, OpenFamily


def check_possible(board: Board) -> None:
    if family_of(board).simulated_from == "bitstream":
        for name in ("iceunpack", "icebox_vlog"):
            tools.find_program(name, icestorm.ADVICE)
    elif not family_of(board).simulated_from:
        raise BadInput(f"--level bitstream is for iCE40 and ECP5; use --level rtl on {board.name}.")


def simulate(folder: Path, board: Board) -> SimulatedBoard:
    """`folder` is a run's bitstream folder."""
    check_possible(board)
    whole = family_of(board).simulated_from == "bitstream"
    reader = _read_bitstream if whole else read_netlist
    return _simulate(folder, board, reader)


def simulate_netlist(folder: Path, board: Board) -> SimulatedBoard:
    return _simulate(folder, board, read_netlist)


def check_netlist(folder: Path, board: Board, vectors: Path) -> None:
    """Synthesis can go wrong without a word, and no simulation of the Verilog would show it."""
    if not family_of(board).simulated_from or not vectors.exists():
        return
    check_vectors(
        simulate_netlist(folder, board),
        vectors,
        "The synthesised netlist",
        "If the Verilog is as compile left it, Yosys is at fault: report it, with its version.",
    )


def _simulate(
    folder: Path, board: Board, reader: Callable[[Path, Board, Path], list[str]]
) -> SimulatedBoard:
    info = DeviceInfo.load(folder / DEVICE_FILE)
    # After a tool's failure the scratch folder stays, because the message points at a log in it.
    scratch = Path(tempfile.mkdtemp(prefix="nearfab-"))
    script = [*reader(folder, board, scratch), "hierarchy -top top", *event_driven.FLATTEN]
    tools.yosys([*script, "write_json event_driven.json"], scratch)
    module = json.loads((scratch / "event_driven.json").read_bytes())["modules"]["top"]
    shutil.rmtree(scratch)

    cells = module["cells"]
    plls = [cells.pop(name) for name in list(cells) if "PLL" in cells[name]["type"]]
    if len(plls) != 1:
        raise GateFailed(f"The circuit has {len(plls)} PLLs instead of one.")
    if reader is _read_bitstream:
        _check_clock(plls[0], board, info)
    pins = plls[0]["connections"]
    clock = pins.get("PLLOUTGLOBAL") or pins["CLKOS"]
    memories = Memories.for_design(folder, board)
    board_pins = pads.take_pins(module, pins["LOCK"], pins.get("CLKOS2"))
    opened = event_driven.open_board(module, clock, memories, board_pins)
    return SimulatedBoard(*opened, info, memories)


def _read_bitstream(folder: Path, board: Board, scratch: Path) -> list[str]:
    info = DeviceInfo.load(folder / DEVICE_FILE)
    groups: list[PinGroup] = ["flash", *pin_groups(info)] if info.weights else pin_groups(info)
    wired = connected(board, info, info.classes)
    verilog = icestorm.recover(folder / family_of(board).bitstream, wired, scratch, groups)
    (scratch / "top.v").write_text(verilog + _ice40_models(verilog))
    return ["read_verilog top.v"]


def read_netlist(folder: Path, board: Board, scratch: Path) -> list[str]:
    netlist = Path(shutil.copy(folder / NETLIST, scratch))
    family = family_of(board)
    assert isinstance(family, OpenFamily)
    if family_of(board).simulated_from == "bitstream":
        models, libraries = _ice40_models(netlist.read_text()), ""
    else:
        models = (SIM / "ecp5.v").read_text() + (SIM / "pads.v").read_text()
        libraries = "-I+/lattice +/lattice/common_sim.vh +/lattice/ccu2c_sim.vh"
    (scratch / "models.v").write_text(models)
    # The netlist is from before routing, which may have changed the clock.
    (step, bits), table = baud_step_of(folder), family.lut_cell[1]
    return [
        f"read_json {NETLIST}",
        *(
            f"setparam -set {table} 16'd{0xFFFF * (step >> bit & 1)} top/{STEP_CELL}{bit}"
            for bit in range(bits)
        ),
        "chtype -map TRELLIS_IO nearfab_buffer",
        "delete t:SB_RGBA_DRV =A:blackbox"
        + "".join(f" ={kept} %d" for kept in ("*PLL*", *pads.CLOCK_CELLS)),
        f"read_verilog -defer {libraries} models.v",
    ]


def _ice40_models(design: str) -> str:
    """For all its cells but the PLL, whose outputs the simulator drives."""
    own = (SIM / "spram.v").read_text() + (SIM / "pads.v").read_text()
    return own + compiled.cell_models(own + design.replace("SB_PLL", ""))


def _check_clock(pll: Json, board: Board, info: DeviceInfo) -> None:
    """The bitstream's own PLL settings must be legal, and make the reported clock."""
    pins, family = pll["connections"], family_of(board)
    if (pins["RESETB"], pins["BYPASS"]) != (["1"], ["0"]):
        raise GateFailed("The bitstream's PLL is bypassed or held in reset.")
    for legal in family.plls():
        if all(int(pll["parameters"][name], 2) == n for name, n in legal.dividers.items()):
            if legal.mhz != info.clock_mhz:
                raise GateFailed(f"The bitstream runs at {legal.mhz} MHz, not {info.clock_mhz}.")
            return
    raise GateFailed("The bitstream's PLL settings are outside the data sheet's ranges.")
