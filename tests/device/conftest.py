"""These tests run on the board at --port, or else on a simulated one behind a pseudo-terminal.

NEARFAB_OUT names the run whose bitstream the board has. With a port the default is build/default;
without one it is a small design that is made on the spot.
"""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest

from nearfab.board.driver import Device
from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import load_board
from nearfab.core.network import Network
from nearfab.core.onnx import read_onnx
from nearfab.runner import artifacts, result
from nearfab.shell.design import write_design
from nearfab.sim.core import CoreSimulation
from nearfab.sim.pseudo_terminal import serve
from tests.hardware import cores
from tests.strategies import random_images

# A simulation on a busy machine is slow by the wall clock.
SIMULATED_TIMEOUT = 60


@dataclass
class Bench:
    port: str
    device_file: Path
    timeout: float
    network: Network
    cycles: dict[str, int]


@pytest.fixture(scope="module")
def bench(port, tmp_path_factory):
    if out := os.environ.get("NEARFAB_OUT", port and "build/default"):
        folder, board = artifacts.bitstream(Path(out))
        network = read_onnx(
            Path(out, "quantized.onnx"), DeviceInfo.load(folder / DEVICE_FILE).shape
        )
        cycles = result.existing(Path(out)).record("compile").sections["firmware"]
    else:
        folder, board, network = (
            tmp_path_factory.mktemp("d"),
            load_board("icebreaker"),
            cores.network(),
        )
        cores.compile_for(board, folder)
        cycles = vars(CoreSimulation(folder).run(random_images(network.input_shape, 32)))
        write_design(folder, board, folder, latency_cycles=cycles["latency_cycles"])
    with nullcontext(port) if port else serve(folder, board) as path:
        yield Bench(path, folder / DEVICE_FILE, 4 if port else SIMULATED_TIMEOUT, network, cycles)


@pytest.fixture
def device(bench):
    with Device.open(bench.port, bench.device_file, bench.timeout) as device:
        yield device
