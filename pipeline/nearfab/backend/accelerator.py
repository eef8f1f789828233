"""What the Amaranth backend makes of a ModelGraph."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from hls4ml.model import ModelGraph
from numpy.typing import ArrayLike, NDArray

from nearfab.accelerator.planner import find_plan
from nearfab.backend.graph import read_graph
from nearfab.core.board import Board, load_board
from nearfab.core.errors import BadInput
from nearfab.core.network import format_shape
from nearfab.core.reference import round_to
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.sim.core import CoreSimulation

PLAN = "plan.toml"


class Accelerator:
    """Plans the model as it is now, and writes its Verilog in the model's output folder."""

    def __init__(self, model: ModelGraph) -> None:
        config = model.config.config
        board = config["Board"]
        self.board = board if isinstance(board, Board) else load_board(board)
        self.folder = Path(config["OutputDir"]).absolute()
        self._reading = read_graph(model)
        goal = FirmwareSettings.parse(config["Firmware"], "Amaranth backend")
        self.plan = find_plan(self._reading.network, self.board.chip, goal)
        self.plan.write(self.folder)
        self.plan.save(self.folder / PLAN)

    @cached_property
    def simulation(self) -> CoreSimulation:
        return CoreSimulation(self.folder)

    def predict(self, x: ArrayLike) -> NDArray[np.float64]:
        """As with hls4ml's other backends, a single sample gives a single row."""
        network, order = self._reading.network, self._reading.input_order
        grid, values = network.input_format, np.asarray(x, np.float64)
        assert grid is not None
        if not values.size or values.size % order.size or np.isnan(values).any():
            raise BadInput(f"The model takes samples of {format_shape(order.shape[1:])} numbers.")
        low, beyond = np.ldexp([grid.low, grid.high + 1], grid.exponent)
        if not self._reading.rounds_input and (values.min() < low or values.max() >= beyond):
            raise BadInput(
                f"The input's type holds {low:g} to {beyond:g}, but the samples reach from "
                f"{values.min():g} to {values.max():g}: scale them, or widen the type."
            )
        samples = values.reshape(-1, order.size)[:, np.argsort(order.ravel())]
        integers = np.ldexp(round_to(grid, samples), -grid.exponent).astype(np.int64)
        logits = self.simulation.run(integers.reshape(-1, *network.input_shape)).logits
        return logits[0] if len(logits) == 1 else logits

    def build(self) -> dict[str, Any]:
        from nearfab.shell.bitstream import build_bitstream

        folder, cycles = self.folder / "bitstream", self.plan.latency_cycles
        return vars(build_bitstream(self.folder, self.board, folder, latency_cycles=cycles))
