"""Gathers what a small host needs to use a bitstream, with no nearfab installed."""

import json
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from string import Template

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import Board
from nearfab.core.errors import BadInput
from nearfab.core.files import HW
from nearfab.core.ports import VECTORS
from nearfab.toolchain.families import family_of
from nearfab.toolchain.flash import loader_command

_PACKAGE = Path(__file__).parents[1]
_MODULES = ("board/driver.py", "board/protocol.py", "core/errors.py", "core/preparation.py")
_REQUIREMENTS = "numpy\npillow\npyserial\n"


def write_bundle(
    run: Path, board: Board, preparation: Path, classes: Sequence[str], destination: Path
) -> Path:
    """`run` is a run folder. `destination` appears whole or not at all, and replaces nothing."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination} already exists. Name a new folder for the bundle.")
    bitstream = family_of(board).bitstream
    info = DeviceInfo.load(run / "bitstream" / DEVICE_FILE)
    copies = {
        bitstream: run / "bitstream" / bitstream,
        DEVICE_FILE: run / "bitstream" / DEVICE_FILE,
        VECTORS: run / "rtl" / VECTORS,
        "preparation.json": preparation,
        "classify.py": _PACKAGE / "board" / "standalone.py",
        **{f"nearfab/{module}": _PACKAGE / module for module in _MODULES},
        **{f"c/{path.name}": path for path in (HW / "c").iterdir()},
    }
    texts = {
        "classes.json": json.dumps(list(classes), indent=2) + "\n",
        "requirements.txt": _REQUIREMENTS,
        "README.md": _readme(board, bitstream, info),
        "c/nearfab_design.h": c_header(info, classes),
        **{f"nearfab/{package}__init__.py": "" for package in ("", "board/", "core/")},
    }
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


def c_header(info: DeviceInfo, classes: Sequence[str]) -> str:
    design = ", ".join(f"{byte:#04x}" for byte in bytes.fromhex(info.design))
    height, width, channels = info.shape
    constants = {"BAUD": info.baud, "HEIGHT": height, "WIDTH": width, "CHANNELS": channels}
    constants |= {"CLASSES": info.classes, "LOGIT_EXPONENT": info.logit_exponent}
    sizes = f"{info.image_bytes}, {info.buffer_bytes}, {info.classes}, {info.logit_bytes}"
    return "\n".join(
        [
            "/* The constants of one bitstream, for nearfab.h. */",
            "#pragma once",
            '#include "nearfab.h"',
            *(f"#define NEARFAB_{name} ({value}L)" for name, value in constants.items()),
            f"static const nearfab_design NEARFAB_DESIGN = {{{{{design}}}, {sizes}}};",
            "static const char *const NEARFAB_CLASS_NAMES[] = {",
            *(f"    {_c_string(name)}," for name in classes),
            "};\n",
        ]
    )


def _c_string(text: str) -> str:
    """UTF-8, with all but plain characters in octal: that rules out trigraphs and comments too."""
    plain = (
        chr(byte) if bytes([byte]).isalnum() or byte in b" _-." else f"\\{byte:03o}"
        for byte in text.encode(errors="surrogateescape")
    )
    return f'"{"".join(plain)}"'


def _readme(board: Board, bitstream: str, info: DeviceInfo) -> str:
    load = shlex.join(loader_command(board, bitstream)) if board.loader else f"# load {bitstream}"
    return Template((HW / "bundle" / "README.md").read_text()).substitute(
        board=board.name, load=load, baud=f"{info.baud:,}", note=board.note, bitstream=bitstream
    )
