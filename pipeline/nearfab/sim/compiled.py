"""Compiles Verilog and a C++ harness into a library for ctypes, cached by content.

The harness includes "design.h", which declares the top module as `Design`: see `netlist_cpp`.
"""

import ctypes
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from nearfab.core.files import HW
from nearfab.sim import native, netlist_cpp
from nearfab.toolchain import tools

_FLAGS = ["-O1"]


def load(
    sources: Sequence[Path | str],
    top: str,
    harness: Path,
    defines: Mapping[str, int] | None = None,
    mostly_idle: bool = False,
) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(sources, top, harness, defines, mostly_idle)))


def build(
    sources: Sequence[Path | str],
    top: str,
    harness: Path,
    defines: Mapping[str, int] | None = None,
    mostly_idle: bool = False,
) -> Path:
    """Returns the library's path in the cache. A source is a Verilog file, or Verilog text.

    The design is compiled apart from the harness, so a second harness for it costs little.
    """
    verilog = "\n".join(s.read_text() if isinstance(s, Path) else s for s in sources)
    # Yosys takes for ever to read its own model of this cell.
    if "SB_SPRAM256KA" in verilog and "module SB_SPRAM256KA" not in verilog:
        verilog += "\n" + (HW / "sim" / "spram.v").read_text()
    verilog += cell_models(verilog)
    script = _script(top)

    def compile_design(folder: Path) -> None:
        (folder / "design.v").write_text(verilog)
        tools.yosys(script, folder)
        netlist = json.loads((folder / "design.json").read_bytes())
        header, source = netlist_cpp.translate(netlist["modules"][top], mostly_idle)
        # Hidden symbols keep two designs in one process apart.
        hidden = f"#pragma GCC visibility push(hidden)\n{header}#pragma GCC visibility pop\n"
        (folder / "design.h").write_text(hidden)
        (folder / "design.cpp").write_text(source)
        native.compile_cpp([*_FLAGS, "-c", "design.cpp"], folder)
        for name in ("design.v", "design.json", "design.cpp"):
            (folder / name).unlink()

    translator = Path(netlist_cpp.__file__).read_bytes()
    inputs = (verilog, script, _FLAGS, translator, mostly_idle, tools.YOSYS.version())
    design = native.cached(inputs, compile_design)
    macros = [f"-D{name}={value}" for name, value in (defines or {}).items()]
    return native.library(harness, [*_FLAGS, *macros, f"-I{design}", str(design / "design.o")])


def _script(top: str) -> list[str]:
    return [
        "read_verilog design.v",
        f"hierarchy -check -top {top}",
        "proc -noopt",
        "flatten -noscopeinfo",
        netlist_cpp.SPI_CLOCK_TO_LOGIC,
        "async2sync",
        "dffunmap",
        # Cell models pass their clocks through gates with constant inputs.
        "opt_expr -keepdc -mux_bool",
        "opt_merge -keepdc",
        "opt_clean -purge",
        "memory_collect",
        "write_json design.json",
    ]


def cell_models(verilog: str) -> str:
    """Yosys's models of just the iCE40 cells in use: reading its whole library takes seconds."""
    used = set(re.findall(r"\bSB_\w+", verilog)) - set(re.findall(r"\bmodule (\w+)", verilog))
    if not used:
        return ""
    library = (tools.yosys_share() / "ice40/cells_sim.v").read_text()
    macros = library[: library.index("\nmodule ")]
    models = re.finditer(r"^module (\w+).*?^endmodule", library, re.M | re.S)
    return "\n".join(["", macros, *(model[0] for model in models if model[1] in used)])
