"""nearfab's rounding beside plain rounding, at each width, for the frozen model of a run.

python -m benchmarks.rounding RUN [--count N]
"""

from pathlib import Path

import numpy as np
import typer

from nearfab.core.onnx import read_onnx
from nearfab.data import LoadedDataset
from nearfab.quantize import calibration, posttraining
from nearfab.quantize.balancing import balance
from nearfab.quantize.fidelity import relative_error
from nearfab.quantize.pruning import remove_channels
from nearfab.quantize.widths import tensors
from nearfab.runner.folder import DATASET


def main(run: Path, count: int = 300) -> None:
    frozen, dataset = read_onnx(run / "frozen.onnx"), LoadedDataset.load(run / DATASET)
    random = np.random.default_rng(0)
    images, test = (random.permutation(split.images) for split in (dataset.train, dataset.test))
    images, test = images[: calibration.affordable_images(frozen, len(images))], test[:count]
    wanted = calibration.logits(frozen, test)
    lean = remove_channels(frozen, {conv.name: 0 for conv in frozen.convs}, images, unused=4)
    balanced = balance(lean, images)
    for bits in range(4, 9):
        widths = dict.fromkeys(tensors(lean), bits)
        results = {
            "plain": posttraining.round_plainly(lean, widths, images, narrow=False),
            "nearfab": posttraining.quantize(balanced, widths, images),
        }
        for name, result in results.items():
            logits = calibration.logits(result.network, test)
            same = np.mean(logits.argmax(axis=1) == wanted.argmax(axis=1))
            error = relative_error(wanted, logits)
            print(f"{bits} bits, {name}: the same class on {same:.1%}; logits off by {error:.1%}")


if __name__ == "__main__":
    typer.run(main)
