"""The `Amaranth` backend of hls4ml: a ModelGraph in, a folded streaming accelerator out.

hls4ml loads this module for every one of its users, so nearfab's own are imported on first use.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hls4ml.backends.fpga.fpga_backend import FPGABackend
from hls4ml.model.flow import register_flow
from hls4ml.model.optimizer import model_optimizer
from hls4ml.writer.writers import Writer

if TYPE_CHECKING:
    from hls4ml.model import ModelGraph
    from numpy.typing import ArrayLike, NDArray

    from nearfab.backend.accelerator import Accelerator
    from nearfab.core.board import Board
    from nearfab.core.network import Shape

NAME = "Amaranth"
# The rest of hls4ml's passes for QONNX ignore zero points, and move scalings and quantizers past
# forks in the graph. These only turn constants into weights.
_QONNX_PASSES = [
    "reshape_constant",
    "padding_constant",
    "batch_norm_onnx_constant_parameters",
    "matmul_const_to_dense",
    "conv_to_conv_x_d",
    "conv_to_depthwise_conv_x_d",
]


class AmaranthWriter(Writer):
    def write_hls(self, model: ModelGraph) -> None:
        from nearfab.backend.accelerator import Accelerator

        model.accelerator = Accelerator(model)


class AmaranthBackend(FPGABackend):
    def __init__(self) -> None:
        super().__init__(NAME)
        self._qonnx_flow = register_flow("qonnx", _QONNX_PASSES, backend=NAME)
        self._default_flow = register_flow("ip", ["amaranth:prepare"], backend=NAME)

    def create_initial_config(
        self,
        board: str | Path | Board = "icebreaker",
        image_shape: Shape | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Also takes the `firmware` settings that the planner aims for."""
        from nearfab.core.settings.firmware import FirmwareSettings

        names = FirmwareSettings.model_fields
        goal = {name: options[name] for name in names if options.get(name) is not None}
        return {
            "Board": board,
            "ImageShape": image_shape and tuple(image_shape),
            "Firmware": goal,
            "IOType": "io_stream",
            "HLSConfig": {},
        }

    def get_default_flow(self) -> str:
        return self._default_flow

    @model_optimizer()
    def prepare(self, model: ModelGraph) -> bool:
        from nearfab.backend.graph import has_quant_nodes, quantize_constants, read_graph

        if has_quant_nodes(model):
            quantize_constants(model)
            model.apply_flow(self._qonnx_flow)
        else:
            model.apply_flow("optimize")
        read_graph(model)  # Refuses now, rather than at compile().
        return True

    def write(self, model: ModelGraph) -> None:
        self.writer.write_hls(model)

    def compile(self, model: ModelGraph) -> str:
        return str(self._written(model).simulation.library)

    def predict(self, model: ModelGraph, x: ArrayLike) -> NDArray:
        return self._written(model).predict(x)

    def build(self, model: ModelGraph) -> dict[str, Any]:
        """Makes the bitstream of the model as it is now."""
        self.write(model)
        return self._written(model).build()

    def _written(self, model: ModelGraph) -> Accelerator:
        if not hasattr(model, "accelerator"):
            self.write(model)
        return model.accelerator
