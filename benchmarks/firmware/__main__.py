"""python -m benchmarks.firmware [yardstick] [peer] [shapes] [planner] [checking]

Prints Markdown tables, by default all of them. `peer` installs NNgen into an environment of its
own under build/, and needs Verilator and Icarus Verilog.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.firmware import designs
from benchmarks.firmware.designs import Design, compile_design, heading, row
from nearfab.accelerator.planner import find_plan
from nearfab.core import reference
from nearfab.core.network import Network
from nearfab.shell.bitstream import build_bitstream, count_resources
from nearfab.sim.core import CoreSimulation
from nearfab.toolchain import tools
from nearfab.toolchain.families.ecp5 import Ecp5

WORK = Path("build/benchmarks/firmware")
NNGEN = "nngen==1.3.4"
NNGEN_PARALLELISM = {10: (1, 1), 40: (1, 4), 80: (1, 8), 148: (4, 4)}
"""par_ich and par_och, by the multipliers that NNgen then builds."""


def folder(*names: object) -> Path:
    path = WORK.joinpath(*map(str, names))
    path.mkdir(parents=True, exist_ok=True)
    return path


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def routed(cases: list[tuple[str, Network, str]]) -> None:
    heading(
        *("Network", "Board", "Frames/s", "MHz", "Interval", "Latency", "Multipliers", "Busy"),
        *("LUTs", "DSPs", "Block RAMs", "Mismatches", "CPU s"),
    )
    for name, model, board in cases:
        started = cpu_seconds()
        design = compile_design(model, board, folder(name, board))
        built = build_bitstream(design.rtl, design.board, folder(name, board, "bitstream"))
        interval, plan = design.simulated.interval_cycles, design.plan
        row(
            *(name, board, int(built.clock_mhz * 1e6 / interval), f"{built.clock_mhz:.1f}"),
            *(interval, design.simulated.latency_cycles, plan.multipliers),
            *(f"{plan.multipliers_busy:.0%}", built.luts, built.dsps, built.brams),
            *(design.mismatches, round(cpu_seconds() - started)),
        )


def yardstick() -> None:
    routed([("yardstick", designs.yardstick(), board) for board in ("ulx3s-85f", "icebreaker")])


def shapes() -> None:
    networks = designs.varied()
    names = ("three-conv", "padded", "separable", "odd-kernels")
    routed([(name, networks[name], "icebreaker") for name in names])


def core_resources(design: Design) -> tuple[int, int, int]:
    """LUTs, DSPs and block RAMs after packing, less what the board file reserves for the link."""
    used = count_resources(
        design.rtl, design.board, folder(design.rtl.parent.relative_to(WORK), "packed")
    )
    chip = design.board.chip
    return used.luts - chip.reserved_luts, used.dsps, used.brams - chip.reserved_brams


def peer() -> None:
    python = folder("nngen").absolute() / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", WORK / "nngen"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", NNGEN], check=True)
    script = Path(__file__).with_name("nngen_peer.py")
    heading("Cap", "NNgen's cycles", "Interval", "Speed-up", "Multipliers", "Busy", "Mismatches")
    for cap, parallelism in NNGEN_PARALLELISM.items():
        command = [str(python), "-P", str(script), *map(str, parallelism)]
        cycles = int(tools.run_logged("NNgen", command, folder("peer", cap), "log").split()[-1])
        design = compile_design(
            designs.yardstick(), "ulx3s-85f", folder("capped", cap), max_multipliers=cap
        )
        interval, plan = design.simulated.interval_cycles, design.plan
        busy = plan.multipliers_busy * plan.interval_cycles / interval
        speed_up = f"{cycles / interval:.1f}x"
        row(cap, cycles, interval, speed_up, plan.multipliers, f"{busy:.0%}", design.mismatches)

    heading("10 multipliers on ECP5", "LUTs", "DSPs", "Block RAMs")
    smallest = compile_design(
        designs.yardstick(), "ulx3s-85f", folder("capped", 10), max_multipliers=10
    )
    row("nearfab", *core_resources(smallest))
    place = folder("peer", 10)
    tools.yosys(["read_verilog nngen.v", "synth_ecp5 -top nngen -json nngen.json"], place)
    log = Ecp5.nextpnr.run(["--85k", "--json", "nngen.json", "--pack-only"], place)
    sites = ("TRELLIS_COMB", "MULT18X18D", "DP16KD")
    row("NNgen", *(int(re.findall(rf"{site}:\s+(\d+)/", log)[-1]) for site in sites))


def planner() -> None:
    heading(
        *("Network", "Board", "Planning, s", "Interval", "LUTs", "LUT error", "DSPs"),
        *("Block RAMs", "Mismatches"),
    )
    for number, (name, model) in enumerate(designs.varied().items()):
        on_ecp5 = name in ("lenet5", "colour") or number % 3 == 0
        board = "ulx3s-25f" if on_ecp5 else "icebreaker"
        # A smaller design than the default tests the model as well, and synthesises sooner.
        goal = {"logic_share": 0.3} if on_ecp5 else {}
        design = compile_design(model, board, folder("planner", name), **goal)
        started = time.process_time()
        plan = design.plan
        find_plan(model, plan.chip)
        seconds = time.process_time() - started
        luts, dsps, brams = core_resources(design)
        row(
            *(name, board, f"{seconds:.2f}"),
            f"{plan.interval_cycles:,} / {design.simulated.interval_cycles:,}",
            *(f"{plan.luts:,} / {luts:,}", f"{plan.luts / luts - 1:+.0%}"),
            *(f"{plan.dsps} / {dsps}", f"{plan.brams} / {brams}", design.mismatches),
        )


def checking() -> None:
    model = designs.yardstick()
    images = designs.random_images(model, 10_000)
    heading("10,000 yardstick images", "CPU s", "Images a CPU second", "Mismatches")
    started = time.process_time()
    expected = reference.logits(model, images)
    seconds = time.process_time() - started
    row("Integer reference", f"{seconds:.1f}", round(len(images) / seconds), "")
    for board in ("icebreaker", "ulx3s-85f"):
        simulation = CoreSimulation(compile_design(model, board, folder("yardstick", board)).rtl)
        started = time.process_time()
        wrong = int((simulation.run(images).logits != expected).any(axis=1).sum())
        seconds = time.process_time() - started
        row(f"RTL for {board}", f"{seconds:.1f}", round(len(images) / seconds), wrong)


def main() -> None:
    tables = {table.__name__: table for table in (yardstick, peer, shapes, planner, checking)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tables", nargs="*")
    for name in parser.parse_args().tables or tables:
        if name not in tables:
            parser.error(f"there is no table {name!r}")
        tables[name]()


if __name__ == "__main__":
    main()
