"""Gathers what a small host needs to use a bitstream, with no nearfab installed."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from string import Template

import numpy as np

from nearfab.board.c_header import c_example, c_header
from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import Board
from nearfab.core.certainty import CERTAINTY_FILE, Certainty
from nearfab.core.errors import BadInput
from nearfab.core.files import HW
from nearfab.core.peripherals import WIRING_FILE
from nearfab.core.ports import VECTORS
from nearfab.core.preparation import Preparation
from nearfab.toolchain.families import family_of
from nearfab.toolchain.flash import load_plan, weights_offset
from nearfab.toolchain.loader import LOADER_FILE, WEIGHTS_FILE

_PACKAGE = Path(__file__).parents[1]
_MODULES = (
    *("board/driver.py", "board/pipes.py", "board/protocol.py", "board/session.py"),
    *("core/certainty.py", "core/errors.py", "core/preparation.py", "toolchain/loader.py"),
)
_SKETCH = "arduino/classify"
_LASTING = "`flash.py` loads the FPGA's RAM; add `--to flash` to make the design last."
_REQUIREMENTS = "numpy\npillow\npyserial\n"


def write_bundle(
    run: Path,
    board: Board,
    preparation: Path,
    classes: Sequence[str],
    certainty: Certainty,
    destination: Path,
) -> Path:
    """`run` is a run folder. `destination` appears whole or not at all, and replaces nothing."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination} already exists. Name a new folder for the bundle.")
    bitstream = family_of(board).bitstream
    info = DeviceInfo.load(run / "bitstream" / DEVICE_FILE)
    weights_at = weights_offset(run / "bitstream", board)
    # A model that came with no labelled data has classes that go by their numbers.
    names = list(classes) or [str(number) for number in range(info.classes)]
    header = c_header(info, names, Preparation.load(preparation), certainty)
    with np.load(run / "rtl" / VECTORS) as vectors:
        example = c_example(vectors["images"][0], vectors["logits"][0], info)
    wiring = run / "bitstream" / WIRING_FILE
    wires = json.loads(wiring.read_bytes()) if wiring.exists() else []
    copies = {
        bitstream: run / "bitstream" / bitstream,
        DEVICE_FILE: run / "bitstream" / DEVICE_FILE,
        VECTORS: run / "rtl" / VECTORS,
        "preparation.json": preparation,
        "classify.py": _PACKAGE / "board" / "standalone.py",
        **{f"nearfab/{module}": _PACKAGE / module for module in _MODULES},
        # The Arduino IDE compiles only what lies in a sketch's own folder.
        **{f"{to}/{path.name}": path for to in ("c", _SKETCH) for path in (HW / "c").iterdir()},
        f"{_SKETCH}/classify.ino": HW / "bundle" / "classify.ino",
    }
    texts = {
        "classes.json": json.dumps(names, indent=2) + "\n",
        CERTAINTY_FILE: certainty.to_json(),
        "requirements.txt": _REQUIREMENTS,
        "README.md": _readme(board, bitstream, info, weights_at, wires),
        "c/nearfab_design.h": header,
        f"{_SKETCH}/nearfab_design.h": header,
        f"{_SKETCH}/nearfab_example.h": example,
        **{
            f"nearfab/{package}__init__.py": "" for package in ("", "board/", "core/", "toolchain/")
        },
    }
    if weights_at:
        copies[WEIGHTS_FILE] = run / "bitstream" / WEIGHTS_FILE
    if wires:
        copies[WIRING_FILE] = wiring
    if board.loader:
        copies["flash.py"] = _PACKAGE / "board" / "standalone_flash.py"
        texts[LOADER_FILE] = load_plan(run / "bitstream", board).to_json()
    contents = {name: source.read_bytes() for name, source in copies.items()}
    contents |= {name: text.encode() for name, text in texts.items()}

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.absolute().parent) as scratch:
        draft = Path(scratch) / "bundle"
        for name, content in contents.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        draft.replace(destination.absolute())
    return destination


def _readme(
    board: Board,
    bitstream: str,
    info: DeviceInfo,
    weights_at: int | None,
    wires: list[dict[str, str]],
) -> str:
    load, rows = "python flash.py", []
    if weights_at:
        rows.append(f"| `{WEIGHTS_FILE}` | the weights, for the flash at {weights_at:#x} |\n")
    if board.loader:
        rows.append(f"| `{LOADER_FILE}` | how `flash.py` calls openFPGALoader |\n")
    else:
        load = f"# load {bitstream}" + f" and {WEIGHTS_FILE}" * bool(weights_at)
    lasting = board.loader and board.loader.ram
    note = f"{board.note} {_LASTING if lasting else ''}".strip()
    return Template((HW / "bundle" / "README.md").read_text()).substitute(
        board=board.name,
        load=load,
        port="/dev/spidev0.0" if info.host == "spi" else "PORT",
        link=_link_in_words(info),
        wiring=_wiring_table(wires),
        note=note,
        bitstream=bitstream,
        rows="".join(rows),
    )


def _link_in_words(info: DeviceInfo) -> str:
    serial = f"runs at {info.baud:,} baud, 8N1."
    sentences = [f"The port {serial}"]
    if info.host == "spi":
        sentences = [
            f"The SPI port takes mode 0, at up to {info.spi_hz / 1e6:g} MHz. Over long wires, ask "
            "for less: `--port /dev/spidev0.0@8` is 8 MHz."
        ]
        sentences += [f"The serial port {serial}"] * bool(info.camera)
    if info.camera:
        sentences.append(
            f"With no host, the board answers each frame of its {info.camera} on its pins, and "
            "with a line of text on the serial port. `classify.py --watch` prints those answers."
        )
    return " ".join(sentences)


def _wiring_table(wires: list[dict[str, str]]) -> str:
    if not wires:
        return ""
    rows = [["Signal", "Direction", "Header", "FPGA pin", "Note"], ["---"] * 5]
    rows += [
        [wire[key] for key in ("signal", "direction", "header", "pin", "note")] for wire in wires
    ]
    # A board file may be the user's own, with any text in it.
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    table = "".join(f"| {' | '.join(row)} |\n" for row in cells)
    return f"\n## Wiring\n\nDirections are the FPGA's. Join the grounds as well.\n\n{table}"
