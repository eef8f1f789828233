"""Time and peak memory of each stage of finished runs, and of the commands that should be instant.

python -m benchmarks.timing RUN_FOLDER...
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from nearfab.runner.folder import DATASET

_LEARNING_AND_ROUTING = ("estimate", "train", "quantize", "bitstream")
_REPEATS = 5


def stage_table(folder: Path) -> None:
    report = json.loads((folder / "report.json").read_text())
    stages = {"data": report["run"]["data"], **report["stages"]}

    def row(name: str, entries: list[dict[str, Any]]) -> None:
        seconds, cpu = (sum(entry[key] for entry in entries) for key in ("seconds", "cpu_seconds"))
        memory = max(entry["peak_memory_mb"] for entry in entries)
        print(f"| {name} | {seconds:.1f} | {cpu:.1f} | {memory:,} |")

    print(f"\n| {folder.name} | Seconds | CPU seconds | Peak MB |\n|---|--:|--:|--:|")
    for name, entry in stages.items():
        row(name, [entry])
    row("all", list(stages.values()))
    rest = {name: entry for name, entry in stages.items() if name not in _LEARNING_AND_ROUTING}
    row(" + ".join(rest), list(rest.values()))


def command_table(folder: Path) -> None:
    last = list(json.loads((folder / "report.json").read_text())["stages"])[-1]
    with tempfile.TemporaryDirectory() as scratch:
        image = Path(scratch, "image.npy")
        np.save(image, np.load(folder / DATASET / "test_images.npy", mmap_mode="r")[0])
        commands: dict[str, list[str | Path]] = {
            "--help": ["--help"],
            f"{last}, with nothing to do": [last, "--out", folder],
            "report": ["report", "--out", folder],
            "predict": ["predict", "--out", folder, image],
        }
        print("\n| nearfab | Seconds | CPU seconds |\n|---|--:|--:|")
        for name, arguments in commands.items():
            times = [_timed(arguments) for _ in range(_REPEATS)]
            seconds, cpu = (statistics.median(column) for column in zip(*times, strict=True))
            print(f"| {name} | {seconds:.2f} | {cpu:.2f} |")


def _timed(arguments: list[str | Path]) -> tuple[float, float]:
    started, cpu = time.monotonic(), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "nearfab", *arguments], check=True, capture_output=True)
    return time.monotonic() - started, sum(os.times()[2:4]) - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--commands", action="store_true", help="also time the instant commands")
    options = parser.parse_args()
    for folder in options.folders:
        stage_table(folder)
        if options.commands:
            command_table(folder)


if __name__ == "__main__":
    main()
