"""Makes a compiled core ready for a user's own design: test vectors, a bench, and a wrapper."""

import shutil
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from nearfab.core.files import HW
from nearfab.core.ports import (
    CORE_PORTS,
    CORE_VERILOG,
    RESIDENT_PROGRAM,
    STREAMED_PROGRAM,
    VECTORS,
    CorePorts,
)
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
    if ports.program:
        sizes["WORD_BITS"] = 8 * ports.program.word_bytes
        for name in (RESIDENT_PROGRAM, STREAMED_PROGRAM):
            words = np.fromfile(folder / name, np.uint8).reshape(-1, ports.program.word_bytes)
            _write_hex((folder / name).with_suffix(".hex"), words, 1)
            sizes[f"{Path(name).stem.upper()}_WORDS"] = len(words)
    lines = [f"localparam {name} = {size};\n" for name, size in sizes.items()]
    (folder / "sizes.vh").write_text("".join(lines) + "`define PROGRAM\n" * bool(ports.program))
    shutil.copyfile(HW / "ip" / "testbench.v", folder / "testbench.v")
    _write_framed(folder, ports)
    verilog = (folder / CORE_VERILOG).read_text()
    spram = (HW / "sim" / "spram.v").read_text() * ("SB_SPRAM" in verilog)
    if models := compiled.cell_models(verilog + spram) + spram:
        credit = "// For simulation only: the cells in core.v. The DSP is Yosys's (ISC licence).\n"
        (folder / "cell_models.v").write_text(f"{credit}{models}\n")


def _write_framed(folder: Path, ports: CorePorts) -> None:
    template = (HW / "ip" / "framed.v.jinja").read_text()
    verilog = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        pixels=ports.shape[0] * ports.shape[1],
        pixel_bits=8 * ports.shape[2] * ports.sample_bytes,
        logit_bits=8 * ports.logit_bytes,
        parts=("resident", "streamed") if ports.program else (),
        word_bits=ports.program and 8 * ports.program.word_bytes,
    )
    (folder / "framed.v").write_text(verilog)


def _write_hex(path: Path, beats: NDArray[Any], sample_bytes: int) -> None:
    """One beat a line, with its first sample in the low bytes."""
    size = 1 << (sample_bytes - 1).bit_length()
    digits = beats.astype(f"<i{size}")[..., None].view(np.uint8)[..., :sample_bytes]
    lines = digits.reshape(len(beats), beats.shape[1] * sample_bytes)[:, ::-1]
    path.write_text(lines.tobytes().hex("\n", lines.shape[1]) + "\n")
