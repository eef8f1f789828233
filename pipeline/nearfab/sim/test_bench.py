"""Makes a compiled core ready for a user's own design: test vectors, and a bench that runs them."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.files import HW
from nearfab.core.ports import CORE_PORTS, CORE_VERILOG, VECTORS, CorePorts
from nearfab.sim import compiled


def write_test_bench(folder: Path, images: NDArray[Any], logits: NDArray[Any]) -> None:
    """Adds to the folder of core.v. `logits` are the reference's real values for `images`."""
    ports = CorePorts.model_validate_json((folder / CORE_PORTS).read_bytes())
    rows, columns, channels = ports.shape
    np.savez_compressed(folder / VECTORS, images=images, logits=logits)
    _write_hex(folder / "pixels.hex", images.reshape(-1, channels), ports.sample_bytes)
    integers = np.ldexp(logits, -ports.logit_exponent)
    _write_hex(folder / "logits.hex", integers.reshape(-1, 1), ports.logit_bytes)
    sizes = {
        "FRAMES": len(images),
        "PIXELS": rows * columns,
        "CLASSES": ports.classes,
        "PIXEL_BITS": 8 * channels * ports.sample_bytes,
        "LOGIT_BITS": 8 * ports.logit_bytes,
    }
    (folder / "sizes.vh").write_text("".join(f"localparam {k} = {n};\n" for k, n in sizes.items()))
    shutil.copyfile(HW / "ip" / "testbench.v", folder / "testbench.v")
    if models := compiled.cell_models((folder / CORE_VERILOG).read_text()):
        credit = "// For simulation only: Yosys's models (ISC licence) of the cells in core.v."
        (folder / "cell_models.v").write_text(f"{credit}{models}\n")


def _write_hex(path: Path, beats: NDArray[Any], sample_bytes: int) -> None:
    """One beat a line, with its first sample in the low bytes."""
    digits = beats.astype("<i8")[..., None].view(np.uint8)[..., :sample_bytes]
    lines = digits.reshape(len(beats), -1)[:, ::-1]
    path.write_text(lines.tobytes().hex("\n", lines.shape[1]) + "\n")
