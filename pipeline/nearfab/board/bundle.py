"""Gathers what a small host needs to use a bitstream, with no nearfab installed."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from string import Template

from nearfab.board.c_header import c_header
from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import Board
from nearfab.core.certainty import CERTAINTY_FILE, Certainty
from nearfab.core.errors import BadInput
from nearfab.core.files import HW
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
        CERTAINTY_FILE: certainty.to_json(),
        "requirements.txt": _REQUIREMENTS,
        "README.md": _readme(board, bitstream, info, weights_at),
        "c/nearfab_design.h": c_header(info, classes, Preparation.load(preparation)),
        **{
            f"nearfab/{package}__init__.py": "" for package in ("", "board/", "core/", "toolchain/")
        },
    }
    if weights_at:
        copies[WEIGHTS_FILE] = run / "bitstream" / WEIGHTS_FILE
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


def _readme(board: Board, bitstream: str, info: DeviceInfo, weights_at: int | None) -> str:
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
        baud=f"{info.baud:,}",
        note=note,
        bitstream=bitstream,
        rows="".join(rows),
    )
