"""Opens the board that runs a bitstream: a real one at a port, or else a simulated one."""

from pathlib import Path

from nearfab.board.driver import Device
from nearfab.board.protocol import DEVICE_FILE
from nearfab.core.board import Board
from nearfab.sim import gate_level
from nearfab.sim.board import TIMEOUT, SimulatedBoard
from nearfab.sim.memories import Memories


def open_device(
    folder: Path, board: Board, port: str | None = None, level: str = "rtl", timeout: float = 4
) -> Device:
    """`folder` is a run's bitstream folder. `timeout` is for a real board."""
    if port is not None:
        return Device.open(port, folder / DEVICE_FILE, timeout)
    simulated = simulate(folder, board, level)
    return Device(simulated.host_pipe(), simulated.info, TIMEOUT)


def simulate(folder: Path, board: Board, level: str) -> SimulatedBoard:
    if level == "rtl":
        return SimulatedBoard.from_verilog(folder, Memories.for_design(folder, board))
    return gate_level.simulate(folder, board)
