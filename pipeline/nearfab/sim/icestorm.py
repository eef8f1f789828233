"""Recovers the circuit of an iCE40 bitstream as Verilog, with Project IceStorm."""

import importlib
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from nearfab.core.board import Board, PinGroup
from nearfab.core.errors import GateFailed
from nearfab.toolchain import tools

Segment = tuple[int, int, str]

ADVICE = (
    "Simulating a bitstream needs Project IceStorm: `apt install fpga-icestorm`, or see "
    "https://github.com/YosysHQ/icestorm."
)
_OUTPUTS = ("O", "CO", "DATAOUT")
_TRISTATE = re.compile(r"assign (?P<pin>\w+) = (?P<drive>\w+) \? (?P<level>\w+) : 1'bz;")
_DOUBLE_RATE = re.compile(
    r"always @\(negedge (\w+)\) (?:if \((?P<enable>\w+)\) )?(\w+) <= (?P<late>\w+);\nwire (\w+);\n"
    r"assign \5 = \1 \? (?P<level>\w+) : \3;\nassign (?P<pin>\w+) = \5;"
)
# For a UP5K's SB_PLL40_CORE, icebox_vlog asks its tables for a bit by a name that they lack.
_RUN_SCRIPT = """
import os, runpy, sys
del sys.argv[0]
sys.path.append(os.path.dirname(sys.argv[0]))
import icebox
for bits in icebox.pllinfo_db.values():
    bits.setdefault("SHIFTREG_DIV_MODE", bits.get("SHIFTREG_DIV_MODE_0"))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def recover(bitstream: Path, board: Board, folder: Path, groups: Collection[PinGroup] = ()) -> str:
    """A module `top` with ports rx and tx, and those of the groups.

    Only the bitstream and the board's pins go into it.
    """
    unpack, to_verilog = (tools.find_program(name, ADVICE) for name in ("iceunpack", "icebox_vlog"))
    pins = board.ports(groups)
    named = [port for port in pins if port in ("rx", "tx") or port.startswith(tuple(groups))]
    (folder / "top.pcf").write_text("".join(f"set_io {port} {pins[port]}\n" for port in named))
    try:
        tools.run_logged("iceunpack", [unpack, str(bitstream.absolute()), "top.asc"], folder, "log")
    except tools.ToolFailed as failure:
        raise GateFailed(f"{bitstream} is damaged: {failure.complaint}") from None
    options = ["-n", "top", "-d", str(board.part.package), "-p", "top.pcf"]
    script = Path(to_verilog).resolve()
    command = [sys.executable, "-PWignore", "-c", _RUN_SCRIPT, str(script), *options, "top.asc"]
    verilog = tools.run_logged("icebox_vlog", command, folder, "top.v")

    # It comments each net with the wire segments that make it up.
    nets: dict[Segment, str] = {}
    for name, comments in re.findall(r"^(?:wire|reg) (\w+).*\n((?:// \(.*\n)*)", verilog, re.M):
        for x, y, wire in re.findall(r"\((\d+), (\d+), '(.*)'\)", comments):
            nets[int(x), int(y), wire] = name
    cells = _hard_cells(_icebox(script), folder / "top.asc", nets)

    # It declares ports twice, which Verilog forbids in this style of header.
    verilog = re.sub(r"^//.*\n", "", verilog[verilog.index("module top") :], flags=re.M)
    header, _, body = verilog.partition(";")
    ports = re.findall(r"(input|output|inout) (\w+)", header)
    body, padded = _with_pads(body)
    declarations = "".join(
        f"{'inout' if name in padded else direction} {name};\n" for direction, name in ports
    )
    body = body.replace("endmodule", "\n".join([*cells, "endmodule"]))
    return f"module top({', '.join(name for _, name in ports)});\n{declarations}{body}"


def _with_pads(body: str) -> tuple[str, set[str]]:
    """Turns the double-rate and tristate outputs into pads (hw/sim/pads.v), and names them."""
    padded = set()

    def pad(found: re.Match[str]) -> str:
        pins = {"late": found["level"], "drive": "1'b1"} | found.groupdict()
        # The enable is tied high, through a LUT.
        if pins.get("enable"):
            pins["late"] += f" & {pins['enable']}"
        padded.add(pins["pin"])
        return "nearfab_pad {pin}_pad({pin}, {level}, {late}, {drive});".format_map(pins)

    return _TRISTATE.sub(pad, _DOUBLE_RATE.sub(pad, body)), padded


def _icebox(script: Path) -> Any:
    """IceStorm's tables, which it keeps beside its scripts."""
    sys.path.append(str(script.parent))
    try:
        # Python frowns on the escapes in its regular expressions.
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module("icebox")
    finally:
        sys.path.pop()


def _hard_cells(icebox: Any, asc: Path, nets: Mapping[Segment, str]) -> list[str]:
    """icebox_vlog leaves out the DSPs and single-port RAMs."""
    chip = icebox.iceconfig()
    chip.read_file(str(asc))

    def is_set(x: int, y: int, name: str) -> bool:
        bits = next(entry[0] for entry in chip.tile_db(x, y) if entry[1:] == ["IpConfig", name])
        return icebox.tileconfig(chip.tile(x, y)).match(bits)

    cells = []
    for x, y in chip.dsp_tiles[0]:
        pins = chip.get_dsp_nets_db(x, y)
        if any(pins[f"O_{bit}"] in nets for bit in range(32)):
            config = chip.get_dsp_config_db(x, y)
            settings = {name: f"1'b{is_set(*bit):d}" for name, bit in config.items()}
            name = f"dsp_{x}_{y}"
            cells += _instance(f"SB_MAC16 #({_by_name(settings)})", name, pins, nets)
    for place, table in icebox.spram_db.get(chip.device, {}).items():
        pins = dict(table)
        if is_set(*pins.pop("SPRAM_EN")):
            cells += _instance("SB_SPRAM256KA", f"spram_{place[2]}", pins, nets)
    return cells


def _instance(
    kind: str, name: str, pins: Mapping[str, Segment], nets: Mapping[Segment, str]
) -> list[str]:
    lines, connections = [], {}
    for pin, segment in pins.items():
        if segment in nets:
            connections[pin] = nets[segment]
        elif pin.partition("_")[0] in _OUTPUTS:
            connections[pin] = f"{name}_{pin}"
            lines.append(f"wire {name}_{pin};")
        else:
            # An input with nothing routed to it is low, except for a clock enable.
            connections[pin] = "1'b1" if pin == "CE" else "1'b0"
    return [*lines, f"{kind} {name} ({_by_name(connections)});"]


def _by_name(bits: Mapping[str, str]) -> str:
    """{"A_0": a, "A_1": b} becomes .A({b, a})."""
    buses: dict[str, dict[int, str]] = defaultdict(dict)
    for name, value in bits.items():
        bus, index = match.groups() if (match := re.fullmatch(r"(.*)_(\d+)", name)) else (name, 0)
        buses[bus][int(index)] = value
    return ", ".join(
        f".{bus}({{{', '.join(values[at] for at in sorted(values, reverse=True))}}})"
        for bus, values in buses.items()
    )
