"""Classifies images on a board. A bundle carries this script as classify.py, beside its data."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from nearfab.board.driver import Device
from nearfab.board.protocol import DEVICE_FILE
from nearfab.core.errors import GateFailed, NearfabError

HERE = Path(__file__).parent


def self_test(device: Device) -> None:
    with np.load(HERE / "vectors.npz") as vectors:
        expected, logits = vectors["logits"], device.logits(vectors["images"])
    if wrong := np.any(logits != expected, axis=1).sum():
        raise GateFailed(f"{wrong} of {len(logits)} test images got wrong logits.")
    print(f"All {len(logits)} test images got exactly the right logits.", file=sys.stderr)


def classify(device: Device, files: list[str], as_json: bool) -> None:
    # Only this needs Pillow.
    from nearfab.core.preparation import Preparation

    preparation = Preparation.load(HERE / "preparation.json")
    classes = json.loads((HERE / "classes.json").read_bytes())
    images = np.stack([preparation.file(file) for file in files])
    for file, logits in zip(files, device.logits(images), strict=True):
        label = classes[logits.argmax()]
        if as_json:
            print(json.dumps({"file": file, "label": label, "logits": logits.tolist()}))
        else:
            print(*(text if text.isprintable() else repr(text) for text in (file, label)), sep="\t")


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify images on the board.")
    parser.add_argument("files", nargs="*", metavar="IMAGE")
    parser.add_argument("--port", required=True, help="the board's serial port")
    parser.add_argument("--self-test", action="store_true", help="check the test vectors")
    parser.add_argument("--json", action="store_true", help="one object a line, with the logits")
    parser.add_argument("--timeout", type=float, default=4, help="seconds to wait for an answer")
    arguments = parser.parse_args()
    if not (arguments.files or arguments.self_test):
        parser.error("give images, or --self-test")
    try:
        with Device.open(arguments.port, HERE / DEVICE_FILE, arguments.timeout) as device:
            if arguments.self_test:
                self_test(device)
            if arguments.files:
                classify(device, arguments.files, arguments.json)
    except NearfabError as error:
        parser.exit(error.exit_status, f"{error}\n")


if __name__ == "__main__":
    main()
