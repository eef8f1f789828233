"""Captures two classes from the simulated camera of a finished run, and trains on them.

python -m benchmarks.capture RUN_FOLDER NEW_FOLDER
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.data import LoadedDataset
from nearfab.inference import scenes
from nearfab.runner.folder import DATASET
from nearfab.sim.board import view_of

_NEARFAB = [sys.executable, "-m", "nearfab"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--stage", default="run", help="how far to take the captured images")
    arguments = parser.parse_args()
    run, folder, count = Path(arguments.run), arguments.folder, arguments.count
    dataset, out = LoadedDataset.load(run / DATASET), ["--out", str(run)]
    view = view_of(DeviceInfo.load(run / "bitstream" / DEVICE_FILE))
    (folder / "shown").mkdir(parents=True)
    for label, name in enumerate(dataset.classes[:2]):
        shown = dataset.test.images[dataset.test.labels == label][: 4 * count]
        files = [str(folder / "shown" / f"{label}-{number}.png") for number in range(len(shown))]
        for file, image in zip(files, shown, strict=True):
            Image.fromarray(image.squeeze()).save(file)
        command = [*_NEARFAB, "simulate", *out, *files]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as board:
            assert board.stdout
            try:
                options = ["--port", board.stdout.readline().strip(), "--label", name]
                options += ["--to", str(folder / "seen"), "--count", str(count), "--interval", "0"]
                subprocess.run([*_NEARFAB, "capture", *out, *options], check=True)
            finally:
                board.terminate()
        pictures = scenes([*files], shown, dataset.preparation)
        expected = {view.scaled(view.scene(picture)).tobytes() for picture in pictures}
        saved = [
            np.array(Image.open(path)).tobytes() for path in (folder / "seen" / name).iterdir()
        ]
        exact = sum(frame in expected for frame in saved)
        print(f"{exact} of {len(saved)} equal the scaler's reference; {len(set(saved))} distinct")
    data = ["--data", str(folder / "seen"), "--out", str(folder / "run")]
    subprocess.run([*_NEARFAB, arguments.stage, *data], check=True)


if __name__ == "__main__":
    main()
