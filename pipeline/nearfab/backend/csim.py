"""C simulation of the Vitis project. It runs in processes of its own, because assertions abort."""

import math
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from nearfab.core import progress
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.network import format_shape
from nearfab.sim.native import find_compiler

PROJECT = "nearfab"
_FLAGS = ("-std=c++14", "-w", '-DWEIGHTS_DIR="firmware/weights"')
_IMAGES_A_RUN = 64


def simulate(folder: Path, images: NDArray, optimization: str = "-O1") -> NDArray[np.float64]:
    """The logits of the project in `folder`, which stays as it is."""
    config = yaml.safe_load((folder / "hls4ml_config.yml").read_text())
    (shape,), (logits,) = config["InputShapes"].values(), config["OutputShapes"].values()
    if list(images.shape[1:]) != shape:
        raise BadInput(f"The project in {folder} takes images of {format_shape(shape)}.")
    cores = os.cpu_count() or 1
    batches = np.array_split(images, min(max(len(images) // _IMAGES_A_RUN, cores), len(images)))
    with (
        tempfile.TemporaryDirectory() as scratch,
        progress.task("Simulating the C++", len(images)) as advance,
    ):
        program, source = Path(scratch, "csim"), Path(__file__).with_suffix(".cpp")
        includes = ("-I.", "-Ifirmware/ap_types")
        _run([find_compiler(), *_FLAGS, optimization, *includes, source, "-o", program], folder)

        def run(number: int, batch: NDArray) -> NDArray[np.float64]:
            results, sizes = Path(scratch, str(number)), (math.prod(shape), math.prod(logits))
            _run([program, *map(str, sizes), results], folder, batch.astype(np.float64).tobytes())
            advance(len(batch))
            return np.fromfile(results)

        with ThreadPoolExecutor(cores) as pool:
            found = list(pool.map(run, range(len(batches)), batches))
    return np.concatenate(found).reshape(len(images), -1)


def _run(command: list[str | Path], folder: Path, given: bytes = b"") -> None:
    """A warning about a stream fails too: one that runs dry or stays full hangs in hardware."""
    done = subprocess.run(
        command, cwd=folder, input=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    lines = done.stdout.decode(errors="replace").splitlines()
    if done.returncode or any(line.startswith(("WARNING: Hls::", "ERROR")) for line in lines):
        complaints = [line for line in lines if "error" in line.lower()] or lines
        complaint = complaints[0] if complaints else f"exit status {done.returncode}"
        raise GateFailed(f"C simulation of the Vitis project failed: {complaint[:400]}")
