"""A finished run's design on the simulated board: exactness, rates, counters, faults, portability.

python -m benchmarks.device RUN_FOLDER
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from nearfab.accelerator.planner import find_plan
from nearfab.board.driver import transit_seconds
from nearfab.core import reference
from nearfab.core.board import Board, load_board
from nearfab.core.dataset import Images
from nearfab.core.network import Network
from nearfab.core.onnx import read_onnx
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.runner import artifacts
from nearfab.runner.folder import DATASET
from nearfab.sim.board import SimulatedBoard
from nearfab.sim.connect import open_device
from nearfab.stages.gates import mismatches
from nearfab.toolchain import tools
from nearfab.toolchain.families import family_of
from tests.hardware.cores import flip_weight_bit
from tests.hardware.faults import run_faults

_IMAGES = 100
_FAULT_TIMEOUT = 0.004


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def check(folder: Path, board: Board, level: str, network: Network, images: Images) -> None:
    began = cpu_seconds()
    device = open_device(folder, board, level=level)
    opened, start = cpu_seconds(), device.pipe.now()
    wrong = mismatches(device.logits(images), reference.logits(network, images))
    rate, info, counters = len(images) / (device.pipe.now() - start), device.info, device.counters()
    core_rate = info.clock_mhz * 1e6 / counters.interval_cycles
    print(
        f"{level}: {wrong} of {len(images)} images differ; {rate:,.0f} frames/s, "
        f"{rate / min(core_rate, info.link_frames_per_second):.1%} of the lesser of the link's "
        f"{info.link_frames_per_second:,.0f} and the core's {core_rate:,.0f}; {counters}; "
        f"{opened - began:.1f} CPU s to prepare, {cpu_seconds() - opened:.1f} to run",
        flush=True,
    )


def faults(folder: Path, network: Network, images: Images, count: int) -> None:
    board = SimulatedBoard.from_verilog(folder)
    board.poll_seconds = 1e-4
    expected = reference.logits(network, images)
    outcomes, slowest = run_faults(board, images, expected, count, _FAULT_TIMEOUT)
    bound = _FAULT_TIMEOUT + 8 * transit_seconds(board.info)
    print(f"{count} faults: {dict(outcomes)}; named within {slowest:.3f} s of {bound:.3f} allowed")


def on_xilinx(network: Network, scratch: Path) -> None:
    plan = find_plan(network, load_board("arty-a7-35t").chip, FirmwareSettings(max_multipliers=32))
    plan.write(scratch)
    script = ["read_verilog core.v", "synth_xilinx -flatten -top nearfab_core -run :map_ffram"]
    log = tools.yosys([*script, "stat"], scratch)
    cells = {cell: int(n) for n, cell in re.findall(r"^ +(\d+) +(DSP48\w+|RAMB\w+)$", log, re.M)}
    tables = len(re.findall(r"mapping memory \S*multiply\S* via \$__XILINX_BLOCKRAM", log))
    print(f"synth_xilinx: {cells}, {tables} weight tables in block RAM; planned", end=" ")
    print(f"{plan.multipliers} multipliers, {plan.dsps} DSPs, {plan.brams} 18-kbit RAMs")
    lint = ["verilator", "--lint-only", "-Wno-fatal", "--top-module", "nearfab_core", "core.v"]
    said = subprocess.run(lint, cwd=scratch, capture_output=True, text=True).stderr
    kinds = sorted(set(re.findall(r"%Warning-(\w+)", said)))
    print(f"Verilator: {said.count('%Error')} errors; kinds of warning: {kinds}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--faults", type=int, default=1000)
    arguments = parser.parse_args()
    folder, board = artifacts.bitstream(arguments.run)
    images = np.load(arguments.run / DATASET / "test_images.npy")
    images = np.random.default_rng(0).permutation(images)[:_IMAGES]
    network = read_onnx(arguments.run / "quantized.onnx", images.shape[1:])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for level in ("rtl", "bitstream"):
            check(folder, board, level, network, images)
        if family_of(board).simulated_from == "bitstream":
            flipped = shutil.copytree(folder, scratch / "flipped")
            flip_weight_bit(flipped / "top.bin", scratch)
            print("With one weight bit flipped,", end=" ")
            check(flipped, board, "bitstream", network, images)
        on_xilinx(network, scratch)
    faults(folder, network, images, arguments.faults)


if __name__ == "__main__":
    main()
