"""A finished run's link on the simulated board: its rate, and seeded faults on its wires.

python -m benchmarks.link RUN_FOLDER
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.device import check, faults
from nearfab.board.driver import Device
from nearfab.board.pipes import SpiPipe
from nearfab.core import reference
from nearfab.core.onnx import read_onnx
from nearfab.runner import artifacts
from nearfab.runner.folder import DATASET
from nearfab.sim.board import TIMEOUT
from nearfab.sim.connect import simulate
from nearfab.stages.gates import mismatches
from tests.hardware.faults import RoughWires


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--faults", type=int, default=1000)
    arguments = parser.parse_args()
    folder, board = artifacts.bitstream(arguments.run)
    images = np.load(arguments.run / DATASET / "test_images.npy")
    images = np.random.default_rng(0).permutation(images)[: arguments.images]
    network = read_onnx(arguments.run / "quantized.onnx", images.shape[1:])
    check(folder, board, "rtl", network, images)
    if not arguments.faults:
        return
    faults(folder, network, images, arguments.faults)
    simulated = simulate(folder, board, "rtl")
    if simulated.info.host == "spi":
        wires = RoughWires(simulated, seed=0)
        device = Device(SpiPipe(wires.transfer, simulated.now), simulated.info, TIMEOUT)
        wrong = mismatches(device.logits(images), reference.logits(network, images))
        print(f"{wires.faults} slipped bits and broken bytes: {wrong} of {len(images)} differ")


if __name__ == "__main__":
    main()
