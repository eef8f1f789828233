"""Classifies images on a board. A bundle carries this script as classify.py, beside its data."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import numpy as np

from nearfab.board.driver import Device
from nearfab.board.protocol import DEVICE_FILE
from nearfab.core.certainty import CERTAINTY_FILE, NOT_SURE, Certainty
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
    classes = class_names()
    images = np.stack([preparation.file(file) for file in files])
    logits = device.logits(images)
    answers = Certainty.load(HERE / CERTAINTY_FILE).answers(images, logits)
    for file, row, best, probability, sure in zip(files, logits, *answers, strict=True):
        if as_json:
            found = {"file": file, "label": classes[best], "logits": row.tolist()}
            print(json.dumps(found | {"probability": float(probability), "sure": bool(sure)}))
        else:
            print(printable(file), printable(classes[best]), *[NOT_SURE] * (not sure), sep="\t")


def watch(device: Device, as_json: bool) -> None:
    classes = class_names()
    with contextlib.suppress(KeyboardInterrupt):
        while answer := device.camera_answer():
            label = classes[answer.label]
            text = printable(label) if answer.sure else NOT_SURE
            print(
                json.dumps({"label": label, "sure": answer.sure}) if as_json else text, flush=True
            )


def class_names() -> list[str]:
    return json.loads((HERE / "classes.json").read_bytes())


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify images on the board.")
    parser.add_argument("files", nargs="*", metavar="IMAGE")
    parser.add_argument("--port", required=True, help="the board's serial or SPI port")
    parser.add_argument("--self-test", action="store_true", help="check the test vectors")
    parser.add_argument("--watch", action="store_true", help="print the camera's answers")
    parser.add_argument("--json", action="store_true", help="one object a line, with the logits")
    parser.add_argument("--timeout", type=float, default=4, help="seconds to wait for an answer")
    arguments = parser.parse_args()
    if not (arguments.files or arguments.self_test or arguments.watch):
        parser.error("give images, --self-test or --watch")
    try:
        with Device.open(arguments.port, HERE / DEVICE_FILE, arguments.timeout) as device:
            if arguments.self_test:
                self_test(device)
            if arguments.files:
                classify(device, arguments.files, arguments.json)
            if arguments.watch:
                watch(device, arguments.json)
    except NearfabError as error:
        parser.exit(error.exit_status, f"{error}\n")


if __name__ == "__main__":
    main()
