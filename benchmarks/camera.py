"""Seeded faults of a simulated sensor: python -m benchmarks.camera [--run RUN] [--faults N]

Without a run, a small stand-in core, whose logits depend on every pixel, is behind each sensor.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nearfab.board.driver import Device
from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.onnx import read_onnx
from nearfab.core.settings.device import CameraName, DeviceSettings
from nearfab.runner import artifacts
from nearfab.shell.design import write_design
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from nearfab.sim.connect import simulate
from tests.hardware.fake_core import StandIn
from tests.hardware.sensor_faults import Campaign

Subject = tuple[SimulatedBoard, Callable[[Any], Any]]


def stand_in(camera: CameraName, folder: Path) -> Subject:
    core = StandIn(shape=(28, 28, 3), logit_bytes=3) if camera == "ov7670" else StandIn((28, 28, 1))
    settings = DeviceSettings(camera=camera)
    write_design(core.write(folder), load_board("icebreaker"), folder, settings, core.latency)
    return SimulatedBoard.from_verilog(folder), core.logits


def of_run(run: Path) -> Subject:
    board = simulate(*artifacts.bitstream(run), "rtl")
    return board, partial(reference.logits, read_onnx(run / "quantized.onnx", board.info.shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="a finished run with a camera")
    parser.add_argument("--camera", choices=("ov7670", "hm01b0"), default="hm01b0")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--outages", type=int, default=30, help="how many of them are outages")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        board, logits = of_run(asked.run) if asked.run else stand_in(asked.camera, Path(scratch))
    tally = Campaign(board, logits, asked.seed).run(asked.faults, asked.outages)
    print(tally, Device(board.host_pipe(), board.info, TIMEOUT).camera_status(), sep="\n")
    print(f"{board.now():.1f} simulated seconds, {time.process_time():.0f} CPU seconds")
    raise SystemExit(bool(tally.failures))


if __name__ == "__main__":
    main()
