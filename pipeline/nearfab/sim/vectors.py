"""Holds a simulated board to the test vectors that compile left."""

from pathlib import Path

import numpy as np

from nearfab.board.driver import Device, DeviceError
from nearfab.core.errors import GateFailed
from nearfab.sim.board import TIMEOUT, SimulatedBoard

# Large images get fewer test vectors, so that the check ends before routing does.
_CYCLES = 2e6


def check_vectors(simulated: SimulatedBoard, vectors: Path, subject: str, advice: str) -> None:
    info = simulated.info
    image_cycles = info.clock_mhz * 1e6 / info.link_frames_per_second + info.latency_cycles
    count = max(1, int(_CYCLES / image_cycles))
    with np.load(vectors) as saved:
        images, expected = saved["images"][:count], saved["logits"][:count]
    try:
        logits = Device(simulated.host_pipe(), info, TIMEOUT).logits(images)
    except DeviceError as error:
        raise GateFailed(f"{subject} fails in simulation. {error}") from None
    if wrong := np.any(logits != expected, axis=1).sum():
        raise GateFailed(f"{subject} gets {wrong} of {len(expected)} test vectors wrong. {advice}")
