"""How soon `nearfab run` refuses a model that it cannot build.

python -m benchmarks.refusals
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import onnx
from keras import layers

from nearfab.core.onnx import write_onnx
from nearfab.nn.freeze import to_network


def classifier(*hidden: layers.Layer) -> keras.Model:
    return keras.Sequential([keras.Input((28, 28, 1)), *hidden, layers.Flatten(), layers.Dense(10)])


def write_models(folder: Path) -> None:
    classifier(layers.Conv2D(4, 3), layers.UpSampling2D()).save(folder / "unsupported.keras")
    wide = [layers.Conv2D(512, 3, activation="relu") for _ in range(5)]
    large = classifier(*wide)
    large.save(folder / "large.keras")
    write_onnx(to_network(large), folder / "large.onnx")
    for suffix in ("keras", "onnx"):
        (folder / f"cut.{suffix}").write_bytes((folder / f"large.{suffix}").read_bytes()[:100_000])
    small = to_network(classifier(layers.Conv2D(4, 3, activation="relu")))
    write_onnx(small, path := folder / "unsupported.onnx")
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Sin"
    onnx.save(model, path)
    print(f"The large model has {large.count_params():,} parameters.")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_models(Path(scratch))
        for model in sorted(Path(scratch).iterdir()):
            before = sum(os.times()[2:4])
            command = [sys.executable, "-m", "nearfab", "run", "--model", model.name]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            seconds = sum(os.times()[2:4]) - before
            print(f"{model.name}: exit status {done.returncode} after {seconds:.1f} CPU s")
            print(f"    {done.stderr.strip().splitlines()[-1]}")


if __name__ == "__main__":
    main()
