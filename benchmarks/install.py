"""Installs nearfab as users do, each way in a clean environment, and runs the whole pipeline there.

python -m benchmarks.install --wheel python3.11 --git python3.12

Both take the last commit, and the newest packages that pyproject.toml allows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

ROOT = Path(__file__).resolve().parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")


def _call(*command: str | Path, cwd: Path) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def _wheel(home: Path) -> str:
    _call("git", "clone", "--quiet", ROOT, "source", cwd=home)
    _call(*UV, "build", "--out-dir", home, cwd=home / "source")
    return str(next(home.glob("*.whl")))


def try_install(way: str, python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home, started = Path(scratch), time.monotonic()
        package = _wheel(home) if way == "wheel" else f"git+{ROOT.as_uri()}"
        _call(*UV, "venv", "--python", python, "venv", cwd=home)
        _call(*UV, "pip", "install", "--python", "venv", package, cwd=home)
        digits = load_digits()
        np.savez(home / "digits.npz", x_train=digits.images, y_train=digits.target)
        tiny = ROOT / "tests/tiny.toml"
        _call(home / "venv/bin/nearfab", "run", "--data", "digits.npz", "--config", tiny, cwd=home)
        test = json.loads((home / "build/default/report.json").read_text())["stages"]["device-test"]
        seconds = time.monotonic() - started
        print(f"{way} on {python}: {test['mismatches']} mismatches, {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", metavar="PYTHON", help="install a built wheel on this Python")
    parser.add_argument("--git", metavar="PYTHON", help="install from a git URL on this Python")
    ways = {way: python for way, python in vars(parser.parse_args()).items() if python}
    for way, python in (ways or {"wheel": sys.executable, "git": sys.executable}).items():
        try_install(way, python)


if __name__ == "__main__":
    main()
