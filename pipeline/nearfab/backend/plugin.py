"""The `Amaranth` backend of hls4ml: a ModelGraph in, a folded streaming accelerator out.

hls4ml loads this module for every one of its users, so nearfab's own are imported on first use.
"""

from __future__ import annotations

from functools import partial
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
        check_source: bool = True,
        **options: Any,
    ) -> dict[str, Any]:
        """Also takes the `firmware` settings that the planner aims for."""
        from nearfab.core.settings.firmware import FirmwareSettings

        names = FirmwareSettings.model_fields
        goal = {name: options[name] for name in names if options.get(name) is not None}
        return {
            "Board": board,
            "ImageShape": image_shape,
            "CheckSource": check_source,
            "Firmware": goal,
            "IOType": "io_stream",
            "HLSConfig": {},
        }

    def get_default_flow(self) -> str:
        return self._default_flow

    @model_optimizer()
    def prepare(self, model: ModelGraph) -> bool:
        from nearfab.backend.graph import has_quant_nodes, quantize_constants, read_graph
        from nearfab.backend.source import check_against_source, restore_options

        config = model.config.config
        # convert_from_config never calls create_initial_config.
        config |= {
            key: v for key, v in self.create_initial_config().items() if config.get(key) is None
        }
        config["ImageShape"] = config["ImageShape"] and tuple(config["ImageShape"])
        if has_quant_nodes(model):
            quantize_constants(model)
            model.apply_flow(self._qonnx_flow)
        else:
            restore_options(model)
            model.apply_flow("optimize")
        read_graph(model)  # Refuses now, rather than at compile().
        if config["CheckSource"]:
            check_against_source(model)
        # hls4ml asks a backend to predict and to build, but calls into its own C++ to trace.
        model.trace = partial(self.trace, model)
        return True

    def write(self, model: ModelGraph) -> None:
        self.writer.write_hls(model)

    def compile(self, model: ModelGraph) -> str:
        return str(self._written(model).simulation.library)

    def predict(self, model: ModelGraph, x: ArrayLike) -> NDArray:
        from nearfab.backend.graph import rounded_samples

        return self._written(model).predict(rounded_samples(model, x))

    def trace(self, model: ModelGraph, x: ArrayLike) -> tuple[NDArray, dict[str, NDArray]]:
        """The simulated core's outputs, and each layer's values from the exact reference."""
        from nearfab.backend.graph import has_quant_nodes, rounded_samples, trace_graph

        self.write(model)
        logits = self.predict(model, x)
        reading = trace_graph(model, typed=not has_quant_nodes(model))
        return logits, reading.evaluate(rounded_samples(model, x))[1]

    def build(self, model: ModelGraph, **hls_steps: Any) -> dict[str, Any]:
        """Makes the bitstream of the model as it is now. `csim` and the like have no effect."""
        self.write(model)
        return self._written(model).build()

    def _written(self, model: ModelGraph) -> Accelerator:
        if not hasattr(model, "accelerator"):
            self.write(model)
        return model.accelerator
