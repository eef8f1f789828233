"""nearfab's two simulators beside CXXRTL and Verilator: python -m benchmarks.simulators RUN

RUN is a finished run with a streaming core for an iCE40. Two jobs are timed, as the pipeline has
them: its core's Verilog at full rate, and its synthesised netlist behind the serial line. Every
simulator gets the same harness, and must give the reference's logits.
"""

import argparse
import ctypes
import os
import re
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from nearfab.board.driver import Device
from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import Board
from nearfab.core.files import HW
from nearfab.core.ports import CORE_MODULE, CORE_VERILOG, VECTORS
from nearfab.runner import artifacts
from nearfab.sim import compiled, gate_level, native
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from nearfab.sim.core import CoreSimulation
from nearfab.toolchain import tools

CORE_IMAGES, NETLIST_IMAGES = 64, 10

PLL = """
module through(input PACKAGEPIN, REFERENCECLK, RESETB, BYPASS, output PLLOUTGLOBAL, LOCK);
    parameter FEEDBACK_PATH = 0, DIVR = 0, DIVF = 0, DIVQ = 0, FILTER_RANGE = 0;
    assign PLLOUTGLOBAL = PACKAGEPIN, LOCK = 1;
endmodule
"""
CXXRTL = """
#include "model.h"
template <size_t N> uint32_t &word(cxxrtl::value<N> &port) { return port.data[0]; }
template <size_t N> uint32_t &word(cxxrtl::wire<N> &port) { return port.curr.data[0]; }
"""
BOARD = """
#include "board.h"
#include "design.h"
struct Netlist : Board {
    Design design;
    void cycle() override { *design.rx = pins.rx, design.tick(), pins.tx = *design.tx; }
    void spi_edge() override {}
};
extern "C" Board *board_open() { return new Netlist; }
"""

Build = Callable[[str, str, Path, Path], Path]
"""From Verilog, its top module, a harness and a scratch folder, to a library."""


def seconds() -> float:
    return sum(os.times()[:4])


def adapter(verilog: str, header: str, model: str, port: str, step: str) -> str:
    """A `Design` as the harnesses expect it. `port` is a format for the model's member."""
    ports = re.findall(r"^ *(input|output) (?:\[\d+:0\] )?(\w+);", verilog, re.M)
    (clock,) = {"clk", "oscillator"} & {name for _, name in ports}
    member = {name: port.format(name, name.replace("_", "__")) for _, name in ports}
    lines = [f"{member[name]} = *{name};" for way, name in ports if way == "input"]
    lines += [f"{member[clock]} = {level}, {step};" for level in (0, 1)]
    lines += [f"*{name} = {member[name]};" for way, name in ports if way == "output"]
    words = "".join(f"uint32_t {name}[1] = {{}};" for _, name in ports)
    return f"{header}\nstruct Design {{ {model} m; {words} void tick() {{ {''.join(lines)} }} }};"


def flags(folder: Path) -> list[str]:
    return ["-DHAS_PROGRAM=0", f"-I{folder}", f"-I{HW / 'sim'}"]


def with_cxxrtl(verilog: str, top: str, harness: Path, folder: Path) -> Path:
    (folder / "design.v").write_text(verilog)
    tools.yosys(["read_verilog design.v", "write_cxxrtl -g0 model.h"], folder)
    model = f"cxxrtl_design::p_{top.replace('_', '__')}"
    # A second step brings the outputs up to date after the edge.
    step = "m.step(), m.step()"
    text = adapter(verilog, CXXRTL, model, "word(m.p_{1})", step)
    (folder / "design.h").write_text(text.replace(f"= 0, {step}", "= 0, m.step()"))
    runtime = tools.yosys_share() / "include/backends/cxxrtl/runtime"
    options = ["-O1", "-DNDEBUG", f"-I{runtime}", *flags(folder)]
    native.compile_cpp([*options, "-shared", str(harness), "-o", "library.so"], folder)
    return folder / "library.so"


def with_verilator(verilog: str, top: str, harness: Path, folder: Path) -> Path:
    (folder / "design.v").write_text(verilog)
    text = adapter(verilog, '#include "Vdesign.h"', "Vdesign", "m.{0}", "m.eval()")
    (folder / "design.h").write_text(text)
    command = ["verilator", "--cc", "--exe", "--build", "-O3", "-Wno-fatal", "--x-initial", "0"]
    command += ["-CFLAGS", " ".join(["-fPIC", "-std=c++17", *flags(folder)]), "-LDFLAGS", "-shared"]
    command += ["-o", "library.so", "design.v", str(harness)]
    tools.run_logged("Verilator", command, folder, "verilator.log")
    return folder / "obj_dir/library.so"


def with_ours(verilog: str, top: str, harness: Path, folder: Path) -> Path:
    for header in (HW / "sim").glob("*.h"):
        (folder / header.name).write_text(header.read_text())
    return compiled.build([verilog], top, harness, {"HAS_PROGRAM": 0}, mostly_idle=top == "top")


BUILDS: dict[str, Build] = {
    "compiled": with_ours,
    "Verilator": with_verilator,
    "CXXRTL": with_cxxrtl,
}


def flattened(reading: list[str], top: str, folder: Path) -> str:
    """One module with no cells in it, which all the simulators can read."""
    script = [*reading, f"hierarchy -top {top}", "proc -norom", "flatten -noscopeinfo"]
    script += ["opt_expr -mux_bool -undriven", "opt_clean -purge", "memory_collect"]
    tools.yosys([*script, "setundef -zero", "write_verilog -noattr flat.v"], folder)
    return (folder / "flat.v").read_text()


def core_job(run: Path, build: Build, folder: Path) -> Callable[[], float]:
    verilog = (run / "rtl" / CORE_VERILOG).read_text()
    (folder / "core.v").write_text(verilog + compiled.cell_models(verilog))
    flat = flattened(["read_verilog core.v"], CORE_MODULE, folder)
    library = build(flat, CORE_MODULE, HW / "sim/core.cpp", folder)
    with mock.patch.object(compiled, "build", return_value=library):
        simulation = CoreSimulation(run / "rtl")

    def simulate() -> float:
        images, logits = vectors(run, CORE_IMAGES)
        results = simulation.run(images)
        assert (results.logits == logits).all()
        return results.interval_cycles * CORE_IMAGES

    return simulate


def netlist_job(run: Path, build: Build | None, folder: Path) -> Callable[[], float]:
    bitstream, board = artifacts.bitstream(run)
    info = DeviceInfo.load(bitstream / DEVICE_FILE)
    if build is None:
        simulated = gate_level.simulate_netlist(bitstream, board)
    else:
        library = ctypes.CDLL(str(netlist_library(bitstream, board, build, folder)))
        library.board_open.restype = ctypes.c_void_p
        simulated = SimulatedBoard(library, library.board_open(), info)

    def simulate() -> float:
        images, logits = vectors(run, NETLIST_IMAGES)
        began = simulated.now()
        assert (Device(simulated, info, TIMEOUT).logits(images) == logits).all()
        return (simulated.now() - began) * info.clock_mhz * 1e6

    return simulate


def netlist_library(bitstream: Path, board: Board, build: Build, folder: Path) -> Path:
    (folder / "pll.v").write_text(PLL)
    (folder / "board.cpp").write_text(BOARD)
    reading = gate_level.read_netlist(bitstream, board, folder)
    reading += ["read_verilog pll.v", "chtype -map SB_PLL40_PAD through"]
    return build(flattened(reading, "top", folder), "top", folder / "board.cpp", folder)


def vectors(run: Path, count: int) -> tuple[Any, Any]:
    with np.load(run / "rtl" / VECTORS) as saved:
        chosen = np.arange(count) % len(saved["images"])
        return saved["images"][chosen], saved["logits"][chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--limit", type=int, default=120, help="CPU seconds for any one process")
    parser.add_argument("--only", default="", help="the rows whose names contain this")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CPU, (arguments.limit, arguments.limit))
    jobs: dict[str, Any] = {f"Core | {n}": partial(core_job, build=b) for n, b in BUILDS.items()}
    for name, build in {"event-driven": None, **BUILDS}.items():
        jobs[f"Netlist | {name}"] = partial(netlist_job, build=build)
    print("| Job | Simulator | Build, CPU s | Run, CPU s | M cycles/s |\n|---|---|--:|--:|--:|")
    for name in (name for name in jobs if arguments.only in name):
        with tempfile.TemporaryDirectory() as scratch:
            # Nothing comes from an earlier build.
            with mock.patch.object(native, "cache_folder", return_value=Path(scratch)):
                began = seconds()
                try:
                    simulate = jobs[name](arguments.run.absolute(), folder=Path(scratch))
                except tools.ToolFailed as failure:
                    print(f"| {name} | stopped: {failure.complaint} | | |", flush=True)
                    continue
            built, cycles, ran = seconds(), simulate(), seconds()
        figures = (built - began, ran - built, cycles / (ran - built) / 1e6)
        print(f"| {name} | {' | '.join(f'{figure:.3g}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
