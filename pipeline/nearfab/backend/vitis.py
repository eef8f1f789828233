"""Writes hls4ml's stock Vitis HLS project."""

from pathlib import Path

import numpy as np
import onnx
import yaml
from hls4ml.model import ModelGraph
from hls4ml.writer import VitisWriter

from nearfab.accelerator.plan import Plan
from nearfab.backend.convert import convert
from nearfab.backend.csim import PROJECT
from nearfab.backend.rewrites import for_vitis
from nearfab.core import reference
from nearfab.core.board import Board
from nearfab.core.dataset import Images
from nearfab.core.network import Network

_EDITS = {
    # The code is right for any stride. Only this assertion says otherwise.
    "firmware/nnet_utils/nnet_pooling_stream.h": (
        "assert(CONFIG_T::pool_height == CONFIG_T::stride_height && "
        "CONFIG_T::pool_width == CONFIG_T::stride_width);",
        "",
    ),
    # A depthwise kernel of one row would declare an array of none.
    "firmware/nnet_utils/nnet_sepconv2d_stream.h": (
        "line_buffer[CONFIG_T::filt_height - 1]",
        "line_buffer[MAX(CONFIG_T::filt_height - 1, 1)]",
    ),
    "build_opt.tcl": ("export     0", "export     1"),
}
"""Made in the project's own copies of hls4ml's files."""


def write_project(
    network: Network, folder: Path, board: Board, plan: Plan | None, images: Images
) -> None:
    """Each layer gets about as many multipliers as in `plan`, or else one for each unit.

    `images`, with the reference's logits, become the vectors of the project's test bench.
    """
    multipliers = {layer.name: layer.multipliers for layer in plan.layers} if plan else {}
    reuse = {
        conv.name: -(-conv.weights.size // multipliers[conv.name])
        for conv in network.convs
        if multipliers.get(conv.name)
    }
    model = convert(
        for_vitis(network),
        "Vitis",
        reuse,
        output_dir=str(folder),
        project_name=PROJECT,
        part=board.hls_part,
        clock_period=round(1000 / board.chip.clock_mhz, 3) if board.hls_part else None,
    )
    model.config.config["Stamp"] = "csim"  # hls4ml's is random, and would change the digest.
    _Writer().write_hls(model)
    for name, (old, new) in _EDITS.items():
        (folder / name).write_text((folder / name).read_text().replace(old, new))
    np.savetxt(folder / "tb_data/tb_input_features.dat", images.reshape(len(images), -1), "%d")
    logits = reference.logits(network, images)
    np.savetxt(folder / "tb_data/tb_output_predictions.dat", logits, "%.17g")


class _Writer(VitisWriter):
    def write_yml(self, model: ModelGraph) -> None:
        """hls4ml's own imports TensorFlow, and pickles the model into the file."""
        folder, config = Path(model.config.get_output_dir()), model.config.config
        onnx.save(config["OnnxModel"], folder / "model.onnx")
        portable = config | {"OnnxModel": "model.onnx", "OutputDir": "."}
        (folder / "hls4ml_config.yml").write_text(yaml.safe_dump(portable))
