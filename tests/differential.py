"""One network down every path from quantized.onnx, for the tests and the benchmark."""

import contextlib
import io

import numpy as np
import onnx

from nearfab.backend.convert import convert
from nearfab.backend.csim import simulate
from nearfab.backend.rewrites import for_parser
from nearfab.backend.vitis import write_project
from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.onnx import read_onnx, write_onnx
from tests.executors import qonnx_logits
from tests.strategies import EXTRA_BLOCKS, random_images, random_network

IMAGES = 12
_TARGETS = (
    {"board": "icebreaker"},
    {"board": "ulx3s-85f", "max_multipliers": 40},
    {"board": "icebreaker", "max_multipliers": 16},
)


def disagreements(network, folder, target=_TARGETS[0]):
    """The names of the implementations that differ from the reference on any logit."""
    path, images = folder / "quantized.onnx", random_images(network.input_shape, IMAGES, seed=1)
    write_onnx(network, path)
    read = read_onnx(path, network.input_shape)
    with contextlib.redirect_stdout(io.StringIO()):
        model = convert(for_parser(read), "Amaranth", output_dir=str(folder / "rtl"), **target)
        model.compile()
        plan = model.accelerator.plan
        write_project(read, folder / "hls", load_board(target["board"]), plan, images)
    found = {
        "qonnx": qonnx_logits(onnx.load(path), images),
        "C": simulate(folder / "hls", images, "-O0"),
        "RTL": model.predict(images),
        "RTL with stalls": model.accelerator.simulation.run(images, 0.3, 0.9).logits,
    }
    expected = reference.logits(network, images)
    return [name for name, logits in found.items() if not np.array_equal(logits, expected)]


def random_disagreements(seed, folder):
    network = random_network(seed, extra=EXTRA_BLOCKS)
    return disagreements(network, folder, _TARGETS[seed % len(_TARGETS)])
